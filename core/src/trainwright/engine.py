"""The engine: whatever the command line does, it does through this."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from trainwright.disk import new_folder, write_atomically
from trainwright.episodes.agent import Profile, profile_of
from trainwright.episodes.conversation import converse
from trainwright.episodes.desk import desk_for
from trainwright.episodes.experiments import pretend
from trainwright.episodes.instructions import instructions
from trainwright.episodes.record import Baseline, Episode
from trainwright.episodes.workspace import BLANK, INSTRUCTIONS, Workspace, read_folder
from trainwright.errors import InfrastructureFault, TrainwrightError
from trainwright.fleet.provider import Fleet, at_home, pods_of
from trainwright.jobs.bundle import Progress
from trainwright.jobs.job import Job
from trainwright.outer.checkpoints import Checkpoint, find_checkpoint, find_run
from trainwright.outer.model_card import model_card
from trainwright.outer.run import Run
from trainwright.outer.trainer import OuterTrainer
from trainwright.plugins.choosing import check_installed, chosen, chosen_reward, with_outer_defaults
from trainwright.plugins.registry import Registry
from trainwright.plugins.task_loading import family_of, load_task, outer_tasks
from trainwright.portable.digest import digest
from trainwright.portable.sandbox import Sandbox, SandboxUnavailable
from trainwright.portable.turns import Policy
from trainwright.probe.job_file import JobFile
from trainwright.probe.problem import Verdict
from trainwright.probe.verdict import probe
from trainwright.running.episode import Proceedings
from trainwright.running.estimate import estimate
from trainwright.running.scoring import Scorer
from trainwright.running.training import open_run, smallest
from trainwright.running.worker import Worker
from trainwright.settings.schema import Settings
from trainwright.store.home import DATABASE, Home
from trainwright.store.records import new_id
from trainwright.tasks import models
from trainwright.tasks.family import Family
from trainwright.tasks.splits import draw
from trainwright.tasks.task import Model, Task

_KEPT_VERDICTS = 64


class Engine:
    """Use it with `async with`, so that no job outlives it.

    `on_progress` is given an episode's id, or "" for the engine as a whole, and how far that has got.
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
        self._unsafe = unsafe_no_sandbox
        self._sandbox_works = False
        self._instructions: dict[str, str] = {}
        self._passed: dict[str, Verdict] = {}
        self._run: Run | None = None
        check_installed(self.settings, self.registry)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        if scorer := vars(self).pop("_scorer", None):
            await scorer.close()
        if home := vars(self).pop("home", None):
            home.close()

    def variant(self, **settings: Any) -> "Engine":
        """Another engine on the same home, with these top-level settings replaced."""
        changed = self.settings.model_copy(update=settings)
        return Engine(changed, registry=self.registry, on_progress=self.on_progress, unsafe_no_sandbox=self._unsafe)

    @functools.cached_property
    def home(self) -> Home:
        return Home(self.settings.home)

    @property
    def run(self) -> Run:
        """The run that `train` is working on."""
        if self._run is None:
            raise TrainwrightError("there is no run outside Engine.train")
        return self._run

    def task(self, spec: str | None = None) -> Task:
        """The task named by `family[:level]` or a task file, by default the one in the settings."""
        task = load_task(spec or self.settings.task, self.registry, self.settings.base_model)
        if remark := self.family(task).remark(task):
            self.on_progress("", Progress(stage=remark))
        return task

    def family(self, task: Task) -> Family:
        return family_of(task, self.registry)

    def policy(self, task: Task, seed: int, agent: str | None = None) -> Policy:
        """One episode's policy from the configured agent, or from another with its default settings."""
        other = agent not in (None, self.settings.agent.type)
        maker = self.registry.get("agent", str(agent))() if other else self._build("agent")
        policy: Policy = maker.policy(self.family(task), task, seed)
        return policy

    async def model(self, name: str) -> Model:
        """A Hugging Face id or a folder, with its dialect and the revision that this home uses."""
        return await self._scorer.pin_real(await asyncio.to_thread(models.describe, models.locate(name, Path())))

    def init(self, task: Task, folder: Path, *, starter: bool = False) -> None:
        """Write a workspace for a person or a coding agent. Nothing is overwritten."""
        files, data = self._first_files(task, starter=starter), self.family(task).data()
        if folder.is_file() or (taken := [name for name in (*files, *data) if (folder / name).exists()]):
            raise TrainwrightError(
                f"{folder} is a file" if folder.is_file() else f"{folder} already has {', '.join(taken)}"
            )
        Workspace(files, folder)
        for name, text in data.items():
            write_atomically(folder / name, text)

    async def validate(self, task: Task, folder: Path) -> Verdict:
        return (await self._inspect(task, folder))[1]

    async def submit(self, task: Task, folder: Path, seed: int) -> Episode:
        """An episode of one attempt: the workspace in `folder`."""
        files, verdict = await self._inspect(task, folder)
        return await self._begin(task, Profile(name="by hand"), seed, None).by_hand(files, verdict)

    async def run_episode(self, task: Task, policy: Policy, seed: int, *, key: str | None = None) -> Episode:
        """Let a policy write a job, train it and score it. Episodes with one seed train with one seed.

        An episode with a `key` is paid for once in this home. If it already has a reward or a job, it is returned or
        finished, and the policy is not asked.
        """
        self._require_sandbox()
        if key and (earlier := self.home.episodes.named(key)):
            if earlier.reward is not None:
                return earlier
            if earlier.passed:
                return await self._proceed(earlier).go_on()
        proceedings = self._begin(task, profile_of(policy), seed, self._run)
        if key:
            self.home.episodes.name(proceedings.record, key)
        return await self._play(proceedings, policy)

    async def resume_episode(self, id: str, policy: Policy | None = None) -> Episode:
        """Go on with an episode that has no reward. Its turns and its finished jobs are not paid for again.

        `policy` takes over where the stored turns end. By default it is the configured agent's.
        """
        self._require_sandbox()
        if (record := self.episode(id)).reward is not None:
            return record
        if record.run:
            raise TrainwrightError(f"{record.id} belongs to a run: train --resume {record.run}")
        if (record.split, record.simulated) != (self.settings.eval.split, self._scorer.provider.simulated):
            raise TrainwrightError(f"{record.id} began with another provider or eval.split: give it those settings")
        if record.passed:
            return await self._proceed(record).go_on()
        policy = policy or self.policy(record.task, record.seed)
        if profile_of(policy) != record.agent:
            agent = " ".join(filter(None, (record.agent.name, record.agent.model)))
            raise TrainwrightError(f"{record.id} was played by {agent}: give it the same agent and settings")
        return await self._play(self._proceed(record), policy)

    def episode(self, id: str) -> Episode:
        """The stored episode whose id contains this, or the "latest"."""
        return self._home_with(f"episode {id!r}").episodes.find(id)

    async def rehearse(self, task: Task, policy: Policy) -> bool:
        """The agent's part alone, with no baselines, job or record. True if it ended in a valid job."""
        profile, limits = profile_of(policy), self.settings.episode
        files = self._first_files(task, starter=self._wants_starter(profile))
        workspace = Workspace(files, data=self.family(task).data())
        desk = desk_for(task, profile, workspace, functools.partial(self._probe, task), limits, pretend)
        await converse(policy, desk, task, limits)
        await desk.close()
        return desk.job is not None

    async def baselines(self, task: Task) -> tuple[Baseline, ...]:
        return await self._scorer.baselines(task, functools.partial(self.on_progress, ""))

    async def train(self, resume: str | None = None, *, smoke: bool = False) -> dict[str, Any]:
        """Run the outer loop, or go on with the run of this id or the "latest". Returns what `train --json` prints.

        With `smoke`, it is the smallest run that does everything for real.
        """
        trainer = self._build("outer")
        if smoke:
            async with self.variant(outer=smallest(self.settings, trainer)) as small:
                return await small.train(resume)
        self._require_sandbox()
        async with open_run(
            self.settings, trainer, self._scorer, resume, functools.partial(self.on_progress, "")
        ) as run:
            self._run = run
            try:
                await trainer.train(self)
            finally:
                self._run = None
        return run.summary()

    def checkpoint(self, name: str) -> Checkpoint:
        """By `RUN:STEP`, by `RUN` or "latest" for a run's last step, or by its path."""
        return find_checkpoint(self._home_with(f"checkpoint {name!r}").runs, name)

    def serve(self, checkpoint: Checkpoint) -> AbstractAsyncContextManager[Callable[[int], Policy]]:
        """Load a trained agent. What it yields makes one episode's policy from a seed."""
        return self._trainer_of(checkpoint).serve(self, checkpoint)

    async def export_agent(self, checkpoint: Checkpoint, folder: Path) -> None:
        """Write a trained agent as a PEFT adapter with a model card."""
        runs = self.home.runs
        with new_folder(folder) as draft:
            profile = await self._trainer_of(checkpoint).export(self, checkpoint, draft)
            card = model_card(checkpoint, profile, runs.settings(checkpoint.run), runs.summary(checkpoint.run))
            (draft / "README.md").write_text(card, "utf-8")

    async def estimate(self, resume: str | None = None) -> dict[str, Any]:
        """What `train` would cost and how long its jobs would take: what `train --dry-run --json` prints."""
        run = find_run(self.home.runs, resume) if resume else None
        tasks, _ = outer_tasks(self.settings, self.registry)
        return await estimate(self._scorer, self.settings, self._build("outer"), tasks, run)

    async def pods(self, *, down: bool = False) -> list[dict[str, Any]]:
        """This home's pods in every cloud. With `down`, those that are left after ending them all."""
        return await pods_of(self.home, self.registry, down=down)

    def set_up(self) -> dict[str, str]:
        """Install and check what the inner trainer and the evaluator need on this machine. A line about each."""
        plugins = (self._build("inner"), self._build("evaluator"))
        return {table: f"{p.name}: {p.set_up()}" for table, p in zip(("inner", "evaluator"), plugins, strict=True)}

    def export_job(self, episode: str, folder: Path) -> None:
        """Write the job of the episode whose id contains `episode` as a verifiers package and an rl.toml."""
        trainer = self.registry.get("inner_trainer", "prime-rl")()
        record = self.episode(episode)
        recipe = self.home.episodes.recipe(record)
        if problems := JobFile(recipe.job.files["job.toml"], record.task, trainer).problems:
            raise TrainwrightError("\n".join([f"{trainer.name} cannot run this job:", *map(str, problems)]))
        with new_folder(folder) as draft:
            trainer.export(recipe, draft)

    async def work(self, *, once: bool = False, capacity: int | None = None) -> int:
        """Serve the queue until cancelled, or with `once` until it is empty. Returns the attempts finished."""
        provider = self._scorer.provider
        if capacity and isinstance(provider, Fleet):  # It takes more jobs than it has pods, to keep them busy.
            provider.config, capacity = provider.config.model_copy(update={"max_pods": capacity}), None
        worker = Worker(self.home, provider, embedded=False, capacity=capacity)
        await worker.serve(once=once)
        return worker.finished

    @functools.cached_property
    def _scorer(self) -> Scorer:
        trainer, evaluator = self._build("inner"), self._build("evaluator")
        provider = at_home(*chosen("provider", self.settings, self.registry), self.home, self.registry)
        seed, split, budget = self._eval_seed(), self.settings.eval.split, self.settings.budget
        return Scorer(self.home, provider, trainer, evaluator, self.registry, seed, split, budget, self._unsafe)

    def _build(self, table: str) -> Any:
        plugin, config = chosen(table, self.settings, self.registry)
        return plugin(config)

    async def _play(self, proceedings: Proceedings, policy: Policy) -> Episode:
        task = proceedings.record.task
        files = self._first_files(task, starter=self._wants_starter(proceedings.record.agent))
        return await proceedings.by_agent(policy, files, self.family(task).data(), functools.partial(self._probe, task))

    async def _run_job(self, task: Task, job: Job, seed: int, author: str) -> Episode:
        """For `evidence`, whose jobs have passed the probe before, or are made to learn nothing and could not pass."""
        proceedings = self._begin(task, Profile(name=author, scripted=True), seed, None)
        data = self.family(task).data()
        files = {name: text for name, text in job.files.items() if name not in data}
        return await proceedings.by_hand(files, Verdict(job=job))

    def _trainer_of(self, checkpoint: Checkpoint) -> OuterTrainer:
        """As its run had it, but for the keys that a resumed run may change."""
        table, now = self.home.runs.settings(checkpoint.run)["outer"], self.settings.outer
        if now.type == table["type"]:
            table |= now.model_dump(include=set(self.registry.get("outer_trainer", now.type).free_on_resume))
        plugin, config = chosen("outer", Settings(outer=table), self.registry)
        trainer: OuterTrainer = plugin(config)
        return trainer

    def _home_with(self, wanted: str) -> Home:
        """Looking something up must not make a home."""
        if not (self.settings.home.expanduser() / DATABASE).exists():
            raise TrainwrightError(f"{self.settings.home} is not a home, so it has no {wanted}")
        return self.home

    def _eval_seed(self) -> str:
        return self.settings.eval.seed or self.home.eval_seed()

    def _wants_starter(self, profile: Profile) -> bool:
        configured = self.settings.episode.workspace
        return (profile.workspace if configured == "auto" else configured) == "starter"

    def _first_files(self, task: Task, *, starter: bool) -> dict[str, str]:
        family, limits = self.family(task), self.settings.episode
        if (name := task.model_dump_json()) not in self._instructions:
            reward, trainer = chosen_reward(self.settings, self.registry).describe(), self._build("inner")
            dev = draw(family, task.level, "dev", limits.dev_examples, self._eval_seed())
            self._instructions[name] = instructions(family, task, dev, trainer, limits.max_attempts, reward)
        return {**(family.starter(task) if starter else BLANK), INSTRUCTIONS: self._instructions[name]}

    async def _inspect(self, task: Task, folder: Path) -> tuple[dict[str, str], Verdict]:
        files, problems = read_folder(folder, self.family(task).data())
        verdict = await asyncio.to_thread(self._probe, task, files)
        unread = {problem.file for problem in problems}
        problems += [problem for problem in verdict.problems if problem.file not in unread]
        return files, Verdict(problems=tuple(problems)) if problems else verdict

    def _probe(self, task: Task, files: Mapping[str, str]) -> Verdict:
        if not (verdict := self._passed.get(key := digest(task.model_dump(), dict(files)))):
            with _as_refusal():
                verdict = probe(files, self.family(task), task, self._build("inner"), unsafe=self._unsafe)
            if verdict.ok:  # A refusal can be a passing time-out.
                self._passed = dict([*self._passed.items(), (key, verdict)][-_KEPT_VERDICTS:])
        return verdict

    def _require_sandbox(self) -> None:
        """Refuse before anything is spent, rather than at the first submission."""
        if not self._sandbox_works:
            with _as_refusal():
                Sandbox({}, unsafe=self._unsafe).close()
            self._sandbox_works = True

    def _begin(self, task: Task, agent: Profile, seed: int, run: Run | None) -> Proceedings:
        name = new_id("ep")
        record = Episode(
            id=name,
            started=datetime.now(UTC).isoformat(timespec="seconds"),
            task=task,
            agent=agent,
            seed=seed,
            split=self.settings.eval.split,
            run=run.id if run else None,
            step=self.home.runs.count_steps(run.id) + 1 if run else None,
            simulated=self._scorer.provider.simulated,
            reward_settings=self.settings.reward,
            path=str(self.home.episodes.folder / name),
        )
        return self._proceed(record)

    def _proceed(self, record: Episode) -> Proceedings:
        reward, on_progress = (
            chosen_reward(self.settings, self.registry),
            functools.partial(self.on_progress, record.id),
        )
        self._scorer.provider.capacity()  # A provider that cannot work says so before the agent is paid.
        return Proceedings(record, self.home, self.settings, self._scorer, reward, on_progress)


@contextlib.contextmanager
def _as_refusal() -> Iterator[None]:
    try:
        yield
    except SandboxUnavailable as error:
        raise InfrastructureFault(str(error)) from error
