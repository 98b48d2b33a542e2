"""The files that an agent edits. They are kept in memory, so no path that the agent gives can reach another file."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from trainwright.disk import write_atomically
from trainwright.errors import ConfigError
from trainwright.inputs.text import decode
from trainwright.jobs.problem import Problem
from trainwright.rollout.tools import clip_text
from trainwright.store.home import Home

INSTRUCTIONS = "INSTRUCTIONS.md"
MAX_FILES = 32
MAX_FILE_BYTES = 256 * 1024
MAX_DEPTH = 4
_PATH_PART = re.compile(r"\w[\w .()+-]{0,59}")
_IGNORED_NAMES = ("__pycache__", "trainwright.toml", INSTRUCTIONS)

BLANK_JOB_FILE = '# INSTRUCTIONS.md lists the keys and their limits.\n# base_model = "..."\n'
_MAX_ENCODED_BYTES = 4 * MAX_FILE_BYTES + 4
"""The size on disk of the largest allowed file in the widest encoding, UTF-32."""


class Workspace:
    """A set of text files. The methods raise ValueError with a message for the agent.

    With `mirror`, every change is also saved in that folder. `data` holds the family's read-only files, which
    validation adds to the job and which do not count against the limits.
    """

    def __init__(
        self, files: Mapping[str, str], mirror: Path | None = None, data: Mapping[str, str] | None = None
    ) -> None:
        self.files: dict[str, str] = {}
        self._mirror, self._data = mirror, data or {}
        for name, text in files.items():
            self._put(_normalise(name), text)

    @property
    def names(self) -> list[str]:
        return sorted([*self.files, *self._data])

    def read(self, path: str) -> str:
        name = _normalise(path)
        if name in self._data:
            return clip_text(self._data[name])
        if name not in self.files:
            raise ValueError(f"there is no file {name}; there are: {', '.join(self.names)}")
        return self.files[name]

    def write(self, path: str, text: str) -> None:
        name = _normalise(path)
        if name in (INSTRUCTIONS, *self._data):
            raise ValueError(f"{name} is read-only")
        self._put(name, text)

    def edit(self, path: str, old: str, new: str) -> None:
        text = self.read(path)
        if not old:
            raise ValueError("old is empty: give the exact text to replace")
        if (count := text.count(old)) != 1:
            raise ValueError(f"old occurs {count} times in {path}, and must occur exactly once")
        self.write(path, text.replace(old, new))

    def _put(self, name: str, text: str) -> None:
        if "\0" in text or text != text.encode(errors="replace").decode():
            raise ValueError("a file must be Unicode text without NUL characters")
        if len(text.encode()) > MAX_FILE_BYTES:
            raise ValueError(f"a file may be at most {MAX_FILE_BYTES // 1024} KiB")
        others = self.files.keys() - {name}
        if len(others - {INSTRUCTIONS}) >= MAX_FILES and name != INSTRUCTIONS:
            raise ValueError(f"a workspace may hold at most {MAX_FILES} files")
        # Some file systems ignore case, and none lets a file also be a folder.
        for other in (*others, *self._data):
            shorter, longer = sorted((f"{name.casefold()}/", f"{other.casefold()}/"), key=len)
            if longer.startswith(shorter):
                raise ValueError(f"{name} clashes with {other}")
        self.files[name] = text
        if self._mirror:
            write_atomically(self._mirror / name, text)


def _normalise(path: str) -> str:
    parts = path.strip().removeprefix("./").split("/")
    if len(parts) > MAX_DEPTH or not all(_PATH_PART.fullmatch(part) for part in parts):
        raise ValueError(
            f"{path[:80]!r} is not a path in the workspace: use a relative one such as job.toml, of at most "
            f"{MAX_DEPTH} parts, each up to 60 letters, digits, spaces and ._+-() and not starting with a dot"
        )
    return "/".join(parts)


def read_folder(folder: Path, data: Mapping[str, str] | None = None) -> tuple[dict[str, str], list[Problem]]:
    """Return a folder's files, and a problem for each file that cannot be used. Hidden files and homes are skipped."""
    if not folder.is_dir():
        raise ConfigError(f"{folder} is not a folder")
    workspace = Workspace({}, data=data)
    problems: list[Problem] = []
    for count, path in enumerate(_walk(folder, 1)):
        name = path.relative_to(folder).as_posix().encode(errors="replace").decode()
        try:
            if path.is_symlink() or not path.is_file():
                raise ValueError(f"only plain files, at most {MAX_DEPTH} levels deep, can be part of a job")
            if data and name in data:
                if decode(path.read_bytes()) != data[name]:
                    raise ValueError("the task supplies this file, and this is not its copy: delete it")
                continue
            with path.open("rb") as file:
                content = file.read(_MAX_ENCODED_BYTES + 1)
            if len(content) > _MAX_ENCODED_BYTES:
                raise ValueError(f"a file may be at most {MAX_FILE_BYTES // 1024} KiB")
            workspace.write(name, decode(content))
        except (ValueError, OSError) as error:
            problems.append(Problem(code="bad_file", message=str(error), file=name))
        if count >= MAX_FILES:
            break
    return workspace.files, problems


def _walk(folder: Path, depth: int) -> Iterator[Path]:
    for name in sorted(os.listdir(folder)):
        path = folder / name
        # A home holds the hidden items, and `trainwright submit .` creates one inside the workspace.
        if name.startswith(".") or name in _IGNORED_NAMES or Home.exists(path):
            continue
        if path.is_dir() and not path.is_symlink() and depth < MAX_DEPTH:
            yield from _walk(path, depth + 1)
        else:
            yield path
