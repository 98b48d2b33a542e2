"""Reads a home as tables. Each table is a list of dicts, which `pandas.DataFrame` accepts as it is."""

import contextlib
import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from trainwright.errors import ConfigError, TrainwrightError
from trainwright.records.choices import summarise_choices
from trainwright.records.episode import Episode
from trainwright.store.episodes import INDEXED
from trainwright.store.home import Home
from trainwright.store.pods import live_pods

_FILTERS = {name: f"{name} = ?" for name in ("id", "run", "family", "status", "base_model")}
_FILTERS |= {"min_reward": "reward >= ?", "max_reward": "reward <= ?"}


class Archive:
    """A read-only view of a home, which never makes a running process wait. Use it with `with`, in one thread.

    Wherever a method takes a run, a unique part of its id or "latest" will do. Raises TrainwrightError if `home` is
    not a home.
    """

    def __init__(self, home: Path | str = "runs") -> None:
        if not Home.exists(home):
            raise TrainwrightError(f"{home} is not a home: nothing has run there yet")
        self._home = Home(home, read_only=True)
        self._db = self._home.database
        self.path = self._home.path

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._home.close()

    def runs(self) -> list[dict[str, Any]]:
        """Return the training runs, oldest first.

        A run's `state` is "running" while a process trains it. Afterwards it is "finished" if the run has all its
        steps, and otherwise "stopped".
        """
        return [self._describe_run(run) for run in self._home.runs.matching()]

    def run(self, id: str) -> dict[str, Any]:
        """Return one run's row, with its `settings`."""
        run = self._home.runs.find(id)
        return {**self._describe_run(run), "settings": self._home.runs.settings(run)}

    def steps(self, run: str) -> list[dict[str, Any]]:
        """Return a run's steps, including those before a warm start, with a column for each metric."""
        arc = self._home.runs.arc(self._home.runs.find(run))
        return [
            {"arc_step": number, "run": id, **step.model_dump(exclude={"metrics"}), **step.metrics}
            for number, (id, step) in enumerate(arc, 1)
        ]

    def episodes(
        self, *, sort: str = "started", limit: int = -1, offset: int = 0, **filters: Any
    ) -> list[dict[str, Any]]:
        """Return a row for each episode. A minus sign, as in `sort="-reward"`, sorts in descending order.

        The filters are id, run, family, status, base_model, min_reward and max_reward. Raises ConfigError for an
        unknown filter or column.
        """
        column, sortable = sort.removeprefix("-"), ("started", *INDEXED)
        if column not in sortable:
            raise ConfigError(f"episodes cannot be sorted by {column[:40]!r}, only by {', '.join(sortable)}")
        where, values = self._where_clause(filters)
        direction = "DESC" if sort.startswith("-") else "ASC"
        order = f"{'rowid' if column == 'started' else column} {direction} NULLS LAST, rowid"
        page = f"SELECT rowid FROM episode_rows WHERE {where} ORDER BY {order} LIMIT ? OFFSET ?"
        sql = f"SELECT row FROM episode_rows WHERE rowid IN ({page}) ORDER BY {order}"
        return [json.loads(row[0]) for row in self._db.stream(sql, *values, limit, offset)]

    def counts(self, **filters: Any) -> list[dict[str, Any]]:
        """Return the number of episodes for each combination of family, status and base model."""
        where, values = self._where_clause(filters)
        columns = "family, status, base_model"
        sql = f"SELECT {columns}, COUNT(*) AS episodes FROM episode_rows WHERE {where} GROUP BY {columns}"
        return self._query(sql, *values)

    def rewards(self, run: str) -> list[dict[str, Any]]:
        """Return the `id`, `reward`, `post`, `uplift` and `terms` of each scored episode, faster than `episodes`."""
        sql = "SELECT id, reward, post, uplift, terms FROM episode_rows WHERE run = ? AND reward IS NOT NULL"
        return [{**row, "terms": json.loads(row["terms"])} for row in self._query(sql, self._home.runs.find(run))]

    def choices(self, run: str) -> list[dict[str, Any]]:
        """Return what a run's agent chose most often, for each kind of task in each quarter of the finished steps.

        Tasks are of one kind if they have the same methods and model, and about as many wrong demonstrations. Each of
        `stages`, `steps_percent`, `learning_rate`, `rank` and `rubric` has a column such as `rank_share` beside it,
        which is that value's share of the jobs that set one. Held-out episodes are left out.
        """
        steps = self._home.runs.steps(self._home.runs.find(run))
        trained_on = {id for step in steps for id in step.episode_ids}
        return summarise_choices((row for row in self.episodes(run=run) if row["id"] in trained_on), len(steps))

    def episode(self, id: str) -> Episode:
        """Return the whole record of the episode whose id contains `id`, or of the newest for "latest"."""
        return self._home.episodes.find(id)

    def costs(self, run: str | None = None, *, episode: str | None = None) -> list[dict[str, Any]]:
        """Return the ledger's sums by kind and GPU, for the whole home, a run or an episode.

        A run's sums are also split by step. Real and simulated dollars never share a row.
        """
        columns = "step, kind, gpu" if run else "kind, gpu"
        ids = {}
        if run:
            ids["run"] = self._home.runs.find(run)
        if episode:
            ids["episode"] = self.episode(episode).id
        where = " AND ".join(f"{name} = ?" for name in ids) or "1"
        # The inner sums follow an index, which avoids sorting every entry.
        by_step = (
            "SELECT step, kind, gpu, simulated, COUNT(*) AS entries, COUNT(usd) AS priced, TOTAL(usd) AS usd,"
            f" TOTAL(seconds) AS seconds FROM ledger WHERE {where} GROUP BY run, step, kind, gpu, simulated"
        )
        return self._query(
            f"SELECT {columns}, simulated, SUM(entries) AS entries, SUM(entries - priced) AS unpriced,"
            f" SUM(usd) AS usd, SUM(seconds) AS seconds FROM ({by_step}) GROUP BY {columns}, simulated",
            *ids.values(),
        )

    def queue(self) -> list[dict[str, Any]]:
        """Return the requests that have not ended. A `stalled` request was running when its worker died.

        `has_worker` says whether any process is serving the request's provider.
        """
        rows = self._query(
            "SELECT key, provider, IIF(state = 'running' AND lease < ?, 'stalled', state) AS state, queued, attempt,"
            " payer, progress FROM jobs WHERE jobs.state IN ('queued', 'running') ORDER BY queued",
            time.time(),
        )
        for row in rows:
            progress = json.loads(row.pop("progress") or "{}")
            row["episode"] = json.loads(row.pop("payer"))["episode"]
            row |= {name: progress.get(name) for name in ("stage", "step", "steps")}
        return self._with_workers(rows)

    def pods(self) -> list[dict[str, Any]]:
        """Return the pods that the home believes to be rented. `trainwright pods` asks the cloud itself.

        If a pod's `has_worker` is false, no process is serving its provider, and its `state` is the last one recorded.
        """
        return self._with_workers(live_pods(self._db))

    def pod_spans(self, limit: int = -1) -> list[dict[str, Any]]:
        """Return the latest finished periods in which a pod was booting, working or idle, by its provider's clock."""
        return self._query("SELECT * FROM pod_spans ORDER BY rowid DESC LIMIT ?", limit)[::-1]

    def _describe_run(self, id: str) -> dict[str, Any]:
        runs = self._home.runs
        # The lock is tested first, so that a run that finishes in the meantime is not taken for a stopped one.
        is_training = runs.is_training(id)
        settings, last_step, steps = runs.settings(id), runs.last_step(id), runs.count_steps(id)
        outer = settings["outer"]
        tasks = [Path(task).name if task.startswith("/") else task for task in outer["tasks"] or [settings["task"]]]
        first_episode = json.loads(self._db.value("SELECT row FROM episode_rows WHERE run = ? LIMIT 1", id) or "{}")
        final_state = "finished" if steps >= outer["steps"] else "stopped"
        return {
            "id": id,
            "state": "running" if is_training else final_state,
            "outer": outer["type"],
            "tasks": ", ".join(tasks),
            "start": runs.start(id),
            "steps": steps,
            "total_steps": outer["steps"],
            "mean_reward": last_step.mean_reward if last_step else None,
            "simulated": bool(first_episode.get("simulated")),
            "scripted": bool(first_episode.get("scripted")),
        }

    def _with_workers(self, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
        served = {row[0] for row in self._db.rows("SELECT provider FROM workers WHERE lease > ?", time.time())}
        return [{**row, "has_worker": row["provider"] in served} for row in rows]

    def _where_clause(self, filters: Mapping[str, Any]) -> tuple[str, list[Any]]:
        if unknown := filters.keys() - _FILTERS.keys():
            raise ConfigError(f"there is no filter {min(unknown)[:40]!r}, only {', '.join(_FILTERS)}")
        given = {name: value for name, value in filters.items() if value is not None}
        if given.get("run"):
            with contextlib.suppress(TrainwrightError):  # As with any filter, an unknown value matches no episode.
                given["run"] = self._home.runs.find(given["run"])
        return " AND ".join(_FILTERS[name] for name in given) or "1", list(given.values())

    def _query(self, sql: str, *values: Any) -> list[dict[str, Any]]:
        rows = [dict(row) for row in self._db.stream(sql, *values)]
        for row in rows:
            if "simulated" in row:  # SQLite has no booleans.
                row["simulated"] = bool(row["simulated"])
        return rows
