"""Loads the user's grader and tools. They come from one Python file, whose source travels with the task."""

import ast
import functools
import sys
import types
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

from trainwright import ConfigError, Tool, derive_seed, get_logger, installed_libraries, open_text
from trainwright_dataset.config import BUILT_IN_GRADERS, DatasetConfig

_MAX_SOURCE_CHARACTERS = 100_000
_RESERVED_NAMES = {"GRADER", "OPTIONS", "TRAIN", "make_task", "well_formed", "graded"}
"""The names that environment.py defines after the user's code."""


def read_code(config: DatasetConfig, folder: Path, libraries: Sequence[str]) -> str:
    """Return the source of the `code` file, or "" if the task has none. A relative path starts at `folder`.

    Raises ConfigError unless the source defines the grader and tools that the options name, and can run in a job.
    """
    has_user_grader = config.grader not in BUILT_IN_GRADERS
    if not config.code:
        if has_user_grader or config.tools:
            option = "tools" if config.tools else f"a grader other than {', '.join(BUILT_IN_GRADERS)}"
            raise ConfigError(f'options: {option} needs code = "FILE.py", the file that defines it')
        return ""

    path = folder / Path(config.code).expanduser()
    with open_text(path) as file:
        source = file.read(_MAX_SOURCE_CHARACTERS + 1)
    if len(source) > _MAX_SOURCE_CHARACTERS:
        raise ConfigError(f"{path}: it is longer than {_MAX_SOURCE_CHARACTERS} characters: shorten it")
    try:
        definitions = load_definitions(source)
    except Exception as error:
        raise ConfigError(f"{path}: {type(error).__name__}: {error}") from None

    required = [*config.tools, config.grader] if has_user_grader else config.tools
    for name in required:
        if not isinstance(definitions.get(name), types.FunctionType):
            raise ConfigError(f"{path}: it has no function {name}: define it, or correct the name in the task file")
    for name in config.tools:
        try:
            Tool.of(definitions[name])
        except TypeError as error:
            raise ConfigError(f"{path}: {error}") from None
    _check_first_parameters(source, path, config.tools)
    _check_can_run_in_a_job(source, path, definitions, libraries)
    return source


@functools.lru_cache(maxsize=8)
def load_definitions(source: str) -> dict[str, Any]:
    """Run the source as a module, and return its global names."""
    module = types.ModuleType(f"dataset_code_{derive_seed(source)}")
    sys.modules[module.__name__] = module  # A dataclass looks its module up here.
    exec(compile(source, "code", "exec", dont_inherit=True), vars(module))
    return vars(module)


def _check_first_parameters(source: str, path: Path, tools: Sequence[str]) -> None:
    """Refuse a tool whose first parameter would receive the item, although its code cannot work with an item.

    If the code could mean either the item or an argument, as in `str(value)`, there is only a warning.
    """
    for function in ast.parse(source).body:
        if not isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef) or function.name not in tools:
            continue
        first = next(iter(function.args.args), None)
        if first is None or first.annotation or first.arg in ("task", "item"):
            continue
        if len(function.args.defaults) == len(function.args.args):
            continue
        uses = {
            _use_of(child, parent)
            for parent in ast.walk(function)
            for child in ast.iter_child_nodes(parent)
            if isinstance(child, ast.Name) and child.id == first.arg
        }
        if not uses or "item" in uses:
            continue
        message = (
            f"{path}: in {function.name}, the first parameter, {first.arg}, would receive the item. If the model "
            f"should pass it, annotate it, as in {first.arg}: str. Otherwise write {function.name}(task, ...)"
        )
        if "argument" in uses:
            raise ConfigError(message)
        get_logger("dataset").warning(message)


def _use_of(name: ast.Name, parent: ast.AST) -> Literal["item", "argument", "either"]:
    """Tell from the expression around a name whether it holds the item, which is a dict, or a model's argument."""
    match parent:
        case ast.Subscript(value=value):
            return "item" if value is name else "argument"
        case ast.Attribute(attr=attribute):
            return "item" if hasattr(dict, attribute) else "argument"
        case ast.Compare(ops=[ast.In() | ast.NotIn()], comparators=[container]):
            return "item" if container is name else "argument"
        case ast.Compare(comparators=[ast.Constant(value=str() | int() | float())]):
            return "argument"
        case ast.BinOp(op=operator) if not isinstance(operator, ast.BitOr | ast.Mod):
            return "argument"
        case ast.Call(func=ast.Name(id="int" | "float" | "eval")):
            return "argument"
        case ast.Call(func=ast.Attribute(attr="get"), args=[key, *_]) if key is name:
            return "argument"
    return "either"


def _check_can_run_in_a_job(source: str, path: Path, definitions: dict[str, Any], libraries: Sequence[str]) -> None:
    if clashes := sorted(_RESERVED_NAMES & definitions.keys()):
        raise ConfigError(f"{path}: the starter's environment.py uses the name {clashes[0]}: choose another")
    for module in _imported_modules(source):
        if (package := module.partition(".")[0]) not in installed_libraries(libraries).modules:
            advice = f'list it in the task file, as in libraries = ["{package}"]' if package else "use only one file"
            raise ConfigError(f"{path}: it imports {module}, but jobs have only the standard library: {advice}")


def _imported_modules(source: str) -> Iterator[str]:
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module or "."
