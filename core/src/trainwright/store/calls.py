"""The agents' calls that are in flight, in all processes.

Each is written down before it is sent. Other calls can then leave room for the most that it may cost, and the ledger
learns of it even if its process is killed.
"""

import os
import time

from trainwright.store.database import Database
from trainwright.store.ledger import Ledger, Payer
from trainwright.stored import Stored

HOLD_SECONDS = 900
"""How long others leave room for a call. The limit frees the money of a process that is suspended."""
_LOST_SECONDS = 86_400
"""After this long, a call's process id is taken to belong to another process."""
_PREFIX = "call of "


class OpenCall(Stored):
    """One episode's call. It is stored among the home's facts."""

    payer: Payer
    at_most_usd: float | None
    """The most that the call may cost, or None if nothing limits that."""
    assumed_usd: float = 0.0
    """What the call counts as against the caps, if its cost is never reported."""
    sent: bool = False
    pid: int = 0
    began: float = 0.0


def hold_name(episode: str | None) -> str:
    """Return the name of an episode's call, among the facts and among the ledger's holds."""
    return f"{_PREFIX}{episode}"


class Calls:
    def __init__(self, database: Database, ledger: Ledger) -> None:
        self._db = database
        self._ledger = ledger

    def save(self, call: OpenCall) -> None:
        """Record a call of this process, in place of the episode's earlier call."""
        stamped = call.model_copy(update={"pid": os.getpid(), "began": time.time()})
        row = (hold_name(call.payer.episode), stamped.model_dump_json())
        self._db.execute("INSERT OR REPLACE INTO facts VALUES (?, ?)", *row)

    def close(self, episode: str | None) -> None:
        with self._db.transaction():
            self._db.execute("DELETE FROM facts WHERE name = ?", hold_name(episode))
            self._ledger.release(hold_name(episode))

    def others(self, episode: str | None) -> list[OpenCall]:
        """Return the calls of other episodes that may still add to what has been spent."""
        self.book_lost()
        earliest = time.time() - HOLD_SECONDS
        return [call for call in self._all() if call.payer.episode != episode and call.began > earliest]

    def book_lost(self) -> None:
        """Give the ledger an entry of unknown cost for each call whose process died before the reply."""
        if not any(map(_is_lost, self._all())):  # Usually there is none, and then the write lock is not needed.
            return
        with self._db.transaction():
            for call in filter(_is_lost, self._all()):
                if call.sent:
                    self._ledger.add("agent", None, call.payer)
                    self._ledger.assume(call.assumed_usd, call.payer)
                self.close(call.payer.episode)

    def _all(self) -> list[OpenCall]:
        rows = self._db.rows("SELECT value FROM facts WHERE name GLOB ?", f"{_PREFIX}*")
        return [OpenCall.model_validate_json(row[0]) for row in rows]


def _is_lost(call: OpenCall) -> bool:
    try:
        os.kill(call.pid, 0)  # All processes of a home are on one machine, because they share its SQLite database.
    except ProcessLookupError:
        return True
    except PermissionError:
        pass
    return time.time() - call.began > _LOST_SECONDS
