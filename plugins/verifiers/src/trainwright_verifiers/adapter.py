"""Gives a native verifiers environment the form of a plain-Python one, inside the sandbox.

verifiers runs tools behind MCP servers and records a trace at a proxy. The sandbox has no sockets, so this module calls
the tools directly and rebuilds the trace from the finished rollout. The scoring itself is verifiers' own.

This file is sent into the sandbox as source, so it imports nothing of Trainwright's. It must work with the release of
verifiers that this package pins, and with the one that prime-rl uses.
"""

import functools
import inspect
import itertools
import json
import random
import sys
import types
import typing
from collections.abc import Callable, Iterator
from typing import Any

import pydantic
import pydantic_core
import verifiers
import verifiers.v1 as vf
from verifiers.v1.mcp.server import _call_state  # The only private name: it holds the state that a tool sees.
from verifiers.v1.state import state_cls
from verifiers.v1.trace import AgentInfo, ModelCall, TraceTask, VersionInfo
from verifiers.v1.utils.decorators import discover_decorated, invoke
from verifiers.v1.utils.generic import concrete_type

MOST_TASKS = 10_000
"""How many tasks are read from a taskset that has no seed."""
_FORBIDDEN_EVENTS = {
    **dict.fromkeys(("socket.__new__", "socket.getaddrinfo", "socket.gethostbyname"), "the network"),
    **dict.fromkeys(("subprocess.Popen", "os.system", "os.fork", "os.posix_spawn", "os.exec"), "another process"),
    **dict.fromkeys(("_thread.start_new_thread", "_thread.start_joinable_thread"), "a thread"),
}
_missed: list[str] = []
"""What the code has asked for and could not get. Code may swallow the error, but its scores would still be wrong."""


class Unsupported(Exception):
    """The environment uses a part of verifiers that Trainwright cannot provide."""


def _unavailable(what: str) -> typing.NoReturn:
    _missed.append(what)
    raise Unsupported(f"{what} is not available")


class _NoRuntime:
    def __getattr__(self, name: str) -> Any:
        _unavailable(f"a runtime (runtime.{name})")


class _RebuiltTrace(vf.Trace):  # type: ignore[misc]
    """A trace without token counts. verifiers would give 0 for them, and a length penalty would silently vanish."""

    def __getattribute__(self, name: str) -> Any:
        if name in ("num_input_tokens", "num_output_tokens", "num_total_tokens", "usage"):
            _unavailable(f"a count of tokens (trace.{name})")
        return super().__getattribute__(name)


# Reading a taskset.


def exported_taskset(module: types.ModuleType) -> Any:
    """Return the Taskset class that a module exports, as verifiers would find it."""
    exported = [getattr(module, name, None) for name in getattr(module, "__all__", ())]
    classes = [found for found in exported if isinstance(found, type)]
    for found in classes:
        if issubclass(found, vf.Env | vf.Harness):
            raise Unsupported(f"{found.__name__} runs its own rollouts, and only a Taskset may be exported")
    tasksets = [found for found in classes if issubclass(found, vf.Taskset)]
    if len(tasksets) != 1:
        raise Unsupported('__all__ must name exactly one Taskset class, as in __all__ = ["MyTaskset"]')
    return tasksets[0]


def config_class(taskset_class: Any) -> Any:
    return concrete_type(taskset_class, vf.TasksetConfig, origin=vf.Taskset) or vf.TasksetConfig


def hooks(task: Any, kind: str) -> list[Any]:
    """Return a task's functions of one kind, such as "reward". Newer releases let the config add some."""
    return list(task.hooks(kind) if hasattr(task, "hooks") and kind != "intercept" else discover_decorated(task, kind))


def obstacles(task: Any, toolsets: list[Any]) -> Iterator[str]:
    """Yield the reasons why a task could not be scored here as verifiers would score it."""
    if task.NEEDS_CONTAINER:
        yield f"{type(task).__name__} needs a container"
    for judge in [*task.config.judges, *(value for _, value in task.config if isinstance(value, vf.JudgeConfig))]:
        yield f"the judge {getattr(judge, 'id', None) or type(judge).__name__} needs a judge model"
    for kind in ("reward", "metric"):
        for function in hooks(task, kind):
            if "runtime" in inspect.signature(function).parameters:
                yield f"the {kind} {function.__name__} needs a runtime"
    for function in hooks(task, "intercept"):
        yield f"{function.__name__} intercepts the model's requests or replies"
    for function in hooks(task, "stop"):
        if any(name in ("Request", "Response") for name in _annotation_names(function)):
            yield f"the stop condition {function.__name__} inspects the model's requests or replies"
    for toolset in toolsets:
        if getattr(toolset.config, "url", None):
            yield f"the toolset {type(toolset).__name__} needs the network"
        elif getattr(getattr(toolset.config, "runtime", None), "type", "subprocess") != "subprocess":
            yield f"the toolset {type(toolset).__name__} needs a container"


