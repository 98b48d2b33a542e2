"""Writes a report: one HTML file that holds the viewer, Plotly, and the pages of a run or an episode."""

import base64
import hashlib
from pathlib import Path
from typing import Any

from trainwright import Archive, TrainwrightError
from trainwright_viewer import assets
from trainwright_viewer.episode_pages import episode_page
from trainwright_viewer.improve_pages import has_improve_page, improve_page
from trainwright_viewer.item_pages import Transcripts
from trainwright_viewer.pages import Page, RunListPage, to_json
from trainwright_viewer.run_pages import choices_page, run_page, step_page

MAX_EPISODE_BYTES = 40 * 1024 * 1024
"""The space for episode pages and their transcripts. Run pages and step pages are always included."""
_GENERATOR_TAG = b'<meta name="generator" content="trainwright-viewer">'


def write_report(archive: Archive, id: str, path: Path | None) -> tuple[Path, int]:
    """Write the report of a run or an episode to `path`, which defaults to its full id plus ".html".

    Returns the path, and the number of episodes whose page or transcripts did not fit.
    Raises TrainwrightError if `id` matches nothing, or if `path` is an existing file other than a report.
    """
    is_run = any(id == "latest" or id in run["id"] for run in archive.runs())
    full_id = archive.run(id)["id"] if is_run else archive.episode(id).id
    path = path or Path(f"{full_id}.html")
    if not _may_overwrite(path):
        raise TrainwrightError(f"{path} already exists, and is not a report. Choose another file with --output")
    if is_run:
        start_page = f"run/{full_id}"
        pages, episode_rows = _run_pages_and_episodes(archive, full_id)
    else:
        start_page = f"episode/{full_id}"
        pages, episode_rows = {}, archive.episodes(id=full_id)
        if has_improve_page(archive, full_id):
            start_page = f"improve/{full_id}"
            pages[start_page] = improve_page(archive, full_id)
    newest_first = [row["id"] for row in reversed(episode_rows)]
    left_out = _add_episode_pages(archive, pages, newest_first)
    html = _render_html(to_json({"start": start_page, "pages": pages, "episodes": episode_rows}))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(html.encode())
    return path, left_out


def _may_overwrite(path: Path) -> bool:
    """Return whether the file is missing, empty or an earlier report."""
    if not path.is_file() or path.stat().st_size == 0:
        return True
    with path.open("rb") as file:
        return _GENERATOR_TAG in file.read(1000)


def _render_html(report_json: str) -> str:
    # Escaping "<" stops a "</script>" in the data from closing the tag.
    escaped_json = report_json.replace("<", "\\u003c")
    tags = [f'<script id="report" type="application/json">{escaped_json}</script>']
    allowed_hashes = []
    for script in (assets.plotly_path().read_text("utf-8"), assets.app_script()):
        tags.append(f"<script>{script}</script>")
        digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
        allowed_hashes.append(f"'sha256-{digest}'")
    return assets.html_document("script-src " + " ".join(allowed_hashes), "".join(tags))


def _run_pages_and_episodes(archive: Archive, run_id: str) -> tuple[dict[str, Page], list[dict[str, Any]]]:
    """Return the run and step pages by path, and the episode rows, of a run and the runs it was warm-started from."""
    steps = run_page(archive, run_id)["steps"]
    run_ids = list(dict.fromkeys([*(step["run"] for step in steps), run_id]))
    pages: dict[str, Page] = {}
    runs = []
    for id in run_ids:
        page = run_page(archive, id)
        page["others"] = []  # The home's other runs are not in the report, so they cannot be overlaid.
        pages[f"run/{id}"] = page
        pages[f"run/{id}/choices"] = choices_page(archive, id)
        runs.append(page["run"])
    pages["runs"] = RunListPage(runs=runs[::-1], improvements=[])
    for step in steps:
        pages[f"run/{step['run']}/step/{step['step']}"] = step_page(archive, step["run"], step["step"])
    episode_rows = [row for id in run_ids for row in archive.episodes(run=id)]
    return pages, episode_rows


def _add_episode_pages(archive: Archive, pages: dict[str, Page], episode_ids: list[str]) -> int:
    """Add episodes to `pages` in the given order until the space runs out, and return how many are incomplete.

    The episode pages get up to half of MAX_EPISODE_BYTES, and their transcripts get the rest.
    """
    bytes_used = 0
    included_ids = []
    for id in episode_ids:
        page = episode_page(archive, id)
        pages[f"episode/{id}"] = page
        included_ids.append(id)
        bytes_used += len(to_json(page))
        if bytes_used > MAX_EPISODE_BYTES / 2:
            break
    complete_episodes = 0
    for id in included_ids:
        transcripts = Transcripts(archive, id)
        item_pages: dict[str, Page] = {f"episode/{id}/items": transcripts.list_page()}
        for index in range(len(transcripts)):
            item_pages[f"episode/{id}/item/{index}"] = transcripts.item_page(index)
        pages |= item_pages
        complete_episodes += 1
        bytes_used += len(to_json(item_pages))
        if bytes_used > MAX_EPISODE_BYTES:
            break
    return len(episode_ids) - complete_episodes
