"""Gets baselines and jobs scored through the queue, each of them only once."""

import asyncio
import contextlib
import functools
import json
import time
import uuid
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from trainwright.concurrency import let_threads_parse
from trainwright.disk import link_tree
from trainwright.episodes.record import Baseline, Episode
from trainwright.errors import InfrastructureFault, OverBudget
from trainwright.jobs.bundle import Bundle, Progress, Result, Trained
from trainwright.jobs.evaluation import Evaluator
from trainwright.jobs.folder import TRAINED_ON, TRANSCRIPTS
from trainwright.jobs.job import Job
from trainwright.jobs.provider import Provider
from trainwright.jobs.recipe import Recipe
from trainwright.jobs.training import InnerTrainer
from trainwright.plugin import Plugin
from trainwright.plugins.registry import Registry
from trainwright.plugins.task_loading import family_of
from trainwright.portable.digest import derive_seed, digest
from trainwright.running.worker import Worker, poll_seconds
from trainwright.settings.schema import BudgetSettings
from trainwright.store.home import Home
from trainwright.store.ledger import Payer
from trainwright.store.queue import LEASE_SECONDS
from trainwright.tasks import models
from trainwright.tasks.family import Item, Split, rules_for
from trainwright.tasks.splits import draw, overlap
from trainwright.tasks.task import Model, Task

OnProgress = Callable[[Progress], None]


@dataclass(frozen=True)
class Outcome:
    result: Result
    folder: Path
    cached: bool


