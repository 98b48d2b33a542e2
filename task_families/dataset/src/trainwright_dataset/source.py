"""The base class of the readers for each file format."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from trainwright import ConfigError

Record = dict[str, Any]
"""One row as its file holds it. Values may be nested."""


class RecordSource(ABC):
    """Yields each record of a file with its position, which is a line number or a row number."""

    has_line_numbers = False
    delimiter = ""

    def __init__(self, location: str) -> None:
        self.location = location
        self.left_out: dict[str, list[int]] = {}
        """The positions at which something was left out, by a description of what it was."""

    @abstractmethod
    def __iter__(self) -> Iterator[tuple[int, Record]]: ...

    def leave_out(self, position: int, description: str) -> None:
        self.left_out.setdefault(description, []).append(position)

    def error_at(self, position: int, message: str) -> ConfigError:
        """Return an error that names the file and the line or the row."""
        if self.has_line_numbers:
            return ConfigError(f"{self.location}:{position}: {message}")
        return ConfigError(f"{self.location}: row {position}: {message}")
