"""The ledger: everything that was spent, and the money that is held for work under way. Entries are never changed.

Simulated dollars are counted separately, so that a simulation meets the caps without using up a real budget.
"""

import math
import time
import uuid
from collections.abc import Iterator
from typing import Any

from trainwright.config.schema import BudgetSettings
from trainwright.store.database import Database
from trainwright.stored import Stored

COLUMNS = (
    "at",
    "kind",
    "usd",
    "episode",
    "run",
    "step",
    "gpu",
    "input_tokens",
    "output_tokens",
    "seconds",
    "simulated",
)
_GROUPS = {"kind": "kind", "gpu": "gpu", "step": "run, step"}
_ASSUMED = "assumed for "


class Payer(Stored):
    """The episode and run that a cost is for, and their caps. A request keeps its payer, whichever worker runs it."""

    episode: str | None = None
    run: str | None = None
    step: int | None = None
    budget: BudgetSettings = BudgetSettings()

    def shared(self) -> "Payer":
        """Return the payer of a cost that belongs to the run but to no single episode."""
        return self.model_copy(update={"episode": None})


class Ledger:
    """Records costs, and enforces the caps of runs and of the home."""

    def __init__(self, database: Database) -> None:
        self._db = database

    def add(
        self,
        kind: str,
        usd: float | None,
        payer: Payer,
        *,
        input_tokens: int = 0,
        output_tokens: int = 0,
        seconds: float = 0.0,
        gpu: str | None = None,
        simulated: bool = False,
    ) -> None:
        """Record a cost. `usd` is None if the price is unknown, which is not the same as free."""
        row = (time.time(), kind, usd, payer.episode, payer.run, payer.step, gpu, input_tokens, output_tokens)
        with self._db.transaction():
            self._db.execute("INSERT INTO ledger VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", *row, seconds, simulated)
            if usd:
                sql = "INSERT INTO totals VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET usd = usd + excluded.usd"
                self._db.execute(sql, payer.run or "", simulated, usd)

    def hold(self, name: str, usd: float, payer: Payer, *, simulated: bool = False, seconds: float = math.inf) -> None:
        """Set money aside for `seconds`, replacing any earlier hold of this name. Held money counts against caps."""
        row = (name, usd, payer.run, simulated, time.time() + seconds)
        self._db.execute("INSERT OR REPLACE INTO holds VALUES (?, ?, ?, ?, ?)", *row)

    def reserve(
        self, name: str, usd: float, payer: Payer, *, simulated: bool = False, seconds: float = math.inf
    ) -> str | None:
        """Hold the money and return None, or return the cap that forbids the hold."""
        with self._db.transaction():
            cap = self.refusal(name, usd, payer, simulated=simulated)
            if cap is None:
                self.hold(name, usd, payer, simulated=simulated, seconds=seconds)
            return cap

    def assume(self, usd: float, payer: Payer) -> None:
        """Count an estimate against the caps for good, in place of a cost that is unknown."""
        if usd:
            self.hold(f"{_ASSUMED}{payer.episode} {uuid.uuid4().hex}", usd, payer)

    def assumed_usd(self, episode: str | None = None) -> float:
        """Return the sum of those estimates, for one episode or for the whole home."""
        pattern = f"{_ASSUMED}{episode} *" if episode else f"{_ASSUMED}*"
        return float(self._db.value("SELECT TOTAL(usd) FROM holds WHERE name GLOB ?", pattern))

    def release(self, name: str) -> None:
        """End the hold of this name."""
        self._db.execute("DELETE FROM holds WHERE name = ? OR lapses < ?", name, time.time())

    def refusal(self, name: str, usd: float, payer: Payer, *, simulated: bool = False) -> str | None:
        """Return the cap of the home or the run that this hold would pass, or None if there is no such cap."""
        caps: list[tuple[str, float | None, str | None]] = [("total_usd", payer.budget.total_usd, None)]
        if payer.run:
            caps.append(("run_usd", payer.budget.run_usd, payer.run))
        for setting, cap, run in caps:
            if cap is not None:
                taken = self._db.value(
                    "SELECT TOTAL(usd) FROM (SELECT usd, run, simulated FROM totals UNION ALL"
                    " SELECT usd, run, simulated FROM holds WHERE name != ? AND lapses > ?)"
                    " WHERE simulated = ? AND (? IS NULL OR run = ?)",
                    *(name, time.time(), simulated, run, run),
                )
                if taken >= cap or taken + usd > cap + 1e-12:
                    return f"budget.{setting} = {cap:g}"
        return None

    def total_usd(self, *, simulated: bool = False) -> float:
        """Return the sum of all costs whose price is known."""
        return float(self._db.value("SELECT TOTAL(usd) FROM totals WHERE simulated = ?", simulated))

    def held_usd(self) -> float:
        """Return the real money that is held for work under way."""
        sql = "SELECT TOTAL(usd) FROM holds WHERE NOT simulated AND lapses > ? AND name NOT GLOB ?"
        return float(self._db.value(sql, time.time(), f"{_ASSUMED}*"))

    def episode_usd(self, episode: str) -> float | None:
        """Return an episode's total cost, or None if the price of any part is unknown."""
        sql = "SELECT CASE WHEN COUNT(usd) = COUNT(*) THEN TOTAL(usd) END FROM ledger WHERE episode = ?"
        usd: float | None = self._db.value(sql, episode)
        return usd

    def episode_simulated_usd(self, episode: str) -> float:
        """Return the simulated part of an episode's cost."""
        usd: float = self._db.value("SELECT TOTAL(usd) FROM ledger WHERE episode = ? AND simulated", episode)
        return usd

    def episode_kinds(self, episode: str | None) -> dict[str, float]:
        """Return an episode's known costs, by kind of entry."""
        rows = self._db.rows("SELECT kind, TOTAL(usd) FROM ledger WHERE episode = ? GROUP BY kind", episode)
        return {row[0]: row[1] for row in rows}

    def agent_tokens(self, episode: str | None) -> tuple[int, int]:
        """Return the input and output tokens that an episode's agent has used."""
        sql = "SELECT TOTAL(input_tokens), TOTAL(output_tokens) FROM ledger WHERE episode = ? AND kind = 'agent'"
        tokens_in, tokens_out = self._db.rows(sql, episode)[0]
        return int(tokens_in), int(tokens_out)

    def jobs_of(self, episode: str) -> tuple[int, float]:
        """Return how many trainings an episode has paid for, and its seconds on pods."""
        sql = "SELECT TOTAL(kind = 'job'), TOTAL((kind = 'pod_job') * seconds) FROM ledger WHERE episode = ?"
        jobs, pod_seconds = self._db.rows(sql, episode)[0]
        return int(jobs), pod_seconds

    def last_entry(self, episode: str, kind: str) -> tuple[float, float]:
        """Return the seconds and dollars of an episode's latest entry of this kind, which must exist."""
        sql = "SELECT seconds, usd FROM ledger WHERE episode = ? AND kind = ? ORDER BY rowid DESC"
        seconds, usd = self._db.rows(sql, episode, kind)[0]
        return seconds, usd

    def last_usd(self, kind: str) -> float:
        """Return the cost of the latest paid entry of this kind among the last 1,000 entries, or 0."""
        sql = "SELECT usd FROM (SELECT rowid, * FROM ledger ORDER BY rowid DESC LIMIT 1000) WHERE kind = ? AND usd > 0"
        return float(self._db.value(f"{sql} ORDER BY rowid DESC LIMIT 1", kind) or 0)

    def agent_costs(self, run: str) -> tuple[float, float, int]:
        """Return what a run has paid for updates and for its agent's calls, and how many episodes made those calls."""
        sql = "SELECT TOTAL(usd), COUNT(DISTINCT episode) FROM ledger WHERE kind = ? AND run = ?"
        (updates_usd, _), (calls_usd, episodes) = (self._db.rows(sql, kind, run)[0] for kind in ("outer", "agent"))
        return updates_usd, calls_usd, episodes

    def by(self, group: str) -> list[dict[str, Any]]:
        """Return the sums by "kind", "gpu" or "step". Entries without that field are left out."""
        rows = self._db.rows(
            f"SELECT {_GROUPS[group]}, simulated, COUNT(*) AS entries, COUNT(*) - COUNT(usd) AS unpriced,"
            " SUM(usd) AS usd, SUM(input_tokens) AS input_tokens, SUM(output_tokens) AS output_tokens,"
            f" SUM(seconds) AS seconds FROM ledger WHERE {group} IS NOT NULL GROUP BY simulated, {_GROUPS[group]}"
        )
        return [{**row, "simulated": bool(row["simulated"])} for row in rows]

    def entries(self) -> Iterator[dict[str, Any]]:
        """Yield every entry, oldest first."""
        for row in self._db.stream("SELECT * FROM ledger ORDER BY rowid"):
            yield {**row, "simulated": bool(row["simulated"])}