def _annotation_names(function: Any) -> list[str]:
    return [getattr(hint, "__name__", "") for hint in typing.get_type_hints(function).values()]


def opening_messages(data: Any) -> list[Any]:
    """Return the messages that verifiers would send to the model before its first turn."""
    system = [vf.SystemMessage(content=data.system_prompt)] if data.system_prompt else []
    return [*system, *([vf.UserMessage(content=data.prompt)] if isinstance(data.prompt, str) else data.prompt or [])]


def item_of(task: Any) -> dict[str, Any]:
    """Return a task as an item. It has an "answer" if the task or its data has one that is text or a number."""
    if task.data.image:
        raise Unsupported(f"a task needs the container image {task.data.image}")
    messages = opening_messages(task.data)
    if not messages or messages[-1].role != "user":
        raise Unsupported("a task's prompt must end with a user's message")
    if any(not isinstance(message.content, str) or getattr(message, "tool_calls", None) for message in messages):
        raise Unsupported("a task's prompt must be plain text, without images or tool calls")
    item = {"prompt": messages[-1].content, "data": task.data.model_dump(mode="json", exclude_defaults=True)}
    if messages[:-1]:
        item["earlier_messages"] = [{"role": message.role, "content": message.content} for message in messages[:-1]]
    if isinstance(answer := getattr(task, "answer", getattr(task.data, "answer", None)), str | int | float):
        item["answer"] = answer
    return item


def tools_of(toolsets: list[Any]) -> dict[str, Any]:
    """Return each tool's method, by the name that verifiers would show to the model."""
    return {
        "_".join(filter(None, (toolset.server_name, method.tool_name or method.__name__))): method
        for toolset in toolsets
        for method in discover_decorated(toolset, "tool")
    }


def tool_signature(method: Any) -> inspect.Signature:
    """Return a tool's signature with plain types, after a first parameter for the item."""
    hints = typing.get_type_hints(method)
    parameters = [inspect.Parameter("_item", inspect.Parameter.POSITIONAL_OR_KEYWORD)]
    for name, parameter in inspect.signature(method).parameters.items():
        default = parameter.default
        if isinstance(default, pydantic.fields.FieldInfo):
            default = parameter.empty if default.is_required() else default.default
        parameters.append(
            parameter.replace(kind=parameter.KEYWORD_ONLY, default=default, annotation=hints.get(name, str))
        )
    return inspect.Signature(parameters)


# One rollout.


_validated = functools.cache(pydantic.validate_call)


def _as_text(result: object) -> str:
    """Return what the model would be shown for a tool's result, once it had passed through MCP."""
    if isinstance(result, list | tuple) and result:
        return "\n".join(map(_as_text, result))
    return result if isinstance(result, str) else pydantic_core.to_json(result, fallback=str, indent=2).decode()


def _overlap(first: str, second: str) -> bool:
    return first in second or second in first


