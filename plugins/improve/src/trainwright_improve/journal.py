"""Keeps the decisions of one `improve` call in the home.

The decisions depend on how fast the machine was. A call that resumes repeats them, so that it asks for the same jobs.
"""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from trainwright import Stored, write_atomically

_T = TypeVar("_T")


class _Saved(Stored):
    decisions: dict[str, Any] = {}
    seconds_spent: float = 0.0


class Journal:
    """The decisions and the clock of one call, which may have been interrupted before."""

    def __init__(self, path: Path, seconds: float, began: float) -> None:
        saved = _Saved.model_validate_json(path.read_bytes()) if path.exists() else _Saved()
        self._path = path
        self._decisions = dict(saved.decisions)
        self._spent_earlier = saved.seconds_spent
        self._began = began
        self.seconds = seconds
        """The time that the whole call may take."""

    @property
    def seconds_to_deadline(self) -> float:
        """The time until this process must stop. Work that was planned earlier may use all of it."""
        return self.seconds - (time.monotonic() - self._began)

    @property
    def seconds_to_plan_with(self) -> float:
        """The time that new jobs may use. It also counts what was spent before an interruption."""
        return self.seconds_to_deadline - self._spent_earlier

    def decide(self, question: str, answer: Callable[[], _T]) -> _T:
        """Return the stored answer to a question, or else call `answer` and store its result, which must be JSON."""
        if question not in self._decisions:
            self._decisions[question] = answer()
            self.save()
        decision: _T = self._decisions[question]
        return decision

    def recall(self, name: str) -> str | None:
        """Return what `note` stored under this name, if anything."""
        text: str | None = self._decisions.get(name)
        return text

    def note(self, name: str, text: str) -> None:
        """Store a text, in place of any earlier one of this name."""
        self._decisions[name] = text
        self.save()

    def save(self) -> None:
        """Write the decisions and the time that has been spent."""
        saved = _Saved(decisions=self._decisions, seconds_spent=self.seconds - self.seconds_to_plan_with)
        write_atomically(self._path, saved.model_dump_json(indent=1))
