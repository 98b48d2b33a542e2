"""Reads and compares the files in a home."""

import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict

from trainwright import Episode, read_json_lines

_MAX_DIFF_LINES = 2000


class HomeFiles:
    """Reads only files that are inside a home, and never follows a symbolic link out of it.

    Callers build each path from the home's records, and never from the text of a request.
    """

    def __init__(self, home: Path) -> None:
        self.home = home

    def read_text(self, path: Path) -> str:
        """Return a file's text, or "" if the file is missing or outside the home."""
        return path.read_text("utf-8", "replace") if self._is_inside(path) else ""

    def read_json_lines(self, path: Path) -> list[dict[str, Any]]:
        """Return the rows of a JSON Lines file. A last line with no newline is still being written, and is skipped."""
        return read_json_lines(path) if self._is_inside(path) else []

    def read_job(self, episode: Episode) -> dict[str, str]:
        """Return the text of each file in the episode's final job, which is the chosen experiment if there is one."""
        folder = Path(episode.path)
        if episode.chosen:
            folder = folder / "experiments" / str(episode.chosen)
        workspace = folder / "workspace"
        if not workspace.resolve().is_relative_to(self.home):
            return {}
        files = {}
        for path in sorted(workspace.rglob("*")):
            name = path.relative_to(workspace).as_posix()
            if path.is_file() and not path.name.startswith(".") and name != "INSTRUCTIONS.md":
                files[name] = self.read_text(path)
        return files

    def _is_inside(self, path: Path) -> bool:
        resolved = path.resolve()
        return resolved.is_relative_to(self.home) and resolved.is_file()


class FileDiff(TypedDict):
    file: str
    lines: list[str]


def diff_files(before: Mapping[str, str], after: Mapping[str, str]) -> list[FileDiff]:
    """Return a unified diff for each file that differs. Both arguments map file names to their text."""
    diffs = []
    for name in sorted(before.keys() | after.keys()):
        if before.get(name) == after.get(name):
            continue
        diff = difflib.unified_diff(before.get(name, "").splitlines(), after.get(name, "").splitlines(), lineterm="")
        lines = list(diff)[2:]  # The first two lines are the "---" and "+++" headers.
        if len(lines) > _MAX_DIFF_LINES:
            lines = [*lines[:_MAX_DIFF_LINES], f"@@ {len(lines) - _MAX_DIFF_LINES} more lines @@"]
        diffs.append(FileDiff(file=name, lines=lines))
    return diffs
