"""The result of one check of whether a run will work."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Check:
    """One line of `trainwright doctor`. `detail` says what was found, or what is wrong and what to do about it."""

    name: str
    ok: bool
    detail: str
