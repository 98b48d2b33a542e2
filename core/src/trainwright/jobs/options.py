"""Trainer options: the keys under `[prime_rl]` in job.toml. Each trainer declares the options that it applies."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trainwright.jobs.settings import JobSettings


@dataclass(frozen=True)
class Option:
    """A key that a job may set: either one of `choices`, or a number from `low` to `high`.

    An agent chooses the value, so an option must never load code or name a path or a URL.
    """

    default: str | bool | float | None = None
    choices: tuple[str | bool, ...] = ()
    low: float = 0
    high: float = 1
    whole: bool = False
    """Whether the number must be an integer."""
    same_as: str | None = None
    """The top-level key of job.toml that this option is another name for."""
    only_with: tuple[str, ...] = ()
    """The option exists only if the `type` key of its own table has one of these values."""
    hint: str = ""
    """A remark for the agent's instructions."""
    several: bool = False
    """Whether the value is a list of one or more of the `choices`."""

    def admits(self, value: object) -> bool:
        """Return whether a value is allowed."""
        if self.several:
            return isinstance(value, list) and bool(value) and all(part in self.choices for part in value)
        if self.choices:
            return isinstance(value, str | bool) and value in self.choices
        if isinstance(value, bool) or not isinstance(value, int if self.whole else (int, float)):
            return False
        return self.low <= value <= self.high and math.isfinite(value)

    def __str__(self) -> str:
        if self.several:
            return f"a list of one or more of {', '.join(map(toml_spelling, self.choices))}"
        if self.choices:
            return " or ".join(map(toml_spelling, self.choices))
        return f"{'a whole number' if self.whole else 'a number'} from {self.low:g} to {self.high:g}"


def toml_spelling(value: object) -> str:
    """Return a value as text, with booleans in lower case."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def why_inapplicable(key: str, given: Mapping[str, Any], options: Mapping[str, Option]) -> str | None:
    """Return why an option does not apply together with the `given` values, or None if it applies."""
    table = key.rpartition(".")[0]
    if table in options and table in given:  # The job has replaced the whole table with a single value.
        return f"applies only where {table} is not {options[table]}"
    types = options[key].only_with
    if types and given.get(f"{table}.type", options[f"{table}.type"].default) not in types:
        return f"applies only where {table}.type is {' or '.join(types)}"
    return None


def option_values(settings: JobSettings, options: Mapping[str, Option]) -> dict[str, Any]:
    """Return the value of every option that applies to a job, using its default if the job does not set it."""
    values = {}
    for key, option in options.items():
        if why_inapplicable(key, settings.prime_rl, options):
            continue
        value = getattr(settings, option.same_as) if option.same_as else settings.prime_rl.get(key, option.default)
        if value is not None:
            values[key] = value
    return values
