"""The objects that all episodes of one engine share. Each is created when it is first needed."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from trainwright.config.schema import Settings
from trainwright.config.selection import build_selected, is_missing_default, selected_plugin
from trainwright.episodes.facts import describe_facts
from trainwright.episodes.instructions import brief_instructions, write_instructions
from trainwright.episodes.reward import Reward, configured_reward
from trainwright.episodes.workspace import BLANK_JOB_FILE, INSTRUCTIONS
from trainwright.jobs.environments import environment_type_of
from trainwright.jobs.evaluation import Evaluator
from trainwright.jobs.job import JOB_FILE
from trainwright.jobs.placeholders import PlaceholderEvaluator, PlaceholderTrainer
from trainwright.jobs.result import Progress
from trainwright.jobs.trainer import InnerTrainer
from trainwright.jobs.validation.validator import Validator, check_sandbox
from trainwright.records.episode import Profile
from trainwright.registry import Registry
from trainwright.rollout.concurrency import run_blocking
from trainwright.scheduler.baselines import BaselineClient
from trainwright.scheduler.budget import AgentCosts
from trainwright.scheduler.client import JobClient, OnProgress
from trainwright.scheduler.provider import Provider, create_provider
from trainwright.store.home import Home
from trainwright.tasks.loading import family_of
from trainwright.tasks.splits import draw
from trainwright.tasks.task import Task


@dataclass
class Services:
    """Because nothing is created early, a command needs only the plugins that it uses, and a home only if it writes."""

    settings: Settings
    registry: Registry
    on_progress: Callable[[str, Progress], None]
    unsafe_no_sandbox: bool
    workers_provider: Provider | None = None
    """The provider of this process's worker, if these services finish an episode for that worker."""
    _instructions: dict[tuple[str, bool], str] = field(default_factory=dict)
    _facts: dict[str, str] = field(default_factory=dict)
    _sandbox_works: bool = False
    _agent_costs: dict[str, AgentCosts] = field(default_factory=dict)

    @functools.cached_property
    def home(self) -> Home:
        return Home(self.settings.home)

    @functools.cached_property
    def trainer(self) -> InnerTrainer:
        if self._can_do_without("inner"):
            return PlaceholderTrainer()
        trainer: InnerTrainer = build_selected("inner", self.settings, self.registry)
        return trainer

    @functools.cached_property
    def evaluator(self) -> Evaluator:
        if self._can_do_without("evaluator"):
            return PlaceholderEvaluator()
        evaluator: Evaluator = build_selected("evaluator", self.settings, self.registry)
        return evaluator

    @functools.cached_property
    def reward(self) -> Reward:
        return configured_reward(self.settings, self.registry)

    @functools.cached_property
    def validator(self) -> Validator:
        return Validator(self.registry, self.trainer, self.unsafe_no_sandbox)

    @functools.cached_property
    def jobs(self) -> JobClient:
        trainer, evaluator = self.trainer, self.evaluator
        plugin, config = selected_plugin("provider", self.settings, self.registry)
        provider = self.workers_provider or create_provider(plugin, config, self.home, self.registry)
        return JobClient(
            self.home,
            self.registry,
            provider,
            trainer,
            evaluator,
            self._eval_seed,
            self.unsafe_no_sandbox,
            embeds_worker=self.workers_provider is None,
        )

    @functools.cached_property
    def baselines(self) -> BaselineClient:
        return BaselineClient(self.jobs, self.settings.eval.split, self.settings.budget)

    def require_sandbox(self) -> None:
        """Raise InfrastructureFault if this machine has no sandbox, before anything is spent on an agent."""
        if not self._sandbox_works:
            check_sandbox(unsafe_no_sandbox=self.unsafe_no_sandbox)
            self._sandbox_works = True

    def costs_of(self, agent: Profile) -> AgentCosts:
        """Return what this engine's episodes have learnt about an agent's costs."""
        return self._agent_costs.setdefault(f"{agent.name} {agent.model}", AgentCosts())

    def starts_from_starter(self, agent: Profile) -> bool:
        """Return whether an agent is given the family's starter job, and not a blank one."""
        if agent.interface == "hyperparameters":
            return True
        configured = self.settings.episode.workspace
        return (agent.workspace if configured == "auto" else configured) == "starter"

    def first_files(self, task: Task, *, starter: bool, by_hand: bool = False) -> dict[str, str]:
        """Return the workspace that an agent starts with: its instructions, and either a blank job or the starter.

        With `by_hand`, the instructions name the commands in place of the agent's tools.
        """
        family = family_of(task, self.registry)
        environment_type = environment_type_of(task, self.registry)
        name = (task.model_dump_json(), by_hand)
        if name not in self._instructions:
            limits, reward, trainer = self.settings.episode, self.reward.describe(), self.trainer
            dev_items = draw(family, task.level, "dev", limits.dev_examples, self._eval_seed)
            writing = write_instructions(
                family, task, dev_items, environment_type, trainer, limits.max_attempts, reward, by_hand=by_hand
            )
            self._instructions[name] = run_blocking(writing)
        blank = {environment_type.code_file: environment_type.blank, JOB_FILE: BLANK_JOB_FILE}
        return {**(family.starter(task) if starter else blank), INSTRUCTIONS: self._instructions[name]}

    async def first_prompt(self, task: Task, agent: Profile, files: Mapping[str, str], on_progress: OnProgress) -> str:
        """Return what an agent is told about its task. `files` are its first files."""
        if agent.interface == "hyperparameters":
            return await self.facts(task, on_progress)
        return brief_instructions(task) if agent.brief else files[INSTRUCTIONS]

    async def facts(self, task: Task, on_progress: OnProgress) -> str:
        """Return a task's facts. They include its baseline, which is scored first if this home does not have it."""
        name = task.model_dump_json()
        if name not in self._facts:
            baselines = await self.baselines.get(task, on_progress)
            self._facts[name] = await describe_facts(family_of(task, self.registry), task, baselines)
        return self._facts[name]

    async def close(self) -> None:
        """Stop the jobs that nobody waits for, and close the home. Both are created again if they are used again."""
        created = vars(self)
        created.pop("baselines", None)
        self._agent_costs.clear()
        if jobs := created.pop("jobs", None):
            await jobs.close()
        if home := created.pop("home", None):
            home.close()

    @property
    def _eval_seed(self) -> str:
        return self.settings.eval.seed or self.home.eval_seed()

    def _can_do_without(self, table: str) -> bool:
        """Return whether a default plugin is not installed, and is not needed because the provider only simulates."""
        if not is_missing_default(table, self.settings, self.registry):
            return False
        provider = self.settings.provider.type
        return self.registry.has("provider", provider) and bool(self.registry.get("provider", provider).simulated)
