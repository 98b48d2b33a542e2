"""The client through which episodes have jobs trained and models scored. No finished request is paid for twice."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from trainwright.errors import InfrastructureFault
from trainwright.jobs.bundle import Bundle, evaluation_bundle
from trainwright.jobs.checkpoints import checkpoint_from_outputs
from trainwright.jobs.evaluation import Evaluator
from trainwright.jobs.folder import ADAPTER, CHECKPOINT, TRAINED_ON
from trainwright.jobs.job import Job
from trainwright.jobs.recipe import Recipe, recipe_for, recipe_of_first_stages
from trainwright.jobs.requests import EvalRequest, TrainRequest, eval_key
from trainwright.jobs.result import Progress, Result
from trainwright.jobs.trainer import InnerTrainer
from trainwright.jobs.weights import hash_weights
from trainwright.plugin import config_table
from trainwright.registry import Registry
from trainwright.rollout.digest import derive_seed, digest
from trainwright.scheduler.format_1 import Format1Jobs
from trainwright.scheduler.outcome import Outcome, combine_results, gather_files
from trainwright.scheduler.provider import Provider
from trainwright.scheduler.worker import Worker, poll_seconds
from trainwright.store.home import Home
from trainwright.store.ledger import Payer
from trainwright.store.queue import LEASE_SECONDS
from trainwright.tasks.family import Item, Split, evaluation_rules
from trainwright.tasks.loading import family_of
from trainwright.tasks.splits import draw_in_background
from trainwright.tasks.task import Model, Task

OnProgress = Callable[[Progress], None]


@dataclass(frozen=True)
class Requester:
    """Someone who waits for requests: the queue's name for them, who pays, and where progress is reported."""

    waiter: str
    payer: Payer
    on_progress: OnProgress


