"""A report: the viewer, the chart library and a run's or an episode's pages in one file."""

import base64
import hashlib
from pathlib import Path
from typing import Any

from trainwright import Archive, TrainwrightError
from trainwright_viewer import assets
from trainwright_viewer.episode_pages import episode_page, item_pages
from trainwright_viewer.pages import as_json
from trainwright_viewer.run_pages import run_page, step_page

MOST_BYTES = 40 << 20
"""For episodes' own pages and their transcripts. The run's and its steps' pages are always there."""
_MARK = '<meta name="generator" content="trainwright-viewer">'


def write_report(archive: Archive, id: str, path: Path | None) -> tuple[Path, int]:
    """Returns the file, and how many episodes it does not hold in full."""
    is_run = any(id == "latest" or id in run["id"] for run in archive.runs())
    name = archive.run(id)["id"] if is_run else archive.episode(id).id
    path = path or Path(f"{name}.html")
    if path.is_file() and path.stat().st_size and _MARK.encode() not in _beginning(path):
        raise TrainwrightError(f"{path} already exists, and is not a report")
    pages, rows = _run(archive, name) if is_run else ({}, archive.episodes(id=name))
    left_out = _add_episodes(archive, pages, [row["id"] for row in reversed(rows)])
    data = as_json({"start": f"{'run' if is_run else 'episode'}/{name}", "pages": pages, "episodes": rows})
    scripts = [assets.chart_library().read_text("utf-8"), assets.script()]
    hashes = [base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts]
    tags = ['<script id="report" type="application/json">' + data.replace("<", "\\u003c") + "</script>"]
    tags += [f"<script>{script}</script>" for script in scripts]
    path.parent.mkdir(parents=True, exist_ok=True)
    policy = "script-src " + " ".join(f"'sha256-{found}'" for found in hashes)
    path.write_bytes(assets.document(policy, "".join(tags)).encode())
    return path, left_out


def _beginning(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(1000)


def _run(archive: Archive, id: str) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    whole = run_page(archive, id)
    arc = list(dict.fromkeys([*(step["run"] for step in whole["steps"]), id]))
    pages: dict[str, Any] = {f"run/{run}": run_page(archive, run) | {"others": []} for run in arc}
    pages["runs"] = {"runs": [pages[f"run/{run}"]["run"] for run in reversed(arc)]}
    for step in whole["steps"]:
        pages[f"run/{step['run']}/step/{step['step']}"] = step_page(archive, step["run"], step["step"])
    return pages, [row for run in arc for row in archive.episodes(run=run)]


def _add_episodes(archive: Archive, pages: dict[str, Any], ids: list[str]) -> int:
    """In this order. Their own pages get up to half of the room, and their transcripts the rest."""
    used, shown = 0, []
    for id in ids:
        pages[f"episode/{id}"] = found = episode_page(archive, id)
        shown.append(id)
        if (used := used + len(as_json(found))) > MOST_BYTES / 2:
            break
    for whole, id in enumerate(shown, 1):
        items = item_pages(archive, id)
        pages |= {f"episode/{id}/item/{item['index']}": item for item in items}
        if (used := used + len(as_json(items))) > MOST_BYTES:
            return len(ids) - whole
    return len(ids) - len(shown)
