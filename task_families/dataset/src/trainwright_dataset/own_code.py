"""The user's own grader and tools: one Python file, whose source travels with the task."""

import ast
import functools
import sys
import types
from importlib import resources
from pathlib import Path
from typing import Any

from trainwright import ConfigError, Tool, derive_seed, open_text
from trainwright_dataset import graders
from trainwright_dataset.config import BUILT_IN, DatasetConfig

_MOST_CHARACTERS = 100_000
_OURS = {"GRADER", "OPTIONS", "TRAIN", "make_task", "well_formed", "graded", "NUMBER"}


def read_code(config: DatasetConfig, folder: Path) -> str:
    """The source, once it is known to define what the options name."""
    if not config.code:
        if config.grader not in BUILT_IN or config.tools:
            what = "tools" if config.tools else f"a grader other than {', '.join(BUILT_IN)}"
            raise ConfigError(f'options: {what} needs code = "FILE.py", the file that defines it')
        return ""
    with open_text(path := folder / Path(config.code).expanduser()) as file:
        source = file.read(_MOST_CHARACTERS + 1)
    if len(source) > _MOST_CHARACTERS:
        raise ConfigError(f"{path}: it may have {_MOST_CHARACTERS} characters")
    try:
        defined = functions_in(source)
    except Exception as error:
        raise ConfigError(f"{path}: {type(error).__name__}: {error}") from None
    for name in (*config.tools, *([] if config.grader in BUILT_IN else [config.grader])):
        if not isinstance(defined.get(name), types.FunctionType):
            raise ConfigError(f"{path}: it has no function {name}")
    try:
        list(map(Tool.of, (defined[name] for name in config.tools)))
    except TypeError as error:
        raise ConfigError(f"{path}: {error}") from None
    _check_it_can_be_a_job(source, path, defined)
    return source


@functools.lru_cache(maxsize=8)
def functions_in(source: str) -> dict[str, Any]:
    module = types.ModuleType(f"dataset_code_{derive_seed(source)}")
    sys.modules[module.__name__] = module  # Dataclasses look their module up.
    exec(compile(source, "code", "exec", dont_inherit=True), vars(module))
    return vars(module)


def _check_it_can_be_a_job(source: str, path: Path, defined: dict[str, Any]) -> None:
    ours = _OURS | {name for name, value in vars(graders).items() if isinstance(value, types.FunctionType)}
    if taken := sorted(ours & defined.keys()):
        raise ConfigError(f"{path}: the starter's environment.py uses the name {taken[0]}: choose another")
    for node in ast.walk(ast.parse(source)):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for name in [node.module or "."] if isinstance(node, ast.ImportFrom) else names:
            if name.partition(".")[0] not in sys.stdlib_module_names:
                raise ConfigError(f"{path}: it imports {name}, but jobs have only the standard library")


def environment(config: DatasetConfig, source: str, options: dict[str, Any]) -> str:
    """environment.py of the starter and of the reference job."""
    built_in = config.grader in BUILT_IN
    grading = (
        'matches(GRADER, rollout.answer, task["answer"], OPTIONS)' if built_in else f"{config.grader}(task, rollout)"
    )
    files = resources.files(__package__)
    rest = (files / "environment.py.txt").read_text("utf-8")
    rest = rest.format(grader=config.grader, options=options, grading=grading, tools=", ".join(config.tools))
    return "\n".join(filter(None, [source, (files / "graders.py").read_text("utf-8")])) + rest
