"""Imports environment.py inside the sandbox, calls its functions and holds them to their contract."""

from __future__ import annotations

import copy
import importlib
import inspect
import math
import os
import random
import sys
import traceback
import types
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from typing import Any

from ..rollout.tools import Tool, as_reply, clip_text, run_tool

FILE = "environment.py"
MAX_NESTING = 32
_ENTRY_POINTS = ("make_task", "solve", "demonstrations")


class ContractError(Exception):
    """environment.py does not have the required form. `where` is the function that is at fault."""

    def __init__(self, code: str, message: str, where: object = None) -> None:
        super().__init__(message)
        self.code = code
        self.line = _first_line(where)


class AgentModule:
    """The agent's environment.py. Each public method is a request that the host can make."""

    def __init__(self, run_coroutine: Callable[[Any], Any] | None) -> None:
        self.module = types.ModuleType("environment")
        self.tasks: dict[int, Any] = {}
        """Each open rollout's own copy of its item, which the tools may change."""
        self._demonstrations: dict[int, Iterator[Any]] = {}
        """The passes over `demonstrations` that are under way, by seed."""
        self._run_coroutine = run_coroutine
        self._start_rollout: Callable[[Any], Any] = lambda task: task

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call one of the agent's functions, which may be asynchronous."""
        result = function(*arguments)
        if inspect.isawaitable(result) and self._run_coroutine:
            return self._run_coroutine(result)
        return result

    def load(self, adapter: str = "") -> dict[str, Any]:
        """Import the file, and describe what it defines and how it breaks the contract. `Guest` explains `adapter`."""
        adapting = sys.modules["adapter"] = types.ModuleType("adapter")
        exec(compile(adapter, "adapter", "exec", dont_inherit=True), vars(adapting))
        if adapter:
            sys.path.insert(0, os.getcwd())
        self.module.__file__ = os.path.abspath(FILE)
        sys.modules["environment"] = self.module
        random.seed(0)
        with open(FILE, encoding="utf-8") as source:
            exec(compile(source.read(), FILE, "exec", dont_inherit=True), vars(self.module))
        if adapter:
            self.module = self._call(adapting.adapt, self.module)
            self._start_rollout = self.module.start_rollout
        problems: list[dict[str, Any]] = []

        def attempt(part: Callable[..., Any], *arguments: Any) -> Any:
            try:
                return part(*arguments)
            except ContractError as error:
                problems.append(describe_error(error))

        attempt(self._takes_progress)
        functions = attempt(self._functions, "TOOLS", "tool_interface")
        tools = [attempt(_tool, function) for function in functions or []]
        return {
            "tools": None if functions is None or None in tools else tools,
            "rubric": attempt(self._rubric),
            "solve": callable(getattr(self.module, "solve", None)),
            "demonstrations": callable(getattr(self.module, "demonstrations", None)),
            "lines": {name: _first_line(getattr(self.module, name, None)) for name in _ENTRY_POINTS},
            "problems": problems,
        }

    def _takes_progress(self) -> bool:
        function = getattr(self.module, "make_task", None)
        if not callable(function):
            raise ContractError("make_task", "define make_task(rng), which returns a dict with a prompt and an answer")
        if not (_accepts(function, 2) or _accepts(function, 1)):
            raise ContractError("make_task", "make_task must take (rng) or (rng, progress)", function)
        # An optional second parameter with another name is the author's own, and must keep its default.
        return not _accepts(function, 1) or list(inspect.signature(function).parameters)[1:2] == ["progress"]

    def _functions(self, name: str, code: str) -> list[Any]:
        functions = getattr(self.module, name, None)
        if not isinstance(functions, list | tuple) or not all(map(inspect.isfunction, functions)):
            raise ContractError(code, f"define {name} as a list of functions")
        names = [function.__name__ for function in functions]
        for function in functions:
            if names.count(function.__name__) > 1:
                raise ContractError(code, f"{name} has two functions named {function.__name__}", function)
        return list(functions)

    def _rubric(self) -> dict[str, int | None]:
        functions = self._functions("RUBRIC", "rubric")
        if not functions:
            raise ContractError("rubric", "RUBRIC is empty: list at least one function of (task, rollout)")
        for function in functions:
            if not _accepts(function, 2):
                raise ContractError("rubric", f"{function.__name__} must take (task, rollout)", function)
        return {function.__name__: _first_line(function) for function in functions}

    def make_task(self, seed: int, progress: float) -> Any:
        function = self.module.make_task
        arguments = (random.Random(seed), progress) if self._takes_progress() else (random.Random(seed),)
        task = self._call(function, *arguments)
        _require_json(task, "the task", "task_malformed", function)
        return task

    def solve(self, task: Any) -> Any:
        solution = self._call(self.module.solve, task)
        _require_json(solution, "what solve returns", "solve", self.module.solve)
        return solution

    def start_demonstrations(self, seed: int) -> None:
        function = self.module.demonstrations
        found = self._call(function, random.Random(seed)) if _accepts(function, 1) else None
        if not isinstance(found, Iterable) or isinstance(found, str | dict):
            raise ContractError("demonstrations", "demonstrations must take (rng), and yield dicts", function)
        self._demonstrations[seed] = iter(found)

    def next_demonstration(self, seed: int) -> list[Any]:
        """Return a list that holds the next demonstration, or an empty list after the last."""
        for demonstration in self._demonstrations[seed]:
            _require_json(demonstration, "a demonstration", "task_malformed", self.module.demonstrations)
            return [demonstration]
        del self._demonstrations[seed]
        return []

    def begin(self, rollout: int, task: Any) -> None:
        self.tasks[rollout] = self._call(self._start_rollout, task)

    def forget(self, rollout: int) -> None:
        del self.tasks[rollout]

    def call(self, rollout: int, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        function = next(tool for tool in self.module.TOOLS if tool.__name__ == name)
        try:
            return {"result": as_reply(self._call(run_tool, function, self.tasks[rollout], arguments))}
        except MemoryError:
            raise
        except Exception as error:
            return {"error": clip_text(str(error) or type(error).__name__), "raised": describe_error(error)}

    def score(self, rollout: int, record: dict[str, Any]) -> dict[str, float]:
        task = self.tasks.pop(rollout)
        scores = {}
        for function in self.module.RUBRIC:
            view = types.SimpleNamespace(**copy.deepcopy(record))
            view.calls = [types.SimpleNamespace(**call) for call in view.calls]
            value = self._call(function, copy.deepcopy(task), view)
            if isinstance(value, str | bytes) or not hasattr(value, "__float__") or not math.isfinite(value):
                message = f"{function.__name__} returned {repr(value)[:60]}, and must return a finite number"
                raise ContractError("rubric_not_finite", message, function)
            scores[function.__name__] = float(value)
        return scores

    def call_function(self, function: str, arguments: list[Any]) -> Any:
        """Call "module.function" for `run_isolated`, in whose sandbox there is no environment.py."""
        if os.getcwd() not in sys.path:
            sys.path.insert(0, os.getcwd())
            random.seed(0)
        module, _, name = function.rpartition(".")
        value = self._call(getattr(importlib.import_module(module), name), *arguments)
        _require_json(value, "the result", "raised", None)
        return value


def _accepts(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        return False
    return True


def _first_line(function: object) -> int | None:
    code = getattr(getattr(function, "__wrapped__", function), "__code__", None)
    return code.co_firstlineno if code and code.co_filename == FILE else None


def _tool(function: Callable[..., Any]) -> dict[str, Any]:
    try:
        return {**asdict(Tool.of(function)), "line": _first_line(function)}
    except TypeError as error:
        raise ContractError("tool_interface", str(error), function) from None


def _require_json(value: object, what: str, code: str, function: object, depth: int = 0) -> None:
    fault = None
    if depth > MAX_NESTING:
        fault = f"more than {MAX_NESTING} levels of nesting"
    elif isinstance(value, dict | list | tuple):
        if isinstance(value, dict) and not all(isinstance(key, str) for key in value):
            fault = "a dict key that is not a string"
        for part in value.values() if isinstance(value, dict) else value:
            _require_json(part, what, code, function, depth + 1)
    elif isinstance(value, float) and not math.isfinite(value):
        fault = str(value)
    elif not isinstance(value, str | int | float | None):
        fault = f"a {type(value).__name__}"
    if fault:
        raise ContractError(code, f"{what} must be plain JSON, but holds {fault}", function)


def describe_error(error: BaseException) -> dict[str, Any]:
    if isinstance(error, ContractError):
        return {"code": error.code, "message": str(error), "line": error.line}
    if isinstance(error, SyntaxError) and error.filename == FILE:
        return {"code": "syntax", "message": f"{type(error).__name__}: {error.msg}", "line": error.lineno}
    lines = [line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == FILE]
    message = clip_text(f"{type(error).__name__}: {error}".removesuffix(": "), 500)
    if isinstance(error, ImportError):
        message += " (only the standard library and the task's libraries can be imported)"
    elif isinstance(error, PermissionError):
        message += " (the sandbox allows reading the workspace and writing in tempfile.gettempdir(), nothing else)"
    code = "memory" if isinstance(error, MemoryError) else "raised"
    return {"code": code, "message": message, "line": lines[-1] if lines else None}
