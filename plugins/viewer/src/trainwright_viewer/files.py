"""Files of a home. No name comes from a request, and no link leads out of the home."""

import difflib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainwright import Episode

_DIFF_LINES = 2000


class Files:
    def __init__(self, home: Path) -> None:
        self.home = home

    def text(self, path: Path) -> str:
        """Empty if it is absent or outside."""
        real = path.resolve()
        return real.read_text("utf-8", "replace") if real.is_relative_to(self.home) and real.is_file() else ""

    def lines(self, path: Path) -> list[dict[str, Any]]:
        """A last line without its end is still being written."""
        return [json.loads(line) for line in self.text(path).split("\n")[:-1]]

    def job(self, episode: Episode) -> dict[str, str]:
        """The files of its answer."""
        folder = Path(episode.path, f"experiments/{episode.chosen}" if episode.chosen else "", "workspace")
        if not folder.resolve().is_relative_to(self.home):
            return {}
        paths = [path for path in sorted(folder.rglob("*")) if path.is_file() and not path.name.startswith(".")]
        files = {path.relative_to(folder).as_posix(): self.text(path) for path in paths}
        return {name: text for name, text in files.items() if name != "INSTRUCTIONS.md"}


def differences(before: Mapping[str, str], after: Mapping[str, str]) -> list[dict[str, Any]]:
    """For each file that differs, the lines of a unified diff."""
    found = []
    for name in sorted(before.keys() | after.keys()):
        if before.get(name) != after.get(name):
            old, new = (files.get(name, "").splitlines() for files in (before, after))
            lines = list(difflib.unified_diff(old, new, lineterm=""))[2:]
            cut = [f"@@ {len(lines) - _DIFF_LINES} more lines @@"] * (len(lines) > _DIFF_LINES)
            found.append({"file": name, "lines": lines[:_DIFF_LINES] + cut})
    return found
