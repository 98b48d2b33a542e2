"""Builds the data for the result of `improve`, from the file that this command stores for each of its episodes."""

import json
from pathlib import Path
from typing import Any, TypedDict

from trainwright import Archive, TrainwrightError
from trainwright_viewer.files import HomeFiles

_RESULTS_FOLDER = Path("improve", "results")


class ImprovePage(TypedDict):
    episode: dict[str, Any]
    """The episode's row of `Archive.episodes`."""
    result: dict[str, Any]
    """The fields `improved`, `post_ci`, `test`, `explanation` and `warnings` of `improve --json`, without any item."""


def improve_pages(archive: Archive) -> list[ImprovePage]:
    """Return the page of every stored result, newest first."""
    paths = sorted((archive.path / _RESULTS_FOLDER).glob("*.json"), reverse=True)  # An id begins with its time.
    return [page for path in paths if (page := _read_page(archive, path.stem))]


def improve_page(archive: Archive, episode_id: str) -> ImprovePage:
    """Return the result of an episode, or the newest result for "latest". Raises TrainwrightError if there is none."""
    if episode_id == "latest":
        page = next(iter(improve_pages(archive)), None)
    else:
        page = _read_page(archive, archive.episode(episode_id).id)
    if page is None:
        advice = "If `improve` has finished, run the same command again to store its result"
        raise TrainwrightError(f"no result of `improve` matches {episode_id[:80]!r}. {advice}")
    return page


def has_improve_page(archive: Archive, episode_id: str) -> bool:
    """Return whether a result is stored for the episode with exactly this id."""
    return _read_page(archive, episode_id) is not None


def _read_page(archive: Archive, episode_id: str) -> ImprovePage | None:
    text = HomeFiles(archive.path).read_text(archive.path / _RESULTS_FOLDER / f"{episode_id}.json")
    rows = archive.episodes(id=episode_id) if text else []
    return ImprovePage(episode=rows[0], result=json.loads(text)) if rows else None