class TaskRollout:
    """The task, the tools and the trace of one rollout."""

    def __init__(self, task: Any, shared_toolsets: list[Any]) -> None:
        self._task = task
        self._own_toolsets = task.toolsets(task.config)
        self._tools = tools_of([*shared_toolsets, *self._own_toolsets])
        self._trace = _RebuiltTrace(
            task=TraceTask(type=type(task).__name__, data=task.data),
            state=state_cls(type(task))(),
            agent=AgentInfo(config=vf.AgentConfig()),
            verifiers=VersionInfo(version=verifiers.__version__),
        )
        self._states: list[tuple[str, dict[str, Any], Any]] = []
        """Each call that reached a tool, with the state after it."""
        self._scores: dict[str, float] | None = None

    def __deepcopy__(self, memo: object) -> "TaskRollout":
        return self  # Each rubric function gets a copy of the state, but all of them must reach the same rollout.

    async def set_up(self) -> None:
        await invoke(self._task.setup, {"trace": self._trace, "runtime": _NoRuntime()})
        for toolset in self._own_toolsets:
            await toolset.setup()
            await toolset.setup_task(self._task.data)

    async def call(self, name: str, arguments: dict[str, Any]) -> str:
        """Run a tool. As in verifiers, a tool that raises leaves the state unchanged."""
        method = self._tools[name]
        before = self._states[-1][2] if self._states else self._trace.state
        self._states.append((name, arguments, before))
        has_state = state_cls(type(method.__self__)) is not vf.State
        state = before.model_copy(deep=True) if has_state else vf.State()
        token = _call_state.set(state)
        try:
            result = _validated(method.__func__)(method.__self__, **arguments)
            text = _as_text(await result if inspect.isawaitable(result) else result)
        except (PermissionError, FileNotFoundError, ImportError) as error:
            wanted = str(getattr(error, "filename", None) or getattr(error, "name", None) or "")
            if wanted and not any(_overlap(str(argument), wanted) for argument in arguments.values()):
                _missed.append(wanted)  # The tool itself needs this, and the model did not choose it.
            raise
        finally:
            _call_state.reset(token)
        if has_state:
            self._states[-1] = (name, arguments, state)
        return text

    async def scores(self, rollout: Any) -> dict[str, float]:
        """Return each reward function's weighted score. Their sum is verifiers' reward."""
        if self._scores is None:
            await self._rebuild_trace(rollout)
            await invoke(self._task.finalize, {"trace": self._trace, "runtime": _NoRuntime()})
            try:
                await self._task.score(self._trace, _NoRuntime())
            except Exception as error:
                _raise_if_something_was_missed()
                raise error.__cause__ or error from None  # verifiers wraps the error, which hides its line.
            _raise_if_something_was_missed()
            self._scores = self._scores_by_function()
        return self._scores

    def _scores_by_function(self) -> dict[str, float]:
        """A function may return several named scores. These count for the first function that has none of its own."""
        recorded = {name: reward.value for name, reward in self._trace.rewards.items() if reward is not None}
        names = [function.__name__ for function in hooks(self._task, "reward")]
        scores = {name: recorded.get(name, 0.0) for name in names}
        owner = next((name for name in names if name not in recorded), names[0])
        scores[owner] += sum(value for name, value in recorded.items() if name not in names)
        return scores

    async def _rebuild_trace(self, rollout: Any) -> None:
        """Add the model's turns to the trace, up to the point at which a stop condition would have ended them."""
        trace, states = self._trace, self._states.copy()
        # verifiers records a request's new messages only together with the model's reply to them.
        pending = opening_messages(self._task.data)
        for text, calls in self._turns(rollout, sum(message.role != "system" for message in pending)):
            if await self._is_stopped():
                return
            requests = [
                vf.ToolCall(id=f"call_{len(trace.nodes)}_{index}", name=call.name, arguments=json.dumps(call.arguments))
                for index, call in enumerate(calls)
            ]
            reply = vf.AssistantMessage(content=text or None, tool_calls=requests or None)
            for message in (*pending, reply):
                parent = len(trace.nodes) - 1 if trace.nodes else None
                trace.nodes.append(vf.MessageNode(parent=parent, message=message, sampled=message is reply))
            was_cut = not calls and rollout.stop_reason in ("max_tokens", "context")
            finish_reason: Any = "length" if was_cut else "tool_calls" if calls else "stop"
            trace.calls.append(ModelCall(node=len(trace.nodes) - 1, finish_reason=finish_reason))
            pending = []
            for request, call in zip(requests, calls, strict=True):
                pending.append(vf.ToolMessage(tool_call_id=request.id, name=call.name, content=call.result))
                if states and states[0][:2] == (call.name, call.arguments):
                    trace.state = states.pop(0)[2]
        if rollout.stop_reason == "max_turns":
            trace.stop("max_turns")
        elif not (pending and await self._is_stopped()):
            trace.stop("agent_completed")

    def _turns(self, rollout: Any, opening_count: int) -> list[tuple[str, list[Any]]]:
        """Return the text and the calls of each turn. The compact dialect's `answer(x)` becomes the reply `x`."""
        said = [message for message in rollout.messages if message["role"] != "system"][opening_count:]
        calls = iter(rollout.calls)
        turns: list[tuple[str, list[Any]]] = []
        for message in said:
            if message["role"] == "assistant":
                turns.append((message["content"], []))
            else:
                # In the compact dialect, the turn's text is the call, and its result is a user's message.
                text, earlier = turns[-1]
                turns[-1] = (text if message["role"] == "tool" else "", [*earlier, next(calls)])
        unfinished = turns.pop()[0] if turns and not turns[-1][1] else None
        if rollout.answer is not None:
            turns.append((rollout.answer, []))
        elif unfinished is not None:
            turns.append((unfinished if getattr(self._task, "SCORES_UNFINISHED_REPLIES", False) else "", []))
        return turns

    async def _is_stopped(self) -> bool:
        for condition in hooks(self._task, "stop"):
            result = condition(self._trace)
            if await result if inspect.isawaitable(result) else result:
                self._trace.stop(condition.__name__)
                return True
        return False


