"""Runs the cookbook's RL loop, with the engine's episodes, budget and records in its hooks."""

import asyncio
import math
import time
from typing import Any, cast

import tinker
from tinker_cookbook import checkpoint_utils
from tinker_cookbook.rl import train as cookbook
from tinker_cookbook.rl.types import RLDatasetBuilder
from tinker_cookbook.tokenizer_utils import get_tokenizer
from tinker_cookbook.utils import ml_log

from trainwright import Engine, InfrastructureFault, OverBudget, Progress, Run, redact, together
from trainwright_tinker.blocking import Unblocking
from trainwright_tinker.config import TinkerConfig
from trainwright_tinker.groups import Seats
from trainwright_tinker.policy import FAILURES
from trainwright_tinker.schedule import Schedule
from trainwright_tinker.service import TEMPERATURE, Service, connected, point_to

_METRICS = {
    "entropy": "optim/entropy",
    "kl_sample_train": "optim/kl_sample_train_v2",
    "trained_reward": "env/all/reward/total",
}
"""Ours, and the cookbook's names for them."""


async def train(engine: Engine, config: TinkerConfig) -> None:
    async with connected(config) as service:
        try:
            await Loop(engine, config, service).run()
        except FAILURES as error:
            raise InfrastructureFault(
                redact(f"Tinker failed: {error}. Go on with: train --resume {engine.run.id}")
            ) from error


class Loop(ml_log.Logger):
    """The cookbook tells its logger of each step, once that step's checkpoint is saved."""

    def __init__(self, engine: Engine, config: TinkerConfig, service: Service) -> None:
        self._engine, self._run, self._config, self._service = engine, engine.run, config, service
        self._schedule = Schedule(
            engine, config, service.prices, service.policy, lambda step: service.completer(self._run.checkpoint(step))
        )
        self._first, self._began = self._schedule.steps_done, time.monotonic()
        self._to_score: asyncio.Queue[int | None] = asyncio.Queue()

    async def run(self) -> None:
        for step in self._run.steps:
            if step.held_out_reward is None:
                self._to_score.put_nowait(step.step)
        await together([self._train(), self._score_held_out()])
        if self._schedule.ending:
            raise self._schedule.ending

    async def _train(self) -> None:
        if self._first < self._run.total_steps:
            directing = asyncio.create_task(self._schedule.direct())
            training = asyncio.create_task(self._cookbook_loop())
            try:
                done, _ = await asyncio.wait([directing, training], return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    if task.exception() is not self._schedule.ending:  # That waits for the held-out scores.
                        task.result()
            finally:
                for task in (directing, training):
                    task.cancel()
                await asyncio.gather(directing, training, return_exceptions=True)
        self._to_score.put_nowait(None)

    async def _cookbook_loop(self) -> None:
        config, run, folder = self._config, self._run, self._run.folder / "cookbook"
        self._engine.on_progress("", Progress(stage="connecting to Tinker"))
        learner = await self._service.learner(run)
        folder.mkdir(exist_ok=True)
        checkpoints = _Checkpoints(run, learner, self._service.client, str(folder))
        if not run.checkpoint(self._first).path.exists():
            await checkpoints.save_periodic_async(0, {"batch": 0})
        # With a limit of 0 this loop is synchronous, and unlike the cookbook's other one it leaves no task behind.
        pace = cookbook.AsyncConfig(
            max_steps_off_policy=config.max_steps_off_policy, groups_per_batch=config.groups, loss_fn=config.loss
        )
        settings = cookbook.Config(
            learning_rate=config.learning_rate,
            dataset_builder=RLDatasetBuilder(),  # type: ignore[abstract]
            model_name=config.model,
            recipe_name="trainwright",
            max_tokens=config.max_tokens,
            temperature=TEMPERATURE,
            log_path=str(folder),
            async_config=pace,
        )
        await cookbook.do_async_training(
            start_batch=self._first,
            end_batch=run.total_steps,
            num_batches=run.total_steps,
            config=settings,
            training_client=cast(tinker.TrainingClient, Unblocking(learner)),
            kl_reference_client=None,
            evaluators=[],
            dataset=Seats(self._schedule.next_group, config.groups, run.total_steps),
            ml_logger=self,
            tokenizer=get_tokenizer(config.model),
            strategy=self._schedule,
            checkpoint_mgr=checkpoints,
        )

    def log_hparams(self, config: Any) -> None:
        """The run's settings are in the home."""

    def log_metrics(self, metrics: dict[str, Any], step: int | None = None) -> None:
        number, total = self._schedule.steps_done + 1, self._run.total_steps
        kept = {ours: float(metrics[theirs]) for ours, theirs in _METRICS.items() if math.isfinite(metrics[theirs])}
        reward = self._schedule.record_step(kept, self._run.checkpoint(number).path)
        self._to_score.put_nowait(number)
        left = (time.monotonic() - self._began) * (total - number) / (number - self._first)
        progress = Progress(stage="finished outer step", step=number, steps=total, reward=reward, seconds_left=left)
        self._engine.on_progress("", progress)

    async def _score_held_out(self) -> None:
        """Beside the training, one checkpoint after another. The cookbook's evaluator skips those that it misses."""
        run, service = self._run, self._service
        while step := await self._to_score.get():
            if (groups := run.held_out_at(step)) and not self._schedule.ending:
                completer = await service.completer(run.checkpoint(step))
                episodes = await together(
                    self._engine.run_episode(task, service.policy(completer), seed, key=f"{run.id}:{step}/{n}/{i}")
                    for n, (task, seed) in enumerate(groups)
                    for i in range(self._config.group_size)
                )
                if cap := next((episode.error for episode in episodes if episode.status == "over_budget"), None):
                    self._schedule.end(OverBudget(cap))
                else:
                    run.record_held_out(step, episodes)


class _Checkpoints(checkpoint_utils.CheckpointManager):
    """One after every step. None expires, where the cookbook's would after 7 days."""

    def __init__(self, run: Run, learner: tinker.TrainingClient, client: tinker.ServiceClient, folder: str) -> None:
        super().__init__(learner, client, folder, save_every=1)
        self._run, self._learner, self._folder = run, learner, folder

    async def save_periodic_async(self, step: int, loop_state: dict[str, Any]) -> dict[str, str]:
        paths: dict[str, str] = await checkpoint_utils.save_checkpoint_async(
            self._learner, f"step-{step:04d}", self._folder, loop_state, kind="both", ttl_seconds=None
        )
        point_to(self._run, step, paths)
        return paths
