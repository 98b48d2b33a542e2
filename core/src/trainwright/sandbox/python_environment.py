"""The plain-Python environment: an environment.py that runs in the sandbox."""

from __future__ import annotations

import contextlib
import itertools
import json
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..rollout.environment import Environment, EnvironmentFault, RolloutState
from ..rollout.loop import EARLIER_MESSAGES, Rollout, Solution, ToolError
from ..rollout.tools import MAX_TOOL_OUTPUT, Parameter, Tool, clip_text
from .host import MIB, Sandbox, SandboxLimits, as_fault, protocol_violation
from .isolated import run_calls

_MOST_ISOLATED_CALLS = 256


@dataclass(frozen=True)
class Guest:
    """What a job's sandbox holds besides the job's own files."""

    libraries: tuple[str, ...] = ()
    """The installed packages that may be imported."""
    adapter: str = ""
    """The source of a module that translates an environment.py of another form.

    Its `adapt(module)` returns an object with the names of the plain-Python form, and with `start_rollout(item)`, whose
    result the tools and the rubric are given in place of the item. Its items need no answer.
    """
    scoring_seconds: float | None = None
    """How long the rubric may take on one rollout, if that differs from the limit on other calls."""

    def describe(self) -> str:
        """Tell an agent what its environment.py may do in this sandbox."""
        limits = SandboxLimits()
        imports = " and ".join(filter(None, ["the standard library", ", ".join(self.libraries)]))
        return (
            f"It may import only {imports}, and has no network, threads or\n"
            "processes. It can read the workspace and write in `tempfile.gettempdir()`. One call may take\n"
            f"{limits.call_seconds:g} s, and the process {limits.memory // MIB} MiB."
        )

    def open(self, files: Mapping[str, str], *, unsafe: bool | None = None, parent: Path | None = None) -> Environment:
        """Start a sandbox, and import environment.py in it. By default, `unsafe` follows the command line."""
        return PythonEnvironment(Sandbox(files, unsafe=unsafe, parent=parent, libraries=self.libraries), self)


class PythonEnvironment(Environment):
    """Imports environment.py in a sandbox, and takes over closing that sandbox.

    The methods wait for the sandbox without yielding to the event loop. A call usually takes under a millisecond, and
    this keeps the rollouts of a step together, so that a trainer samples the same batches on every run.
    """

    def __init__(self, sandbox: Sandbox, guest: Guest | None = None) -> None:
        self._guest = guest or Guest()
        self._sandbox = sandbox
        sandbox.on_request = self._run_isolated
        self._rollout_numbers = itertools.count()
        self.sandbox_layers = sandbox.layers
        try:
            self._read_description(sandbox.ask("load", adapter=self._guest.adapter))
        except BaseException:
            sandbox.close()
            raise

    def _run_isolated(self, request: Any) -> dict[str, Any]:
        """Serve the guest's call of `run_isolated`."""
        match request:
            case {"files": dict(files), "calls": list(calls), "seconds": int(seconds) | float(seconds)} if (
                _is_encodable(files)
                and all(isinstance(text, str) for text in files.values())
                and all(_is_pair(call, str, list) for call in calls)
                and len(calls) <= _MOST_ISOLATED_CALLS
            ):
                try:
                    where = self._sandbox.parent
                    return {"outcomes": run_calls(files, calls, seconds, unsafe=self._sandbox.unsafe, parent=where)}
                except ValueError as error:
                    return {"refused": str(error)}
        calls_form = f'up to {_MOST_ISOLATED_CALLS} pairs of "module.function" and a list of arguments'
        return {"refused": f"run_isolated takes a dict of texts by file name, and {calls_form}"}

    def _read_description(self, found: Any) -> None:
        with _reading_untrusted_reply():
            self.problems = [as_fault(problem) for problem in found["problems"]]
            self.tools = None if found["tools"] is None else [_read_tool(tool) for tool in found["tools"]]
            self.rubric = None if found["rubric"] is None else [str(name) for name in found["rubric"]]
            self.has_solve = bool(found["solve"])
            self.has_demonstrations = bool(found["demonstrations"])
            tool_lines = {tool["name"]: tool["line"] for tool in found["tools"] or []}
            lines = {**found["lines"], **(found["rubric"] or {}), **tool_lines}
            self.lines = {str(name): line for name, line in lines.items() if type(line) is int}

    async def make_task(self, seed: int, progress: float) -> dict[str, Any]:
        return self._checked_item(self._sandbox.ask("make_task", seed=seed, progress=progress), "make_task")

    async def demonstrations(self, seed: int) -> AsyncIterator[dict[str, Any]]:
        self._sandbox.ask("start_demonstrations", seed=seed)
        while True:
            match self._sandbox.ask("next_demonstration", seed=seed):
                case []:
                    return
                case [{"messages": messages} as conversation] if "prompt" not in conversation:
                    yield {"messages": self._checked_conversation(messages)}
                case [item]:
                    yield self._checked_item(item, "demonstrations")
                case _:
                    raise protocol_violation()

    def _checked_conversation(self, messages: Any) -> Any:
        if not _are_messages(messages) or not _is_encodable(messages):
            fault = '"messages" must be a list of dicts, each with a "role" and a "content" that is text'
        elif not any(message["role"] == "user" for message in messages) or messages[-1]["role"] != "assistant":
            fault = "\"messages\" must have a user's message, and must end with an assistant's"
        else:
            return messages
        raise EnvironmentFault("task_malformed", fault, self.lines.get("demonstrations"))

    def _checked_item(self, item: object, function: str) -> dict[str, Any]:
        if not isinstance(item, dict):
            verb = "return" if function == "make_task" else "yield"
            fault = f"{function} must {verb} a dict, not {type(item).__name__}"
        elif not isinstance(item.get("prompt"), str) or not item["prompt"].strip():
            fault = 'a task needs a "prompt" that is a non-empty string'
        elif "answer" not in item and not self.has_solve and not self._guest.adapter:
            fault = 'a task needs an "answer", unless solve(task) is defined'
        elif not self.has_solve and not isinstance(item.get("answer", ""), str | int | float):
            fault = 'a task\'s "answer" must be a string or a number, unless solve(task) is defined'
        elif not _are_messages(item.get(EARLIER_MESSAGES, [])):
            fault = f'"{EARLIER_MESSAGES}" must be a list of dicts, each with a "role" and a "content" that is text'
        elif not _is_encodable(item):
            fault = "a task holds text that is not valid Unicode"
        else:
            return item
        raise EnvironmentFault("task_malformed", fault, self.lines.get(function))

    async def start_rollout(self, item: Mapping[str, Any]) -> RolloutState:
        number = next(self._rollout_numbers)
        self._sandbox.ask("begin", rollout=number, task=item)
        return _SandboxedRollout(self._sandbox, number, self.rubric or (), self._guest.scoring_seconds)

    async def solve(self, item: Mapping[str, Any]) -> Solution:
        solution = self._sandbox.ask("solve", task=item)
        match solution:
            case [list(calls), str() | int() | float() | None as answer]:
                if _is_encodable(solution) and all(_is_pair(call, str, dict) for call in calls):
                    return [(name, arguments) for name, arguments in calls], None if answer is None else str(answer)
        message = 'solve must return ([("tool name", {"argument": value}), ...], answer)'
        raise EnvironmentFault("solve", message, self.lines.get("solve"))

    def close(self) -> None:
        self._sandbox.close()


