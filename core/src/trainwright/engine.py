"""The engine: the public entry point of the library. It only delegates, and the command line does all through it."""

import asyncio
import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any, Self

from trainwright.check import Check
from trainwright.config.schema import Settings
from trainwright.config.selection import build_selected, check_plugin_configs, with_outer_defaults
from trainwright.disk import new_folder
from trainwright.episodes import adoption, clients, experiment_by_hand, export, folders, scoring
from trainwright.episodes.agent_tools import describe_tools_for
from trainwright.episodes.reward import Reward
from trainwright.episodes.scoring import Evaluation
from trainwright.episodes.services import Services
from trainwright.episodes.session import EpisodeSession
from trainwright.errors import TrainwrightError
from trainwright.jobs.evaluation import Evaluator
from trainwright.jobs.job import Job
from trainwright.jobs.problem import Verdict
from trainwright.jobs.recipe import Recipe
from trainwright.jobs.result import Progress
from trainwright.jobs.trainer import InnerTrainer
from trainwright.outer.checkpoints import Checkpoint, find_checkpoint
from trainwright.outer.continuity import rebuild_trainer
from trainwright.outer.diagnosis import diagnose_run
from trainwright.outer.estimate import estimate_run
from trainwright.outer.model_card import model_card
from trainwright.outer.run import Run
from trainwright.outer.startup import open_run, smoke_settings
from trainwright.records.episode import Baseline, Episode, Profile
from trainwright.registry import Registry
from trainwright.rollout.messages import Policy
from trainwright.rollout.tools import Tool
from trainwright.sandbox.host import Sandbox
from trainwright.scheduler.pods import list_pods
from trainwright.scheduler.revisions import pin_revision
from trainwright.store.home import Home, require_home
from trainwright.tasks import models
from trainwright.tasks.family import Family, Split
from trainwright.tasks.loading import family_of, load_task
from trainwright.tasks.task import Model, Task


