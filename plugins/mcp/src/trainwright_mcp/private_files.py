"""Finds the files from which a program could learn an episode's hidden items."""

from dataclasses import dataclass
from pathlib import Path

from trainwright import Family, Settings, Task

_SETTINGS_FILES = ("trainwright.toml", ".env")


@dataclass(frozen=True)
class PrivateFiles:
    paths: tuple[Path, ...]
    """The files and folders to hide. A file comes before the folder that holds it."""
    has_other_source: bool
    """Whether the items also come from somewhere that cannot be hidden, such as a public data set."""
    seed_is_in_command_line: bool
    """Whether anyone who can list this process can read the eval seed."""


def find_private_files(settings: Settings, family: Family, task: Task) -> PrivateFiles:
    home = settings.home.expanduser()
    seed_source = settings.source(("eval", "seed"))
    # A family with fixed items does not draw them from the eval seed. Its options name the files that hold them.
    has_fixed_items = family.split("dev", 1) is not None
    sources = [Path(str(value)) for key, value in task.options.items() if key.endswith("file") and value]
    if not has_fixed_items:
        sources = []
    candidates = [home / "trainwright.db", *map(Path, (*_SETTINGS_FILES, seed_source)), *sources]
    files = dict.fromkeys(path.resolve() for path in candidates if path.is_file())
    return PrivateFiles(
        paths=(*files, home.resolve()),
        has_other_source=has_fixed_items and not (sources and all(path.is_file() for path in sources)),
        seed_is_in_command_line=seed_source == "--set",
    )
