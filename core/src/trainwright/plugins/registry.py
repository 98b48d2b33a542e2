"""Finds the installed plugins. There is no global registry: whoever needs one makes one."""

import functools
import inspect
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import click
import pluggy

from trainwright.episodes.agent import Agent
from trainwright.episodes.reward import RewardTerm
from trainwright.errors import ConfigError, TrainwrightError
from trainwright.inputs.tables import nearest
from trainwright.jobs.evaluation import Evaluator
from trainwright.jobs.provider import Ladder, Provider
from trainwright.jobs.training import InnerTrainer
from trainwright.outer.trainer import OuterTrainer
from trainwright.plugins import hookspecs, ladders
from trainwright.tasks.family import Family

GROUP = "trainwright"
KINDS: dict[str, tuple[str, type]] = {
    "task_family": ("register_task_families", Family),
    "provider": ("register_providers", Provider),
    "ladder": ("register_ladders", Ladder),
    "reward": ("register_rewards", RewardTerm),
    "outer_trainer": ("register_outer_trainers", OuterTrainer),
    "agent": ("register_agents", Agent),
    "inner_trainer": ("register_inner_trainers", InnerTrainer),
    "evaluator": ("register_evaluators", Evaluator),
    "command": ("register_commands", click.Command),
}
FIRST_PARTY = {
    **{
        f"task_families/{name}": {"task_family": [name]}
        for name in (
            "calc_chain",
            "persona_hops",
            "unit_ladder",
            "ledger_audit",
            "meeting_slot",
            "triage",
            "reasoning_gym",
            "dataset",
        )
    },
    "rewards/strict": {"reward": ["strict_validation", "strict_job_quality", "strict_token_cost"]},
    **{f"providers/{name}": {"provider": [name]} for name in ("local", "mock", "runpod", "ray")},
    "rewards/standard": {"reward": ["validation", "job_quality", "train_speed", "compute_used"]},
    "plugins/agents": {"agent": ["openai", "reference", "search"]},
    "plugins/torch": {"inner_trainer": ["torch"], "evaluator": ["torch"], "outer_trainer": ["local"]},
    "plugins/prime-rl": {"inner_trainer": ["prime-rl"], "evaluator": ["vllm"]},
    "plugins/tinker": {"outer_trainer": ["tinker"]},
    "plugins/viewer": {"command": ["view", "report"]},
}


@dataclass(frozen=True)
class Entry:
    kind: str
    name: str
    distribution: str
    version: str
    plugin: Any


class Registry:
    """The installed plugins, and those of any `extra` modules or objects that implement hooks."""

    def __init__(self, extra: Iterable[object] = ()) -> None:
        self._entries: dict[tuple[str, str], Entry] = {}
        self._load(ladders, "trainwright-core", metadata.version("trainwright-core"))
        for point in sorted(metadata.entry_points(group=GROUP), key=lambda point: point.name):
            origin = (point.dist.name, point.dist.version) if point.dist else (point.name, "unknown")
            self._load(point, *origin)
        self.extra_modules: list[str] = []
        """Those that a job's process can import too."""
        for module in extra:
            if inspect.ismodule(module) and module.__spec__ and module.__name__ != "__main__":
                self.extra_modules.append(module.__name__)
            self._load(module, getattr(module, "__name__", type(module).__name__), "unknown")

    def _load(self, source: object, distribution: str, version: str) -> None:
        # One manager for each plugin, so that whatever goes wrong has a distribution's name on it.
        manager = pluggy.PluginManager(GROUP)
        manager.add_hookspecs(hookspecs)
        try:
            manager.register(source.load() if isinstance(source, metadata.EntryPoint) else source)
            manager.check_pending()
            for kind, (hook, _) in KINDS.items():
                getattr(manager.hook, hook)(register=functools.partial(self._add, kind, distribution, version))
        except Exception as error:
            cause = error if isinstance(error, TrainwrightError) else f"{type(error).__name__}: {error}"
            raise TrainwrightError(
                f"the plugin {distribution} failed to load: {cause}. Repair it, or: pip uninstall {distribution}"
            ) from error

    def _add(self, kind: str, distribution: str, version: str, plugin: Any) -> None:
        base = KINDS[kind][1]
        fits = isinstance(plugin, base) if kind == "command" else isinstance(plugin, type) and issubclass(plugin, base)
        name = getattr(plugin, "name", None)
        if not fits or not isinstance(name, str):
            raise TrainwrightError(f"{plugin!r} is not a {base.__name__} with a name")
        if inspect.isabstract(plugin):
            raise TrainwrightError(f"the {kind} {name} lacks {', '.join(sorted(plugin.__abstractmethods__))}")
        if rival := self._entries.get((kind, name)):
            raise TrainwrightError(f"{rival.distribution} also has a {kind} named {name}")
        self._entries[kind, name] = Entry(kind, name, distribution, version, plugin)

    def entries(self, kind: str | None = None) -> list[Entry]:
        found = [entry for entry in self._entries.values() if kind in (None, entry.kind)]
        return sorted(found, key=lambda entry: (list(KINDS).index(entry.kind), entry.name))

    def get(self, kind: str, name: str) -> Any:
        """The class registered under this name."""
        if entry := self._entries.get((kind, name)):
            return entry.plugin
        label = kind.replace("_", " ")
        # A name such as reasoning_gym/chain_sum belongs to a package that offers many.
        known, package = [entry.name for entry in self.entries(kind)], name.partition("/")[0]
        for folder, kinds in FIRST_PARTY.items():
            if package in kinds.get(kind, ()) and not any(other.partition("/")[0] == package for other in known):
                raise ConfigError(
                    f"the {label} {name} is not installed. In a Trainwright clone: pip install ./{folder}"
                )
        raise ConfigError(f"unknown {label} {name!r}; {nearest(name, known)}")
