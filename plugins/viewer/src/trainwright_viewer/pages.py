"""Maps the path of each of the viewer's pages to the data that the page shows."""

import json
import math
from collections.abc import Mapping
from typing import Any, TypedDict

from trainwright import Archive, ConfigError, TrainwrightError
from trainwright_viewer.episode_pages import EpisodePage, episode_page
from trainwright_viewer.improve_pages import ImprovePage, improve_page, improve_pages
from trainwright_viewer.item_pages import ItemListPage, ItemPage, Transcripts
from trainwright_viewer.run_pages import ChoicesPage, RunPage, StepPage, choices_page, run_page, step_page

_ROWS_PER_PAGE = 50  # static/address.js has the same number.
_MAX_POD_SPANS = 4000
_FILTER_BY_PARAMETER = {"run": "run", "family": "family", "status": "status", "model": "base_model"}


class RunListPage(TypedDict):
    runs: list[dict[str, Any]]
    """The runs, newest first."""
    improvements: list[ImprovePage]
    """The results of `improve`, newest first."""


class EpisodeListPage(TypedDict):
    rows: list[dict[str, Any]]
    count: int
    """The number of episodes that match the filters, on all pages."""
    page: int
    """The number of the page that `rows` holds, which is the nearest one to the page that was asked for."""
    run: str | None
    """The full id of the run that the list is limited to."""
    kinds: list[dict[str, Any]]
    """Each combination of family, status and base model that occurs. These fill the filter menus."""


class FleetPage(TypedDict):
    queue: list[dict[str, Any]]
    pods: list[dict[str, Any]]
    spans: list[dict[str, Any]]
    """The latest periods that pods spent booting, running a job or idle."""
    costs: list[dict[str, Any]]


Page = (
    RunListPage
    | EpisodeListPage
    | RunPage
    | ChoicesPage
    | StepPage
    | EpisodePage
    | ItemListPage
    | ItemPage
    | ImprovePage
    | FleetPage
)


def load_page(archive: Archive, path: str, query: Mapping[str, str]) -> Page:
    """Return the data for a path such as "run/ID/step/3".

    Raises ConfigError if a parameter is invalid, and TrainwrightError if the page does not exist.
    """
    match path.split("/"):
        case ["runs"]:
            return RunListPage(runs=archive.runs()[::-1], improvements=improve_pages(archive))
        case ["episodes"]:
            return _episode_list_page(archive, query)
        case ["run", run]:
            return run_page(archive, run)
        case ["run", run, "choices"]:
            return choices_page(archive, run)
        case ["run", run, "step", step]:
            return step_page(archive, run, _parse_whole_number("step", step))
        case ["episode", episode]:
            return episode_page(archive, episode)
        case ["episode", episode, "items"]:
            return Transcripts(archive, episode).list_page()
        case ["episode", episode, "item", index]:
            return Transcripts(archive, episode).item_page(_parse_whole_number("item", index))
        case ["improve", episode]:
            return improve_page(archive, episode)
        case ["fleet"]:
            gpu_costs = [row for row in archive.costs() if row["gpu"]]
            spans = archive.pod_spans(_MAX_POD_SPANS)
            return FleetPage(queue=archive.queue(), pods=archive.pods(), spans=spans, costs=gpu_costs)
    raise TrainwrightError("there is no such page")


def empty_page(path: str) -> Page:
    """Return the data of a list in a home that does not exist yet. Raises TrainwrightError for any other path."""
    match path:
        case "runs":
            return RunListPage(runs=[], improvements=[])
        case "episodes":
            return EpisodeListPage(rows=[], count=0, page=1, run=None, kinds=[])
        case "fleet":
            return FleetPage(queue=[], pods=[], spans=[], costs=[])
    raise TrainwrightError("nothing has run in this home yet")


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
    if filters["run"]:
        filters["run"] = archive.run(filters["run"])["id"]
    count = sum(row["episodes"] for row in archive.counts(**filters))
    last_page = math.ceil(count / _ROWS_PER_PAGE)
    page = max(1, min(_parse_whole_number("page", query.get("page") or "1"), last_page))
    offset = _ROWS_PER_PAGE * (page - 1)
    kinds = archive.counts(run=filters["run"])
    return EpisodeListPage(
        rows=archive.episodes(sort=query.get("sort") or "-started", limit=_ROWS_PER_PAGE, offset=offset, **filters),
        count=count,
        page=page,
        run=filters["run"],
        kinds=[{name: row[name] for name in ("family", "status", "base_model")} for row in kinds],
    )


def _parse_number(parameter: str, text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ConfigError(f"{parameter} must be a number")
    return value


def _parse_whole_number(parameter: str, text: str) -> int:
    value = _parse_number(parameter, text)
    if not value.is_integer():
        raise ConfigError(f"{parameter} must be a whole number")
    return int(value)
