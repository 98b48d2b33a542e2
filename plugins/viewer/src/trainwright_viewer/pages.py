"""What each view shows, by its path. The server and a report both take it from here."""

import json
import math
from collections.abc import Mapping
from typing import Any

from trainwright import Archive, ConfigError, TrainwrightError
from trainwright_viewer.episode_pages import episode_page, item_page
from trainwright_viewer.run_pages import run_page, step_page

ROWS = 50
_SPANS = 4000
_FILTERS = {"run": "run", "family": "family", "status": "status", "model": "base_model"}


def page(archive: Archive, path: str, query: Mapping[str, str]) -> dict[str, Any]:
    match path.split("/"):
        case ["runs"]:
            return {"runs": archive.runs()[::-1]}
        case ["episodes"]:
            return _episodes(archive, query)
        case ["run", run]:
            return run_page(archive, run)
        case ["run", run, "step", step]:
            return step_page(archive, run, int(_number("step", step)))
        case ["episode", episode]:
            return episode_page(archive, episode)
        case ["episode", episode, "item", index]:
            return item_page(archive, episode, int(_number("item", index)))
        case ["fleet"]:
            costs = [row for row in archive.costs() if row["gpu"]]
            return {
                "queue": archive.queue(),
                "pods": archive.pods(),
                "spans": archive.pod_spans(_SPANS),
                "costs": costs,
            }
    raise TrainwrightError("there is no such page")


def as_json(found: object) -> str:
    """Browsers read no NaN, which a trainer's metrics may hold."""
    try:
        return json.dumps(found, allow_nan=False)
    except ValueError:
        return json.dumps(json.loads(json.dumps(found), parse_constant=lambda _: None))


def _episodes(archive: Archive, query: Mapping[str, str]) -> dict[str, Any]:
    filters: dict[str, Any] = {name: query.get(key) or None for key, name in _FILTERS.items()}
    filters |= {f"{end}_reward": _number(end, query[end]) for end in ("min", "max") if query.get(end)}
    offset = ROWS * max(0, int(_number("page", query.get("page") or "1")) - 1)
    kinds = archive.counts(run=filters["run"])
    return {
        "rows": archive.episodes(sort=query.get("sort") or "-started", limit=ROWS, offset=offset, **filters),
        "count": sum(row["episodes"] for row in archive.counts(**filters)),
        "kinds": [{name: row[name] for name in ("family", "status", "base_model")} for row in kinds],
    }


def _number(name: str, text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not abs(value) < 1e12:
        raise ConfigError(f"{name} must be a number")
    return value