@dataclass
class JobClient:
    """Queues requests for one provider, trainer and evaluator, and waits for their results."""

    home: Home
    registry: Registry
    provider: Provider
    trainer: InnerTrainer
    evaluator: Evaluator
    eval_seed: str
    unsafe_no_sandbox: bool
    embeds_worker: bool = True
    """False if this process has a worker for the provider already."""
    _drawn_items: dict[str, asyncio.Future[list[Item]]] = field(default_factory=dict)
    _waiting: int = 0
    _worker: asyncio.Task[None] | None = None

    async def recipe(self, task: Task, job: Job, model: Model, seed: int) -> Recipe:
        """Add everything else that training depends on to a job. `seed` is the seed of an episode."""
        rules = await evaluation_rules(family_of(task, self.registry), task, model)
        return recipe_for(task, job, model, derive_seed("training", seed), rules)

    def train_request(self, recipe: Recipe) -> TrainRequest:
        simulated = self.provider.simulated
        return TrainRequest.of(recipe, self.trainer, simulated=simulated, unsafe_no_sandbox=self.unsafe_no_sandbox)

    async def eval_request(self, task: Task, model: Model, split: Split, max_items: int | None = None) -> EvalRequest:
        family = family_of(task, self.registry)
        name = digest(family.identity(), task.level, task.eval_items, split)
        if name not in self._drawn_items:  # Many episodes need the same items, and drawing them can be slow.
            drawing = draw_in_background(family, task.level, split, task.eval_items, self.eval_seed)
            self._drawn_items[name] = asyncio.ensure_future(drawing)
        items = (await asyncio.shield(self._drawn_items[name]))[:max_items]
        simulated = self.provider.simulated
        return await EvalRequest.of(family, task, model, split, items, self.evaluator, simulated=simulated)

    @contextlib.contextmanager
    def requester(self, payer: Payer, on_progress: OnProgress, *, stays_queued: bool = False) -> Iterator[Requester]:
        """Yield a requester. When the block ends, its unfinished requests are cancelled unless others wait for them.

        With `stays_queued`, they are left for a worker instead.
        """
        requester = Requester(uuid.uuid4().hex, payer, on_progress)
        try:
            yield requester
        finally:
            if not stays_queued:
                self.home.queue.leave(requester.waiter)

    async def train_and_evaluate(
        self, requester: Requester, recipe: Recipe, request: EvalRequest, folder: Path
    ) -> tuple[Outcome, Result]:
        """Train and score a recipe, and put the files in `folder`. Returns the training and the combined result."""
        training = await self.train(requester, self.train_request(recipe), then=request)
        evaluation = None if training.result.fault else await self.evaluate(requester, request, training)
        result = combine_results(training, evaluation, request) if evaluation else training.result
        gather_files(training, evaluation, result, folder)
        return training, result

    async def train(self, requester: Requester, request: TrainRequest, then: EvalRequest) -> Outcome:
        """Train a job, or find that it has been trained, and store its weights in the home.

        The evaluation `then` is queued as soon as the weights exist. A provider may run both in one visit.
        """
        key = await self._key_of(request, then)
        bundle = self._bundle(then, request.recipe)
        self._forget_failure_that_may_not_recur(key, requester.payer.episode)
        if not self.provider.simulated and self.home.queue.state(key) not in ("done", "running"):
            await asyncio.to_thread(self.trainer.check_recipe, request.recipe)
            size = await asyncio.to_thread(self.trainer.job_size, request.recipe)
            bundle = bundle.model_copy(update={"gpu_memory_gb": size.gpu_memory_gb})
        # The state is read again, because another process may have started the job during that check.
        if self.trainer.resumes and self.home.queue.state(key) not in ("done", "running"):
            await self._reuse_first_stages(request.recipe, key)
        result = await self._wait(requester, key, bundle, then.baseline_key)
        if not result.fault and await self._needs_lost_weights(key, result, then):
            self.home.queue.forget_result(key, result)
            result = await self._wait(requester, key, bundle, then.baseline_key)
        is_reusable = result.fault is None or result.fault.kind == "job"
        cached = is_reusable and self.home.queue.is_reuse(key, requester.payer.episode)
        return Outcome(key, result, self.home.job_folder(key), cached)

    async def evaluate(self, requester: Requester, request: EvalRequest, training: Outcome | None = None) -> Outcome:
        """Score the weights of a finished training, or without one the untrained model."""
        key, bundle = request.baseline_key, self._bundle(request)
        if training:
            key = eval_key(request.baseline_key, training.key, training.result)
            trained = self.home.queue.bundle(training.key)
            bundle = bundle.model_copy(update={"job": trained.job, "seed": trained.seed})
            bundle = evaluation_bundle(bundle, training.key)
        return Outcome(key, await self._wait(requester, key, bundle), self.home.job_folder(key))

    async def forget_unusable_result(self, request: TrainRequest, then: EvalRequest) -> None:
        """Let a request run again if it failed, or if its stored weights have been deleted or changed."""
        key = await self._key_of(request, then)
        result = self.home.queue.status(key) if self.home.queue.state(key) == "done" else None
        if isinstance(result, Result) and (result.fault or await self._has_lost_its_weights(key, result)):
            self.home.queue.forget_result(key, result)

    async def close(self) -> None:
        """Stop the embedded worker, which stops the jobs that nobody waits for."""
        for drawing in self._drawn_items.values():
            drawing.cancel()
        if self._worker and not self._worker.done():
            self._worker.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await self._worker

    async def _key_of(self, request: TrainRequest, then: EvalRequest) -> str:
        """Return the request's key, or the key under which a home of format 1 stored the same job."""
        old_jobs = Format1Jobs(self.home, self.registry, self.trainer, self.provider.simulated)
        return await old_jobs.find(request, then) or request.key

    def _bundle(self, evaluation: EvalRequest, recipe: Recipe | None = None) -> Bundle:
        return Bundle(
            task=evaluation.task,
            model=evaluation.model,
            items=evaluation.items,
            split=evaluation.split,
            evaluator=config_table(self.evaluator),
            job=recipe.job if recipe else None,
            trainer=config_table(self.trainer) if recipe else None,
            seed=recipe.seed if recipe else 0,
            gpus=self.trainer.gpus,
            unsafe_no_sandbox=self.unsafe_no_sandbox,
            plugins=tuple(self.registry.extra_modules),
        )

    def _forget_failure_that_may_not_recur(self, key: str, episode: str | None) -> None:
        """Give a job that ran out of time or memory another try, unless this episode is the one that it failed in."""
        queue = self.home.queue
        result = queue.status(key) if queue.state(key) == "done" else None
        if isinstance(result, Result) and result.fault and not result.fault.must_recur and queue.is_reuse(key, episode):
            queue.forget_result(key, result)

    async def _reuse_first_stages(self, recipe: Recipe, key: str) -> None:
        """If a shorter job with the same first stages has been trained, make its weights this job's checkpoint."""
        folder = self.home.checkpoint_folder(key)
        if (folder / CHECKPOINT).exists():
            return
        for count in reversed(range(1, len(recipe.settings.stages))):
            shorter = self.train_request(recipe_of_first_stages(recipe, count)).key
            outputs = self.home.job_folder(shorter)
            if self.home.queue.state(shorter) != "done" or not (outputs / TRAINED_ON).exists():
                continue
            result = self.home.queue.status(shorter)
            weights = result.trained.weights if isinstance(result, Result) and result.trained else None
            if weights and weights == await asyncio.to_thread(hash_weights, outputs / ADAPTER):
                checkpoint_from_outputs(outputs, count, folder)
                return

    async def _needs_lost_weights(self, train_key: str, training: Result, evaluation: EvalRequest) -> bool:
        """Return whether an evaluation has yet to run, although the stored weights have been deleted or changed."""
        if self.home.queue.state(eval_key(evaluation.baseline_key, train_key, training)) in ("done", "running"):
            return False
        return await self._has_lost_its_weights(train_key, training)

    async def _has_lost_its_weights(self, train_key: str, training: Result) -> bool:
        if training.trained is None or training.trained.weights is None:
            return False
        adapter = self.home.job_folder(train_key) / ADAPTER
        return await asyncio.to_thread(hash_weights, adapter) != training.trained.weights

    async def _wait(self, requester: Requester, key: str, bundle: Bundle, then_evaluate: str | None = None) -> Result:
        queue = self.home.queue
        while True:
            queue.join(key, requester.waiter, self.provider.name, bundle, requester.payer, then_evaluate)
            result = await self._poll_until_ended(requester, key)
            queue.leave(requester.waiter, key)
            # If a shared request was stopped by another episode's budget, this episode's budget may still allow it.
            stopped_by_budget = result.fault is not None and result.fault.kind == "episode_budget"
            if not stopped_by_budget or queue.payer(key).episode == requester.payer.episode:
                return result

    async def _poll_until_ended(self, requester: Requester, key: str) -> Result:
        renewed, reported = time.monotonic(), None
        self._waiting += 1
        try:
            while True:
                status = self.home.queue.status(key)
                if isinstance(status, Result):
                    return status
                if self.embeds_worker:
                    self._ensure_worker()
                if status != reported:
                    requester.on_progress(status)
                    reported = status
                if time.monotonic() - renewed >= LEASE_SECONDS / 4:
                    self.home.queue.keep_waiting(key, requester.waiter, self.provider.name)
                    renewed = time.monotonic()
                await asyncio.sleep(poll_seconds(self._waiting))
        finally:
            self._waiting -= 1

    def _ensure_worker(self) -> None:
        if self._worker is None:
            self._worker = asyncio.create_task(Worker(self.home, self.provider, embedded=True).serve())
        elif self._worker.done():
            raise InfrastructureFault(f"the worker stopped: {self._worker.exception()!r}")