def _raise_if_something_was_missed() -> None:
    if _missed:
        raise Unsupported(f"a tool or a reward asked for {_missed[0]}, which is not available")


def _note_forbidden_event(event: str, arguments: object) -> None:
    if event in _FORBIDDEN_EVENTS:
        _missed.append(_FORBIDDEN_EVENTS[event])


# The plain-Python form.


class AdaptedTaskset:
    """A taskset with the names that a plain environment.py defines. Its first task shows which tools it has."""

    def __init__(self, taskset_class: Any) -> None:
        self._taskset_class = taskset_class
        self._config = config_class(taskset_class)()
        self._shared_toolsets = taskset_class.toolsets(self._config)
        task = next(iter(taskset_class(self._config)), None)
        if task is None:
            raise Unsupported(f"{taskset_class.__name__}.load gives no tasks")
        self._task_class = type(task)
        self._data_class = type(task.data)
        toolsets = [*self._shared_toolsets, *task.toolsets(task.config)]
        if reasons := list(obstacles(task, toolsets)):
            raise Unsupported("; ".join(reasons))
        self.TOOLS = [self._tool(name, method) for name, method in tools_of(toolsets).items()]
        self.RUBRIC = [self._rubric_function(function) for function in hooks(task, "reward")]
        if hasattr(task, "solve"):
            self.solve = lambda item: self._task_of(item).solve()
        if hasattr(taskset_class, "demonstrations"):
            self.demonstrations = self._demonstrations

    async def set_up(self) -> None:
        for toolset in self._shared_toolsets:
            await toolset.setup()

    def make_task(self, rng: random.Random, progress: float) -> dict[str, Any]:
        fields = type(self._config).model_fields
        if not (self._taskset_class.INFINITE and "seed" in fields):
            return item_of(rng.choice(self._first_tasks))
        update = {"seed": rng.getrandbits(63), **({"progress": progress} if "progress" in fields else {})}
        return item_of(next(iter(self._taskset_class(self._config.model_copy(update=update)))))

    @functools.cached_property
    def _first_tasks(self) -> list[Any]:
        return list(itertools.islice(self._taskset_class(self._config), MOST_TASKS))

    def _demonstrations(self, rng: random.Random) -> Iterator[Any]:
        for found in self._taskset_class(self._config).demonstrations(rng):
            yield item_of(found) if isinstance(found, vf.Task) else found

    def _task_of(self, item: dict[str, Any]) -> Any:
        """Rebuild a task from its data alone, as verifiers' environment server does."""
        return self._task_class(self._data_class.model_validate(item["data"]), self._config.task)

    async def start_rollout(self, item: dict[str, Any]) -> TaskRollout:
        """Return what the tools and the rubric are given in place of the item."""
        rollout = TaskRollout(self._task_of(item), self._shared_toolsets)
        await rollout.set_up()
        return rollout

    def _tool(self, name: str, method: Any) -> Callable[..., Any]:
        async def tool(_item: TaskRollout, **arguments: Any) -> str:
            return await _item.call(name, arguments)

        return _standing_for(method, tool, name, tool_signature(method))

    def _rubric_function(self, reward: Any) -> Callable[..., Any]:
        async def score(state: TaskRollout, rollout: Any) -> float:
            return (await state.scores(rollout))[reward.__name__]

        return _standing_for(reward, score, reward.__name__, inspect.signature(score))


def _standing_for(original: Any, function: Any, name: str, signature: inspect.Signature) -> Callable[..., Any]:
    """Give a function a name and a signature, and let problems with it be reported at the line of `original`."""
    function.__name__, function.__signature__, function.__wrapped__ = name, signature, original
    return typing.cast(Callable[..., Any], function)


async def adapt(module: types.ModuleType) -> AdaptedTaskset:
    """Return the plain-Python form of the taskset that environment.py exports."""
    adapted = AdaptedTaskset(exported_taskset(module))
    sys.addaudithook(_note_forbidden_event)
    await adapted.set_up()
    return adapted
