"""Removes the tasks from a copy of a taskset's package, so that a job gets its tools and rewards but no hidden item.

`load` is emptied, and then everything that only `load` used is removed: functions, constants, imports, modules and data
files. Whatever a tool or a reward refers to stays, because it could not work otherwise.
"""

import ast
import re
from collections.abc import Collection, Iterator, Mapping
from fnmatch import fnmatch
from pathlib import PurePosixPath

_WORD = re.compile(r"[^\W\d]\w*")
_EMPTY_LOAD = "raise NotImplementedError('This copy of the taskset has no tasks.')"


def without_tasks(
    files: Mapping[str, str | None], taskset_classes: Collection[str], other_classes: Collection[str]
) -> dict[str, str | None]:
    """Return a package's files without its tasks. A file that is not text is None.

    `taskset_classes` names the taskset's class and its base classes. `other_classes` must stay too.
    """
    trees = {name: ast.parse(text or "") for name, text in files.items() if name.endswith(".py")}
    used_before = _used_words(trees.values())
    classes = [node for tree in trees.values() for node in ast.walk(tree) if _is_named_class(node, taskset_classes)]
    for node in classes:
        for method in _body(node):
            if isinstance(method, ast.FunctionDef) and method.name == "load":
                method.body = ast.parse(_EMPTY_LOAD).body

    while True:
        # A name that was never used may be there for its side effect, so only those that lost their users go.
        orphans = used_before - _used_words(trees.values()) - {"load", "toolsets", *taskset_classes, *other_classes}
        blocks = [_body(node) for node in (*trees.values(), *classes)]
        unused = [(block, node) for block in blocks for node in block if _defines_only(node, orphans)]
        if not unused:
            break
        for block, node in unused:
            block.remove(node)

    imported = {word for tree in trees.values() for word in _imported_words(tree)}
    kept = {name: tree for name, tree in trees.items() if _is_needed(name, imported)}
    texts = [text for tree in kept.values() for text in _strings(tree)]
    data = {name: text for name, text in files.items() if name not in trees and _is_mentioned(name, texts)}
    return {**{name: ast.unparse(tree) + "\n" for name, tree in kept.items()}, **data}


def imported_packages(source: str) -> set[str]:
    """Return the top-level packages that a module imports, leaving out relative imports."""
    modules = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            modules |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            modules.add(node.module)
    return {module.partition(".")[0] for module in modules}


def _is_named_class(node: ast.AST, names: Collection[str]) -> bool:
    return isinstance(node, ast.ClassDef) and node.name in names


def _body(node: ast.AST) -> list[ast.stmt]:
    assert isinstance(node, ast.Module | ast.ClassDef)
    return node.body


def _used_words(trees: Collection[ast.AST]) -> set[str]:
    """Return every name that is read. A short string counts too, because it may be an annotation or be in `__all__`."""
    words = set()
    for tree in trees:
        for node in ast.walk(tree):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
                words.add(node.id)
            elif isinstance(node, ast.Attribute):
                words.add(node.attr)
        words.update(word for text in _strings(tree) if " " not in text for word in _WORD.findall(text))
    return words


def _defines_only(node: ast.stmt, names: Collection[str]) -> bool:
    """Return whether a statement defines nothing but these names. An import loses those of them that it has."""
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            return node.name in names
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return name in names
        case ast.Import() | ast.ImportFrom():
            node.names = [alias for alias in node.names if (alias.asname or alias.name) not in names]
            return not node.names
    return False


def _strings(tree: ast.AST) -> Iterator[str]:
    docstrings = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and id(node) not in docstrings:
            yield node.value


def _imported_words(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from _WORD.findall(ast.unparse(node))
    for text in _strings(tree):  # A config can name a function by its module.
        yield from _WORD.findall(text) if " " not in text else ()


def _is_needed(module_path: str, imported: Collection[str]) -> bool:
    path = PurePosixPath(module_path)
    return path.stem == "__init__" or len(path.parts) == 1 or path.stem in imported


def _is_mentioned(data_path: str, texts: Collection[str]) -> bool:
    """Return whether the code names a data file, or a pattern, suffix or folder through which it could find it."""
    path = PurePosixPath(data_path)
    ways = {path.suffix, *path.parts[1:-1]} - {""}
    return any(path.name in text or text.strip("/") in ways or fnmatch(path.name, text) for text in texts)