class Engine:
    """Plays episodes and trains agents in one home. Use it with `async with`, so that no job outlives it.

    `on_progress` is called with an episode's id, or with "" for work that belongs to no episode, and its progress.
    Raises ConfigError if the settings give a plugin an invalid config.
    """

    def __init__(
        self,
        settings: Settings | None = None,
        *,
        registry: Registry | None = None,
        on_progress: Callable[[str, Progress], None] = lambda *_: None,
        unsafe_no_sandbox: bool = False,
    ) -> None:
        self.registry = registry or Registry()
        self.settings = with_outer_defaults(settings or Settings(), self.registry)
        self.on_progress = on_progress
        self._services = Services(self.settings, self.registry, self._report_progress, unsafe_no_sandbox)
        Sandbox.unsafe_by_default = unsafe_no_sandbox
        self._run: Run | None = None
        self._specs: dict[str, str] = {}
        """The name or file from which each task was loaded, by the task's JSON."""
        check_plugin_configs(self.settings, self.registry)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._services.close()

    def variant(self, **settings: Any) -> "Engine":
        """Return another engine on the same home, with these top-level settings replaced."""
        changed, unsafe = self.settings.model_copy(update=settings), self._services.unsafe_no_sandbox
        return Engine(changed, registry=self.registry, on_progress=self.on_progress, unsafe_no_sandbox=unsafe)

    # What the settings select.

    @property
    def home(self) -> Home:
        """The home, which is created if it does not exist."""
        return self._services.home

    @property
    def reward(self) -> Reward:
        """The configured reward."""
        return self._services.reward

    @property
    def trainer(self) -> InnerTrainer:
        """The configured inner trainer."""
        return self._services.trainer

    @property
    def evaluator(self) -> Evaluator:
        """The configured evaluator."""
        return self._services.evaluator

    def task(self, spec: str | None = None, *, options: Mapping[str, Any] | None = None) -> Task:
        """Return the task that `family[:level]` or a file names, or by default the task in the settings.

        `options` replaces keys of the task's `[options]` table.
        """
        task = load_task(spec or self.settings.task, self.registry, self.settings, options)
        if not options:
            self._specs[task.model_dump_json()] = spec or self.settings.task
        if remark := self.family(task).remark(task):
            self.on_progress("", Progress(stage=remark))
        return task

    def family(self, task: Task) -> Family:
        """Return the family of a task."""
        return family_of(task, self.registry)

    def policy(self, task: Task, seed: int, agent: str | None = None) -> Policy:
        """Return a policy for one episode, from the configured agent or from the named agent with its defaults."""
        return clients.create_policy(self._services, task, seed, agent)

    async def model(self, name: str) -> Model:
        """Describe a Hugging Face id or a folder as a model, with its dialect and the revision that this home uses."""
        model = await asyncio.to_thread(models.describe, models.locate_model(name, Path()), self.registry)
        return await pin_revision(self.home, model)

    # Episodes.

    def agent_tools(self, task: Task) -> tuple[Tool, ...]:
        """Return the tools that an agent would have in an episode of a task. Nothing is started or stored."""
        return describe_tools_for(task)

    def open_episode(
        self, task: Task, seed: int | None = None, *, agent: Profile | None = None
    ) -> AbstractAsyncContextManager[EpisodeSession]:
        """Start an episode whose tool calls come from the caller. `agent` labels it, and `seed` seeds its training.

            async with engine.open_episode(task) as session:
                print(session.instructions)
                await session.call("write_file", {"path": "job.toml", "content": "..."})
                await session.call("submit_job")
            print(session.record.reward)

        Raises InfrastructureFault or OverBudget if the baselines cannot be scored.
        """
        seed = self.settings.seed if seed is None else seed
        return clients.open_episode(self._services, task, agent or Profile(name="session"), seed, self._run_id)

    async def run_episode(self, task: Task, policy: Policy, seed: int, *, key: str | None = None) -> Episode:
        """Let a policy write a job, and then train and score that job. `seed` seeds the training.

        An episode with a `key` is paid for only once in this home. If an earlier episode with that key has a reward or
        a job, that episode is returned or finished, and the policy is not used. If it was stopped before that, the
        policy takes over where its stored turns end.
        """
        return await clients.run_episode(self._services, task, policy, seed, self._run_id, key)

    async def resume_episode(self, id: str, policy: Policy | None = None) -> Episode:
        """Continue an episode that has no reward. Its stored turns and its finished jobs are not paid for again.

        `policy` takes over where the stored turns end. By default, it comes from the configured agent.
        """
        return await clients.resume_episode(self._services, self.episode(id), policy)

    async def submit(self, task: Task, folder: Path, seed: int) -> Episode:
        """Play an episode whose only attempt is the workspace in `folder`."""
        files, verdict = await folders.validate_folder(self._services, task, folder)
        return await clients.submit_files(self._services, task, Profile(name="by hand"), seed, files, verdict)

    async def run_job(self, task: Task, job: Job, seed: int, *, author: str) -> Episode:
        """Train and score a job without validating it, as an episode of the scripted agent `author`.

        This is for jobs that have passed before, and for control jobs that are built to learn nothing. The job's code
        still runs only in the sandbox.
        """
        return await clients.run_job(self._services, task, job, seed, author)

    async def retry(self, id: str) -> Episode:
        """Run an episode's job as a new episode. It is trained again if it had failed, or if its weights are gone."""
        return await clients.retry(self._services, self.episode(id))

    async def rehearse(self, task: Task, policy: Policy) -> bool:
        """Play only the agent's part, with no training and no record. Returns whether its job was valid."""
        return await clients.rehearse(self._services, task, policy)

    async def baselines(self, task: Task) -> tuple[Baseline, ...]:
        """Return the baseline of each of a task's models, and first score those that this home does not have."""
        return await self._services.baselines.get(task, functools.partial(self.on_progress, ""))

    async def facts(self, task: Task) -> str:
        """Return what an agent that chooses hyperparameters is told about a task, which includes its baseline."""
        return await self._services.facts(task, functools.partial(self.on_progress, ""))

    async def score_base_model(
        self, task: Task, model: Model, split: Split, *, max_items: int | None = None
    ) -> Evaluation:
        """Score an untrained model on a split, or on its first `max_items`. A stored evaluation is not run again."""
        return await scoring.score_base_model(self._services, task, model, split, max_items)

    async def score_episode(self, episode: Episode, split: Split) -> Evaluation:
        """Score the model of a completed episode on a split. The episode's record and reward do not change."""
        return await scoring.score_episode(self._services, episode, split)

    def episode(self, id: str) -> Episode:
        """Return the stored episode whose id contains `id`, or the newest for "latest"."""
        require_home(self.settings.home, f"episode {id!r}")
        return self.home.episodes.find(id)

    def episode_with_key(self, key: str) -> Episode | None:
        """Return the latest episode that `run_episode` was given this key for, if there is one."""
        return self.home.episodes.named(key)

    def recipe(self, episode: Episode) -> Recipe:
        """Return an episode's job with its model, seed and rules. Raises TrainwrightError if it has no job."""
        return self.home.episodes.recipe(episode)

    # Workspaces and jobs.

    def init(self, task: Task, folder: Path, *, starter: bool = False) -> None:
        """Write a workspace for a person or a coding agent to edit. Nothing is overwritten."""
        folders.create_folder(self._services, task, self._specs.get(task.model_dump_json()), folder, starter=starter)

    async def validate(self, task: Task, folder: Path) -> Verdict:
        """Check the workspace in a folder."""
        return (await folders.validate_folder(self._services, task, folder))[1]

    async def validate_files(self, task: Task, files: Mapping[str, str]) -> Verdict:
        """Check a workspace that is given as the text of each file, by path."""
        return await self._services.validator.validate(task, files)

    async def experiment(self, task: Task, folder: Path, seed: int) -> dict[str, Any]:
        """Train the workspace in a folder, score it on the dev split, and return what `experiment --json` prints.

        No hidden item is used. `submit` finds the stored weights if it is given the same job and seed. Raises
        InfrastructureFault or OverBudget if a machine or a cap stops the job.
        """
        return (await experiment_by_hand.run_experiment(self._services, task, folder, seed)).model_dump(mode="json")

    def export_job(self, episode: str, folder: Path) -> None:
        """Write the job of the episode whose id contains `episode` as a verifiers package and an rl.toml."""
        export.export_job(self._services, self.episode(episode), folder)

    # Training the agent.

    @property
    def run(self) -> Run:
        """The run that `train` is working on. Raises TrainwrightError at any other time."""
        if self._run is None:
            raise TrainwrightError("there is no run outside Engine.train")
        return self._run

    async def train(self, resume: str | None = None, *, smoke: bool = False) -> dict[str, Any]:
        """Run the outer loop, and return the JSON object that `train --json` prints.

        `resume` continues the run with that id, or the "latest". `smoke` makes the smallest run that is fully real.
        """
        trainer = build_selected("outer", self.settings, self.registry)
        if smoke:
            async with self.variant(outer=smoke_settings(self.settings, trainer)) as small:
                return await small.train(resume)
        async with open_run(self._services, trainer, resume) as run:
            self._run = run
            try:
                await trainer.train(self)
            finally:
                self._run = None
        return run.summary()

    async def estimate(self, resume: str | None = None) -> dict[str, Any]:
        """Return what `train` would cost and how long its jobs would take, as `train --dry-run --json` prints it."""
        return await estimate_run(self._services, build_selected("outer", self.settings, self.registry), resume)

    async def diagnose(self) -> Sequence[Check]:
        """Check the models, the agent's endpoint, the outer trainer's service and the machines. It costs nothing."""
        return await diagnose_run(self._services)

    def checkpoint(self, name: str) -> Checkpoint:
        """Return the checkpoint named by `RUN:STEP`, by `RUN` or "latest" for a run's last step, or by its path."""
        require_home(self.settings.home, f"checkpoint {name!r}")
        return find_checkpoint(self.home.runs, name)

    def serve(self, checkpoint: Checkpoint) -> AbstractAsyncContextManager[Callable[[int], Policy]]:
        """Load a trained agent, and yield a function that makes one episode's policy from a seed."""
        trainer = self._trainer_of(checkpoint)
        serving: AbstractAsyncContextManager[Callable[[int], Policy]] = trainer.serve(self, checkpoint)
        return serving

    async def export_agent(self, checkpoint: Checkpoint, folder: Path) -> None:
        """Write a trained agent into a new folder, as a PEFT adapter with a model card."""
        with new_folder(folder) as draft:
            profile = await self._trainer_of(checkpoint).export(self, checkpoint, draft)
            (draft / "README.md").write_text(model_card(self.home.runs, checkpoint, profile, draft), "utf-8")

    # Machines.

    async def work(self, *, once: bool = False, capacity: int | None = None) -> int:
        """Serve the queue until cancelled, or with `once` until it is empty. Returns how many attempts finished.

        This also finishes each episode whose MCP server ended after its job was submitted.
        """
        return await adoption.work(self._services, once=once, capacity=capacity)

    async def pods(self, *, down: bool = False) -> list[dict[str, Any]]:
        """Return this home's pods in every cloud. With `down`, end them all first and return any that remain."""
        return await list_pods(self.home, self.registry, down=down)

    def set_up(self) -> dict[str, str]:
        """Install and check what the inner trainer and the evaluator need here, and return a line about each."""
        trainer, evaluator = self._services.trainer, self._services.evaluator
        return {"inner": f"{trainer.name}: {trainer.set_up()}", "evaluator": f"{evaluator.name}: {evaluator.set_up()}"}

    @property
    def _run_id(self) -> str | None:
        return self._run.id if self._run else None

    def _trainer_of(self, checkpoint: Checkpoint) -> Any:
        return rebuild_trainer(self.home.runs.settings(checkpoint.run), self.settings, self.registry)

    def _report_progress(self, episode: str, progress: Progress) -> None:
        self.on_progress(episode, progress)  # It is looked up on each call, because a program may replace it.