@dataclass
class Scorer:
    home: Home
    provider: Provider
    trainer: InnerTrainer
    evaluator: Evaluator
    registry: Registry
    eval_seed: str
    split: Split
    budget: BudgetSettings
    unsafe_no_sandbox: bool
    _items: dict[str, asyncio.Future[list[Item]]] = field(default_factory=dict)
    _evaluations: dict[str, tuple[Bundle, str]] = field(default_factory=dict)
    _waiters: int = 0
    _worker: asyncio.Task[None] | None = None

    async def baselines(self, task: Task, on_progress: OnProgress) -> tuple[Baseline, ...]:
        """Every allowed model's baseline, frozen now if it is not yet."""
        found = []
        for model in task.models:
            bundle, key = await self._evaluation(task, await self.pin(model))
            if not (baseline := self.home.baselines.get(key)):
                baseline = await self._freeze(bundle, key, on_progress)
            found.append(baseline)
        return tuple(found)

    async def has_baselines(self, task: Task) -> bool:
        keys = [(await self._evaluation(task, await self.pin(model)))[1] for model in task.models]
        return all(map(self.home.baselines.get, keys))

    def payer(self, episode: Episode) -> Payer:
        return Payer(episode=episode.id, run=episode.run, step=episode.step, budget=self.budget)

    def recipe(self, episode: Episode, job: Job) -> Recipe:
        # The baseline's own revision, so that `pre` and `post` are of the same weights.
        task, model = episode.task, _baseline_of(episode, job).model
        rules, seed = rules_for(family_of(task, self.registry), task, model), derive_seed("training", episode.seed)
        return Recipe(job=job, model=model, limits=task.limits, seed=seed, rules=rules)

    async def score(
        self, episode: Episode, recipe: Recipe, on_progress: OnProgress, split: Split | None = None
    ) -> Outcome:
        """Train a job, and score it on the engine's split or on this one."""
        job = recipe.job
        bundle, evaluation = await self._like_the_baseline(episode, job)
        if split:
            bundle, evaluation = await self._describe_evaluation(episode.task, bundle.model, split)
        training = {
            "job": job,
            "trainer": _table(self.trainer),
            "seed": recipe.seed,
        }
        seconds, trainer = episode.task.limits.train_seconds, self.trainer.identity()
        key = digest(evaluation, job.files, recipe.options, recipe.seed, trainer, seconds, self.unsafe_no_sandbox)[:32]
        wait = functools.partial(self._wait, key, bundle.model_copy(update=training), on_progress, self.payer(episode))
        result = await wait()
        # A shared run that another episode's budget cut short says nothing about this one's.
        while (
            result.fault and result.fault.kind == "episode_budget" and self.home.queue.payer(key).episode != episode.id
        ):
            result = await wait()
        usable = result.fault is None or result.fault.kind == "job"
        return Outcome(result, self.home.job_folder(key), cached=usable and self.home.queue.is_reuse(key, episode.id))

    async def score_trained(
        self, episode: Episode, recipe: Recipe, key: str, trained: Trained | None, on_progress: OnProgress
    ) -> Result:
        """Score the adapter of the experiment with this key, and link the transcripts into the episode's folder."""
        bundle, evaluation = await self._like_the_baseline(episode, recipe.job)
        bundle = bundle.model_copy(update={"job": recipe.job, "seed": recipe.seed, "adapter_of": key})
        result = await self._wait(own := digest(evaluation, key)[:32], bundle, on_progress, self.payer(episode))
        link_tree(self.home.job_folder(own), Path(episode.path), TRANSCRIPTS)
        if trained and (seen := self.home.job_folder(key) / TRAINED_ON).exists():
            trained = trained.model_copy(update={"overlap": overlap(bundle.items, set(json.loads(seen.read_bytes())))})
        return result.model_copy(update={"trained": trained})

    async def _like_the_baseline(self, episode: Episode, job: Job) -> tuple[Bundle, str]:
        baseline = _baseline_of(episode, job)
        bundle, evaluation = await self._describe_evaluation(episode.task, baseline.model, self.split)
        if evaluation != baseline.key:
            raise InfrastructureFault(f"{episode.task.family} does not give the same items and example each time")
        return bundle, evaluation

    async def pin(self, model: Model) -> Model:
        """A job's model with its revision, which a simulation makes up."""
        return (
            model.model_copy(update={"revision": "simulated"})
            if self.provider.simulated
            else await self.pin_real(model)
        )

    async def pin_real(self, model: Model) -> Model:
        """The model with its revision. A home keeps the first that it saw on the hub."""
        fact = f"revision:{model.name}@{model.revision or ''}"
        if models.is_folder(model.name):
            revision = await asyncio.to_thread(models.current_revision, model)
        else:
            revision = self.home.fact(fact) or self.home.settle(
                fact, await asyncio.to_thread(models.current_revision, model)
            )
        return model.model_copy(update={"revision": revision})

    async def _evaluation(self, task: Task, model: Model) -> tuple[Bundle, str]:
        """A baseline's bundle, and a key made of everything that can change its scores."""
        if (name := task.model_dump_json() + model.model_dump_json()) not in self._evaluations:
            self._evaluations[name] = await self._describe_evaluation(task, model, self.split)
        return self._evaluations[name]

    async def _describe_evaluation(self, task: Task, model: Model, split: Split) -> tuple[Bundle, str]:
        family = family_of(task, self.registry)
        # Once, and in a thread: some generators take a minute, in which leases would lapse.
        if (name := digest(family.identity(), task.level, task.eval_items, split)) not in self._items:
            let_threads_parse()
            drawing = asyncio.to_thread(draw, family, task.level, split, task.eval_items, self.eval_seed)
            self._items[name] = asyncio.ensure_future(drawing)
        items = await asyncio.shield(self._items[name])
        key = digest(
            (family.identity(), task.level, items, asdict(rules_for(family, task, model))),
            (model.model_dump(), task.limits.max_tokens, task.limits.context_tokens),
            (self.evaluator.identity(), self.provider.simulated),
        )
        bundle = Bundle(
            task=task,
            model=model,
            items=tuple(items),
            evaluator=_table(self.evaluator),
            gpus=self.trainer.gpus,
            unsafe_no_sandbox=self.unsafe_no_sandbox,
            plugins=tuple(self.registry.extra_modules),
            split=split,
        )
        return bundle, key[:32]

    async def _freeze(self, bundle: Bundle, key: str, on_progress: OnProgress) -> Baseline:
        label = f"baseline of {bundle.model.name.rpartition('/')[2]}"
        result = await self._wait(
            key,
            bundle,
            lambda p: on_progress(p.model_copy(update={"stage": f"{label}: {p.stage}"})),
            Payer(budget=self.budget),
        )
        if result.fault:
            error = OverBudget if result.fault.kind == "over_budget" else InfrastructureFault
            raise error(f"no baseline for {bundle.model.name}: {result.fault.message}")
        baseline = Baseline(
            key=key,
            model=bundle.model,
            task=bundle.task.name,
            evaluator=self.evaluator.identity(),
            scores=result.scores or (),
            hardware=result.hardware,
            simulated=result.simulated,
        )
        self.home.baselines.freeze(baseline)
        return baseline

    async def _wait(self, key: str, bundle: Bundle, on_progress: OnProgress, payer: Payer) -> Result:
        queue, waiter = self.home.queue, uuid.uuid4().hex
        queue.join(key, waiter, self.provider.name, bundle, payer)
        renewed, shown = time.monotonic(), None
        self._waiters += 1
        try:
            while not isinstance(state := queue.look(key), Result):
                self._keep_a_worker()
                if state != shown:
                    on_progress(shown := state)
                if time.monotonic() - renewed >= LEASE_SECONDS / 4:
                    queue.stay(key, waiter, self.provider.name)
                    renewed = time.monotonic()
                await asyncio.sleep(poll_seconds(self._waiters))
            return state
        finally:
            self._waiters -= 1
            queue.leave(key, waiter)

    def _keep_a_worker(self) -> None:
        if self._worker is None:
            self._worker = asyncio.create_task(Worker(self.home, self.provider, embedded=True).serve())
        elif self._worker.done():
            raise InfrastructureFault(f"the worker stopped: {self._worker.exception()!r}")

    async def close(self) -> None:
        if self._worker and not self._worker.done():
            self._worker.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await self._worker


def _baseline_of(episode: Episode, job: Job) -> Baseline:
    return next(baseline for baseline in episode.baselines if baseline.model.name == job.settings.base_model)


def _table(plugin: Plugin) -> dict[str, Any]:
    return {"type": plugin.name, **plugin.config.model_dump(mode="json")}
