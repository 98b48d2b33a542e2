"""Maps the path of each of the viewer's pages to the data that the page shows."""

import json
import math
from collections.abc import Mapping
from typing import Any, TypedDict

from trainwright import Archive, ConfigError, TrainwrightError
from trainwright_viewer.episode_pages import EpisodePage, ItemPage, episode_page, item_page
from trainwright_viewer.run_pages import RunPage, StepPage, run_page, step_page

_ROWS_PER_PAGE = 50  # static/source.js has the same number.
_MAX_POD_SPANS = 4000
_FILTER_BY_PARAMETER = {"run": "run", "family": "family", "status": "status", "model": "base_model"}


class RunListPage(TypedDict):
    runs: list[dict[str, Any]]
    """The runs, newest first."""


class EpisodeListPage(TypedDict):
    rows: list[dict[str, Any]]
    count: int
    """The number of episodes that match the filters, on all pages."""
    kinds: list[dict[str, Any]]
    """Each combination of family, status and base model that occurs. These fill the filter menus."""


class FleetPage(TypedDict):
    queue: list[dict[str, Any]]
    pods: list[dict[str, Any]]
    spans: list[dict[str, Any]]
    """The latest periods that pods spent booting, running a job or idle."""
    costs: list[dict[str, Any]]


Page = RunListPage | EpisodeListPage | RunPage | StepPage | EpisodePage | ItemPage | FleetPage


def load_page(archive: Archive, path: str, query: Mapping[str, str]) -> Page:
    """Return the data for a path such as "run/ID/step/3".

    Raises ConfigError if a parameter is invalid, and TrainwrightError if the page does not exist.
    """
    match path.split("/"):
        case ["runs"]:
            return RunListPage(runs=archive.runs()[::-1])
        case ["episodes"]:
            return _episode_list_page(archive, query)
        case ["run", run]:
            return run_page(archive, run)
        case ["run", run, "step", step]:
            return step_page(archive, run, int(_parse_number("step", step)))
        case ["episode", episode]:
            return episode_page(archive, episode)
        case ["episode", episode, "item", index]:
            return item_page(archive, episode, int(_parse_number("item", index)))
        case ["fleet"]:
            gpu_costs = [row for row in archive.costs() if row["gpu"]]
            spans = archive.pod_spans(_MAX_POD_SPANS)
            return FleetPage(queue=archive.queue(), pods=archive.pods(), spans=spans, costs=gpu_costs)
    raise TrainwrightError("there is no such page")


def to_json(data: object) -> str:
    """Serialise data for a browser. NaN and infinity, which a trainer's metrics may hold, become null."""
    try:
        return json.dumps(data, allow_nan=False)
    except ValueError:
        with_nulls = json.loads(json.dumps(data), parse_constant=lambda _: None)
        return json.dumps(with_nulls)


def _episode_list_page(archive: Archive, query: Mapping[str, str]) -> EpisodeListPage:
    filters: dict[str, Any] = {name: query.get(parameter) or None for parameter, name in _FILTER_BY_PARAMETER.items()}
    for bound in ("min", "max"):
        if query.get(bound):
            filters[f"{bound}_reward"] = _parse_number(bound, query[bound])
    page_number = int(_parse_number("page", query.get("page") or "1"))
    offset = _ROWS_PER_PAGE * max(0, page_number - 1)
    kinds = archive.counts(run=filters["run"])
    return EpisodeListPage(
        rows=archive.episodes(sort=query.get("sort") or "-started", limit=_ROWS_PER_PAGE, offset=offset, **filters),
        count=sum(row["episodes"] for row in archive.counts(**filters)),
        kinds=[{name: row[name] for name in ("family", "status", "base_model")} for row in kinds],
    )


def _parse_number(parameter: str, text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    # The bound keeps a page's offset within SQLite's integers.
    if math.isnan(value) or abs(value) >= 1e12:
        raise ConfigError(f"{parameter} must be a number")
    return value