class _SandboxedRollout(RolloutState):
    """A rollout whose copy of the item is kept in the sandbox under a number."""

    def __init__(self, sandbox: Sandbox, number: int, rubric: Sequence[str], scoring_seconds: float | None) -> None:
        self._sandbox = sandbox
        self._number = number
        self._rubric = rubric
        self._scoring_seconds = scoring_seconds

    async def call_tool(self, name: str, arguments: dict[str, Any]) -> str:
        reply = self._sandbox.ask("call", rollout=self._number, name=name, arguments=arguments)
        with _reading_untrusted_reply():
            if "error" in reply:
                self.raised = (*self.raised, as_fault(reply["raised"]))
                raise ToolError(str(reply["error"]))
            # The guest has cut the result already. The margin leaves room for its note about the cut.
            return clip_text(str(reply["result"]), MAX_TOOL_OUTPUT + 100)

    async def score(self, rollout: Rollout) -> Mapping[str, float]:
        reply = self._sandbox.ask("score", self._scoring_seconds, rollout=self._number, record=rollout.as_json())
        with _reading_untrusted_reply():
            return {name: float(reply[name]) for name in self._rubric}

    async def discard(self) -> None:
        self._sandbox.ask("forget", rollout=self._number)


@contextlib.contextmanager
def _reading_untrusted_reply() -> Iterator[None]:
    """The agent's code shares the guest's process and can forge a reply, so a reply may have any shape."""
    try:
        yield
    except (LookupError, TypeError, ValueError, OverflowError):
        raise protocol_violation() from None


def _read_tool(found: Mapping[str, Any]) -> Tool:
    parameters = tuple(Parameter(str(p["name"]), str(p["type"]), bool(p["required"])) for p in found["parameters"])
    return Tool(str(found["name"]), "", parameters)


def _is_pair(value: object, first: type, second: type) -> bool:
    return isinstance(value, list) and [type(part) for part in value] == [first, second]


def _are_messages(value: object) -> bool:
    return isinstance(value, list) and all(map(_is_message, value))


def _is_message(value: object) -> bool:
    match value:
        case {"role": "assistant", "tool_calls": [_, *_] as calls}:
            return all(map(_is_written_call, calls))
        case {"role": "system" | "user" | "assistant" | "tool", "content": str(), **others}:
            return not others.get("tool_calls")
    return False


def _is_written_call(value: object) -> bool:
    match value:
        case {"function": {"name": str()}}:
            return True
    return False


def _is_encodable(value: object) -> bool:
    try:
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError):
        return False
    return True
