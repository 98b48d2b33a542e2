"""Finds the jobs of a home of format 1, so that they are not trained again.

In format 1, one key covered both a training and its evaluation. The migration cannot work out the new keys, because
they depend on the installed plugins. A job is therefore converted when a train request first matches it, and it keeps
its old key, under which a provider may still be running it.
"""

import asyncio
from dataclasses import dataclass

from pydantic import ValidationError

from trainwright.errors import ConfigError
from trainwright.jobs.folder import ADAPTER
from trainwright.jobs.requests import KEY_LENGTH, EvalRequest, TrainRequest, eval_key
from trainwright.jobs.result import Result
from trainwright.jobs.trainer import InnerTrainer
from trainwright.jobs.weights import hash_weights
from trainwright.registry import Registry
from trainwright.rollout.digest import digest
from trainwright.scheduler.worker import link_transcripts
from trainwright.store.home import Home
from trainwright.tasks.family import evaluation_rules
from trainwright.tasks.loading import family_of


@dataclass(frozen=True)
class Format1Jobs:
    """The old jobs of a home, as today's trainer and provider would see them."""

    home: Home
    registry: Registry
    trainer: InnerTrainer
    simulated: bool

    async def find(self, request: TrainRequest, evaluation: EvalRequest) -> str | None:
        """Return the old key of a job that trains the same weights as `request`, after converting that job.

        A job with the same evaluation is preferred, since its scores are known. Any other must still have its weights.
        """
        recipe, with_weights, unfinished = request.recipe, [], []
        for key in self.home.queue.format_1_keys(recipe.seed, recipe.job.files["job.toml"]):
            baseline_key = await self._baseline_key_if_same_training(key, request)
            if baseline_key is None:
                continue
            await self._convert(key, baseline_key)
            state, same_evaluation = self.home.queue.state(key), baseline_key == evaluation.baseline_key
            if state == "done" and same_evaluation:
                return key
            if state == "done" and (self.simulated or (self.home.job_folder(key) / ADAPTER).is_dir()):
                with_weights.append(key)
            elif state in ("queued", "running") or (state == "cancelled" and same_evaluation):
                unfinished.append(key)
        return next(iter(with_weights + unfinished), None)

    async def _baseline_key_if_same_training(self, key: str, request: TrainRequest) -> str | None:
        """Return the baseline key of an old job's evaluation, or None if its training differs from the request's."""
        bundle = self.home.queue.bundle(key)
        try:
            family = family_of(bundle.task, self.registry)
            evaluator = self.registry.build("evaluator", bundle.evaluator)
            rules = await evaluation_rules(family, bundle.task, bundle.model)
        except (ConfigError, ValidationError):
            return None  # The job used a plugin that is no longer installed.
        update = {"job": bundle.job, "model": bundle.model, "limits": bundle.task.limits, "rules": rules}
        recipe = request.recipe.model_copy(update={**update, "declared_options": {}})
        unsafe = bundle.unsafe_no_sandbox
        if TrainRequest.of(recipe, self.trainer, simulated=self.simulated, unsafe_no_sandbox=unsafe).key != request.key:
            return None
        old_evaluation = await EvalRequest.of(
            family, bundle.task, bundle.model, bundle.split, bundle.items, evaluator, simulated=self.simulated
        )
        # The bundle does not say which versions of the plugins ran. They are today's only if they give the same key.
        training = (recipe.job.files, recipe.options, recipe.seed, self.trainer.identity(), recipe.limits.train_seconds)
        key_today = digest(old_evaluation.baseline_key, *training, unsafe)[:KEY_LENGTH]
        return old_evaluation.baseline_key if key_today == key else None

    async def _convert(self, key: str, baseline_key: str) -> None:
        self.home.queue.convert_format_1_job(key, baseline_key, None)
        result = self.home.queue.status(key)
        if not isinstance(result, Result) or not result.scores:
            return
        if result.trained and not self.simulated:
            weights = await asyncio.to_thread(hash_weights, self.home.job_folder(key) / ADAPTER)
            result = result.model_copy(update={"trained": result.trained.model_copy(update={"weights": weights})})
        link_transcripts(self.home, key, eval_key(baseline_key, key, result))
        self.home.queue.convert_format_1_job(key, baseline_key, result)
