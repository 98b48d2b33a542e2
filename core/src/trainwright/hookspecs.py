"""The hooks that a plugin can implement.

A `register_*` hook is given a function, `register`, and calls it once for each class that the plugin offers. The other
hooks tell a plugin about events. Their arguments are annotated as `Any` because this module imports no other part of
the core. Each docstring names the real types.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import pluggy

hookspec = pluggy.HookspecMarker("trainwright")
hookimpl = pluggy.HookimplMarker("trainwright")

Register = Callable[[Any], None]
"""The type of the `register` argument of every `register_*` hook."""

_Hook = TypeVar("_Hook", bound=Callable[..., None])


@dataclass(frozen=True)
class Kind:
    """A kind of plugin: the hook that registers it, and the name of the class that it must extend."""

    hook: str
    base_class: str


KINDS: dict[str, Kind] = {}
"""Every kind of plugin by name, in the order in which `trainwright plugins` lists them."""


def _registers(kind: str, base_class: str) -> Callable[[_Hook], _Hook]:
    def declare(hook: _Hook) -> _Hook:
        KINDS[kind] = Kind(hook.__name__, base_class)
        return hookspec(hook)

    return declare


@_registers("task_family", "Family")
def register_task_families(register: Register) -> None:
    """Register subclasses of `Family`."""


@_registers("environment", "EnvironmentType")
def register_environments(register: Register) -> None:
    """Register subclasses of `EnvironmentType`."""


@_registers("provider", "Provider")
def register_providers(register: Register) -> None:
    """Register subclasses of `Provider`."""


@_registers("ladder", "Ladder")
def register_ladders(register: Register) -> None:
    """Register subclasses of `Ladder`."""


@_registers("reward", "RewardTerm")
def register_rewards(register: Register) -> None:
    """Register subclasses of `RewardTerm`."""


@_registers("outer_trainer", "OuterTrainer")
def register_outer_trainers(register: Register) -> None:
    """Register subclasses of `OuterTrainer`."""


@_registers("agent", "Agent")
def register_agents(register: Register) -> None:
    """Register subclasses of `Agent`."""


@_registers("inner_trainer", "InnerTrainer")
def register_inner_trainers(register: Register) -> None:
    """Register subclasses of `InnerTrainer`."""


@_registers("evaluator", "Evaluator")
def register_evaluators(register: Register) -> None:
    """Register subclasses of `Evaluator`."""


@_registers("call_format", "CallFormat")
def register_call_formats(register: Register) -> None:
    """Register subclasses of `CallFormat`."""


@_registers("command", "Command")
def register_commands(register: Register) -> None:
    """Register click commands. A command named with two words, such as "export model", joins the first word's group."""


@hookspec(firstresult=True)
def choose_dialect(model: Any, call_formats: Any) -> Any:
    """Return "native" if one of the `CallFormat`s can read the calls of a `Model`, and "compact" if none can.

    This is asked about a model whose dialect neither the task file nor the family gives. None leaves it to others.
    """


@hookspec
def check_run(settings: Any) -> None:
    """Raise ConfigError if a training run cannot work with these `Settings`. Nothing has been spent yet."""


@hookspec
def on_run_start(run: Any) -> None:
    """Called when a `Run` starts or resumes."""


@hookspec
def on_episode_end(episode: Any) -> None:
    """Called with an `Episode` after it is stored with its final status, whether or not it has a reward.

    An episode that ended without a reward can be resumed, and then the hook is called for it again.
    """


@hookspec
def on_step_end(run: Any, step: Any) -> None:
    """Called after a `Step` of a `Run` is stored, and again if the step's held-out score arrives later."""


@hookspec
def on_run_end(run: Any) -> None:
    """Called when a `Run` stops for any reason, including an error."""
