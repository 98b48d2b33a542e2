"""Everything that was spent, and what is set aside for work in flight. Entries are only ever added.

Simulated dollars have books of their own, so a rehearsal meets the caps without using up a real budget.
"""

import math
import time
from collections.abc import Iterator
from typing import Any

from trainwright.jobs.bundle import Stored
from trainwright.settings.schema import BudgetSettings
from trainwright.store.database import Database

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


class Payer(Stored):
    """Whom a cost is for. A job keeps its payer, so its caps hold whichever worker runs it."""

    episode: str | None = None
    run: str | None = None
    step: int | None = None
    budget: BudgetSettings = BudgetSettings()

    def shared(self) -> "Payer":
        """For a cost that no one episode causes."""
        return self.model_copy(update={"episode": None})


class Ledger:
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
        """`usd` is None where the price is unknown, which is not the same as free."""
        row = (time.time(), kind, usd, payer.episode, payer.run, payer.step, gpu, input_tokens, output_tokens)
        with self._db.transaction():
            self._db.execute("INSERT INTO ledger VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", *row, seconds, simulated)
            if usd:
                sql = "INSERT INTO totals VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET usd = usd + excluded.usd"
                self._db.execute(sql, payer.run or "", simulated, usd)

    def hold(self, name: str, usd: float, payer: Payer, *, simulated: bool = False, seconds: float = math.inf) -> None:
        """Set money aside, in place of any earlier hold of this name."""
        row = (name, usd, payer.run, simulated, time.time() + seconds)
        self._db.execute("INSERT OR REPLACE INTO holds VALUES (?, ?, ?, ?, ?)", *row)

    def reserve(
        self, name: str, usd: float, payer: Payer, *, simulated: bool = False, seconds: float = math.inf
    ) -> str | None:
        """Hold the money, or else name the cap that forbids it."""
        with self._db.transaction():
            if not (cap := self.refusal(name, usd, payer, simulated=simulated)):
                self.hold(name, usd, payer, simulated=simulated, seconds=seconds)
            return cap

    def release(self, name: str) -> None:
        self._db.execute("DELETE FROM holds WHERE name = ? OR lapses < ?", name, time.time())

    def refusal(self, name: str, usd: float, payer: Payer, *, simulated: bool = False) -> str | None:
        """The cap, of the run or the home, that such a hold would break."""
        caps = [("total_usd", payer.budget.total_usd, None), ("run_usd", payer.run and payer.budget.run_usd, payer.run)]
        for setting, cap, run in caps:
            if isinstance(cap, int | float):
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
        """What is known to have been spent."""
        return float(self._db.value("SELECT TOTAL(usd) FROM totals WHERE simulated = ?", simulated))

    def held_usd(self) -> float:
        return float(self._db.value("SELECT TOTAL(usd) FROM holds WHERE NOT simulated AND lapses > ?", time.time()))

    def episode_usd(self, episode: str) -> float | None:
        sql = "SELECT CASE WHEN COUNT(usd) = COUNT(*) THEN TOTAL(usd) END FROM ledger WHERE episode = ?"
        usd: float | None = self._db.value(sql, episode)
        return usd

    def episode_kinds(self, episode: str | None) -> dict[str, float]:
        """The dollars of known price, by kind."""
        rows = self._db.rows("SELECT kind, TOTAL(usd) FROM ledger WHERE episode = ? GROUP BY kind", episode)
        return {row[0]: row[1] for row in rows}

    def agent_tokens(self, episode: str | None) -> tuple[int, int]:
        """In and out, so far."""
        sql = "SELECT TOTAL(input_tokens), TOTAL(output_tokens) FROM ledger WHERE episode = ? AND kind = 'agent'"
        tokens_in, tokens_out = self._db.rows(sql, episode)[0]
        return int(tokens_in), int(tokens_out)

    def recent_job_seconds(self) -> float | None:
        """Of real jobs that trained, from being claimed to being recorded."""
        recent = "SELECT seconds FROM ledger WHERE kind = 'job' AND input_tokens > 0 AND NOT simulated"
        mean: float | None = self._db.value(f"SELECT AVG(seconds) FROM ({recent} ORDER BY rowid DESC LIMIT 100)")
        return mean

    def last_pod_job(self, episode: str) -> tuple[float, float]:
        """The seconds and dollars of the pod that finished an episode's job."""
        sql = "SELECT seconds, usd FROM ledger WHERE episode = ? AND kind = 'pod_job' ORDER BY rowid DESC"
        seconds, usd = self._db.rows(sql, episode)[0]
        return seconds, usd

    def last_usd(self, kind: str) -> float:
        sql = "SELECT usd FROM (SELECT rowid, * FROM ledger ORDER BY rowid DESC LIMIT 1000) WHERE kind = ? AND usd > 0"
        return float(self._db.value(f"{sql} ORDER BY rowid DESC LIMIT 1", kind) or 0)

    def recent_update_usd(self) -> float | None:
        """What the outer trainer has lately spent on a step, the agent's sampling included."""
        mean: float | None = self._db.value(
            "SELECT AVG(usd) FROM (SELECT SUM(usd) AS usd FROM ledger WHERE kind IN ('outer', 'agent')"
            " AND step IS NOT NULL GROUP BY run, step ORDER BY MAX(rowid) DESC LIMIT 20)"
        )
        return mean

    def by(self, group: str) -> list[dict[str, Any]]:
        """Sums by "kind", "gpu" or "step", of the entries that have one."""
        rows = self._db.rows(
            f"SELECT {_GROUPS[group]}, simulated, COUNT(*) AS entries, COUNT(*) - COUNT(usd) AS unpriced,"
            " SUM(usd) AS usd, SUM(input_tokens) AS input_tokens, SUM(output_tokens) AS output_tokens,"
            f" SUM(seconds) AS seconds FROM ledger WHERE {group} IS NOT NULL GROUP BY simulated, {_GROUPS[group]}"
        )
        return [{**row, "simulated": bool(row["simulated"])} for row in rows]

    def entries(self) -> Iterator[dict[str, Any]]:
        for row in self._db.stream("SELECT * FROM ledger ORDER BY rowid"):
            yield {**row, "simulated": bool(row["simulated"])}
