"""A home as tables. Each is a list of dicts, which `pandas.DataFrame` takes as it is."""

import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from trainwright.episodes.record import Episode
from trainwright.errors import ConfigError, TrainwrightError
from trainwright.fleet.rentals import Rental
from trainwright.outer.checkpoints import find_run
from trainwright.store.home import DATABASE, Home
from trainwright.store.records import INDEXED

Rows = list[dict[str, Any]]

_TESTS = {name: f"{name} = ?" for name in ("id", "run", "family", "status", "base_model")}
_TESTS |= {"min_reward": "reward >= ?", "max_reward": "reward <= ?"}


class Archive:
    """It only reads, and never makes a run wait. Use it in one thread, with `with`."""

    def __init__(self, home: Path | str = "runs") -> None:
        if not Path(home, DATABASE).expanduser().is_file():
            raise TrainwrightError(f"{home} is not a home: nothing has run there yet")
        self._home = Home(home, read_only=True)
        self._db = self._home.database
        self.path = self._home.path

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._home.close()

    def runs(self) -> Rows:
        """Oldest first."""
        return [self._run(run) for run in self._home.runs.matching()]

    def run(self, id: str) -> dict[str, Any]:
        """The run whose id contains this, or the "latest", with its `settings`."""
        found = find_run(self._home.runs, id)
        return {**self._run(found), "settings": self._home.runs.settings(found)}

    def steps(self, run: str) -> Rows:
        """Along its whole arc, with a column for each metric."""
        arc = self._home.runs.arc(find_run(self._home.runs, run))
        return [
            {"arc_step": number, "run": id, **step.model_dump(exclude={"metrics"}), **step.metrics}
            for number, (id, step) in enumerate(arc, 1)
        ]

    def episodes(self, *, sort: str = "started", limit: int = -1, offset: int = 0, **filters: Any) -> Rows:
        """The filters are id, run, family, status, base_model, min_reward and max_reward. `sort="-reward"` descends."""
        if (column := sort.removeprefix("-")) not in (known := ("started", *INDEXED)):
            raise ConfigError(f"episodes cannot be sorted by {column[:40]!r}, only by {', '.join(known)}")
        where, values = _where(filters)
        order = f"{'rowid' if column == 'started' else column} {'DESC' if sort != column else 'ASC'} NULLS LAST, rowid"
        chosen = f"SELECT rowid FROM episode_rows WHERE {where} ORDER BY {order} LIMIT ? OFFSET ?"
        sql = f"SELECT row FROM episode_rows WHERE rowid IN ({chosen}) ORDER BY {order}"
        return [json.loads(row[0]) for row in self._db.stream(sql, *values, limit, offset)]

    def counts(self, **filters: Any) -> Rows:
        """How many episodes there are of each family, status and base model."""
        where, values = _where(filters)
        columns = "family, status, base_model"
        return self._rows(
            f"SELECT {columns}, COUNT(*) AS episodes FROM episode_rows WHERE {where} GROUP BY {columns}", *values
        )

    def rewards(self, run: str) -> Rows:
        """Each scored episode's `id`, `reward`, `post`, `uplift` and `terms`: far quicker than `episodes`."""
        sql = "SELECT id, reward, post, uplift, terms FROM episode_rows WHERE run = ? AND reward IS NOT NULL"
        return [{**row, "terms": json.loads(row["terms"])} for row in self._rows(sql, find_run(self._home.runs, run))]

    def episode(self, id: str) -> Episode:
        """The whole record, by a unique part of its id, or the "latest"."""
        return self._home.episodes.find(id)

    def costs(self, run: str | None = None) -> Rows:
        """The ledger's sums by step, kind and GPU for a run, or by kind and GPU for the home."""
        by, values = ("step, kind, gpu", [find_run(self._home.runs, run)]) if run else ("kind, gpu", [])
        # The inner sums follow an index, which spares sorting every entry.
        by_step = (
            "SELECT step, kind, gpu, simulated, COUNT(*) AS entries, COUNT(usd) AS priced, TOTAL(usd) AS usd,"
            f" TOTAL(seconds) AS seconds FROM ledger {'WHERE run = ?' * bool(run)}"
            " GROUP BY run, step, kind, gpu, simulated"
        )
        return self._rows(
            f"SELECT {by}, simulated, SUM(entries) AS entries, SUM(entries - priced) AS unpriced, SUM(usd) AS usd,"
            f" SUM(seconds) AS seconds FROM ({by_step}) GROUP BY {by}, simulated",
            *values,
        )

    def queue(self) -> Rows:
        """The jobs that have not ended. A `stalled` one was running, and its worker is gone."""
        rows = self._rows(
            "SELECT key, provider, IIF(state = 'running' AND lease < ?, 'stalled', state) AS state, queued, attempt,"
            " payer, progress FROM jobs WHERE jobs.state IN ('queued', 'running') ORDER BY queued",
            time.time(),
        )
        for row in rows:
            progress = json.loads(row.pop("progress") or "{}")
            row["episode"] = json.loads(row.pop("payer"))["episode"]
            row |= {name: progress.get(name) for name in ("stage", "step", "steps")}
        return rows

    def pods(self) -> Rows:
        """Those that the home takes to be rented. `trainwright pods` asks the cloud itself."""
        shown = {"name", "state", "usd_per_hour", "since"}
        return [
            {"provider": row["provider"], "gpu": rental.rung.label, **rental.model_dump(include=shown)}
            | {"simulated": bool(row["simulated"])}
            for row in self._db.rows("SELECT * FROM pods LEFT JOIN holds USING (name) WHERE live ORDER BY pods.rowid")
            for rental in [Rental.model_validate_json(row["record"])]
        ]

    def pod_spans(self, limit: int = -1) -> Rows:
        """The latest stretches of boot, job and idle time that have ended, in seconds of their provider's clock."""
        return self._rows("SELECT * FROM pod_spans ORDER BY rowid DESC LIMIT ?", limit)[::-1]

    def _run(self, id: str) -> dict[str, Any]:
        runs = self._home.runs
        settings, latest = runs.settings(id), "SELECT record FROM steps WHERE run = ? ORDER BY step DESC LIMIT 1"
        last, outer = json.loads(self._db.value(latest, id) or "{}"), settings["outer"]
        first = json.loads(self._db.value("SELECT row FROM episode_rows WHERE run = ? LIMIT 1", id) or "{}")
        return {
            "id": id,
            "outer": outer["type"],
            "tasks": ", ".join(
                Path(task).name if task.startswith("/") else task for task in outer["tasks"] or [settings["task"]]
            ),
            "start": runs.start(id),
            "steps": runs.count_steps(id),
            "total_steps": outer["steps"],
            "mean_reward": last.get("mean_reward"),
            **{mark: bool(first.get(mark)) for mark in ("simulated", "scripted")},
        }

    def _rows(self, sql: str, *values: Any) -> Rows:
        return [
            {name: bool(value) if name == "simulated" else value for name, value in dict(row).items()}
            for row in self._db.stream(sql, *values)
        ]


def _where(filters: Mapping[str, Any]) -> tuple[str, list[Any]]:
    if unknown := filters.keys() - _TESTS.keys():
        raise ConfigError(f"there is no filter {min(unknown)[:40]!r}, only {', '.join(_TESTS)}")
    given = {name: value for name, value in filters.items() if value is not None}
    return " AND ".join(_TESTS[name] for name in given) or "1", list(given.values())
