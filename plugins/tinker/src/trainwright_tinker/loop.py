"""Runs the cookbook's RL loop, and connects its hooks to the engine's episodes, budget and records."""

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

from trainwright import Engine, InfrastructureFault, OverBudget, Progress, Run, get_logger, redact, together
from trainwright_tinker.calls import SDK_ERRORS, retrying_stalls
from trainwright_tinker.config import TinkerConfig
from trainwright_tinker.groups import SlotDataset
from trainwright_tinker.nonblocking import NonBlockingTrainingClient
from trainwright_tinker.pointers import save_remote_paths
from trainwright_tinker.scheduler import BatchScheduler
from trainwright_tinker.service import TEMPERATURE, TinkerService, connect
from trainwright_tinker.storage import RunStorage

_COOKBOOK_METRICS = {
    "entropy": "optim/entropy",
    "kl_sample_train": "optim/kl_sample_train_v2",
    "trained_reward": "env/all/reward/total",
}
"""Maps the name of each metric that a step records to the cookbook's name for that metric."""
_BOOKING_SECONDS = 20
_CHECKS_A_TIMEOUT = 20

log = get_logger("tinker")


async def train(engine: Engine, config: TinkerConfig) -> None:
    """Finish the engine's run. Raise InfrastructureFault if Tinker fails, and OverBudget if a budget runs out."""
    resume = f"Resume with: trainwright train --resume {engine.run.id}"

    async def attempt() -> None:
        async with connect(config) as service:
            await TrainingLoop(engine, config, service).run()

    try:
        # An update must never be applied twice, so after a stall the loop starts again from the last checkpoint.
        await retrying_stalls(config)(attempt)
    except TimeoutError:
        cause = f"{config.retries + 1} updates took longer than outer.timeout_seconds"
        raise InfrastructureFault(f"Tinker stalled: {cause}. {resume}") from None
    except SDK_ERRORS as error:
        raise InfrastructureFault(redact(f"Tinker failed: {error}. {resume}")) from error
    finally:
        await _book_storage(engine, config)


async def _book_storage(engine: Engine, config: TinkerConfig) -> None:
    if not config.storage_price:
        return
    storage = RunStorage(engine.home, engine.run.id, engine.run.folder, config)
    try:
        async with asyncio.timeout(_BOOKING_SECONDS):
            storage.book(await storage.list())
    except (InfrastructureFault, TimeoutError):
        log.warning("the cost of storage is not in the ledger yet", cause="run `trainwright tinker-checkpoints`")


class TrainingLoop(ml_log.Logger):
    """Trains the agent and scores its checkpoints on the held-out tasks, both at the same time.

    This class is also the cookbook's logger. The cookbook calls `log_metrics` after it has saved a step's checkpoint,
    which is the right moment to record the step.
    """

    def __init__(self, engine: Engine, config: TinkerConfig, service: TinkerService) -> None:
        self._engine = engine
        self._run = engine.run
        self._config = config
        self._service = service
        self._scheduler = BatchScheduler(
            engine,
            config,
            service.prices,
            make_policy=service.make_policy,
            load_completer=lambda step: service.load_completer(self._run.checkpoint(step)),
        )
        self._start_step = self._scheduler.steps_done
        self._start_time = time.monotonic()
        self._steps_to_score: asyncio.Queue[int | None] = asyncio.Queue()
        """The steps that may need a held-out score. None means that training has ended."""

    async def run(self) -> None:
        for step in self._run.steps:
            if step.held_out_reward is None:
                self._steps_to_score.put_nowait(step.step)
        await together([self._train(), self._score_checkpoints()])
        if self._scheduler.stop_error:
            raise self._scheduler.stop_error

    def log_hparams(self, config: Any) -> None:
        """Do nothing, because the home already stores the run's settings."""

    def log_metrics(self, metrics: dict[str, Any], step: int | None = None) -> None:
        """Record the step that the cookbook has just finished, and report progress."""
        number = self._scheduler.steps_done + 1
        total = self._run.total_steps
        values = {name: float(metrics[cookbook_name]) for name, cookbook_name in _COOKBOOK_METRICS.items()}
        finite_values = {name: value for name, value in values.items() if math.isfinite(value)}
        reward = self._scheduler.record_step(finite_values, self._run.checkpoint(number).path)
        self._steps_to_score.put_nowait(number)
        seconds_per_step = (time.monotonic() - self._start_time) / (number - self._start_step)
        progress = Progress(
            stage="finished outer step",
            step=number,
            steps=total,
            reward=reward,
            seconds_left=seconds_per_step * (total - number),
        )
        self._engine.on_progress("", progress)

    async def _train(self) -> None:
        if self._start_step < self._run.total_steps:
            parts = (self._scheduler.run(), self._run_cookbook_loop(), self._watch_for_stalls())
            tasks = [asyncio.create_task(part) for part in parts]
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    # `run` raises the scheduler's error later, so that a held-out evaluation in progress can finish.
                    if task.exception() is not self._scheduler.stop_error:
                        task.result()
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)
        self._steps_to_score.put_nowait(None)

    async def _watch_for_stalls(self) -> None:
        """Raise TimeoutError if an update takes too long. Counting checks leaves out the time of a closed laptop."""
        scheduler, step, checks = self._scheduler, self._start_step, 0
        while checks < _CHECKS_A_TIMEOUT:
            await asyncio.sleep(self._config.timeout_seconds / _CHECKS_A_TIMEOUT)
            is_waiting = scheduler.is_updating or scheduler.steps_done == self._run.total_steps
            checks = checks + 1 if is_waiting and scheduler.steps_done == step else 0
            step = scheduler.steps_done
        log.warning("an update on Tinker has stalled", cause=f"training goes back to the checkpoint of step {step}")
        raise TimeoutError

    async def _run_cookbook_loop(self) -> None:
        config = self._config
        run = self._run
        self._engine.on_progress("", Progress(stage="connecting to Tinker"))
        training_client = await self._service.load_training_client(run)
        log_folder = run.folder / "cookbook"
        log_folder.mkdir(exist_ok=True)
        checkpoints = _CheckpointManager(run, training_client, self._service.client, str(log_folder))
        if not run.checkpoint(self._start_step).path.exists():
            async with asyncio.timeout(config.timeout_seconds):
                await checkpoints.save_periodic_async(0, {"batch": 0})
        # The cookbook's asynchronous loop is used even for a synchronous run, where the limit is 0. Its synchronous
        # loop would leave asyncio tasks running after it ends.
        async_config = cookbook.AsyncConfig(
            max_steps_off_policy=config.max_steps_off_policy, groups_per_batch=config.groups, loss_fn=config.loss
        )
        cookbook_config = cookbook.Config(
            learning_rate=config.learning_rate,
            dataset_builder=RLDatasetBuilder(),  # type: ignore[abstract]
            model_name=config.model,
            recipe_name="trainwright",
            max_tokens=config.max_tokens,
            temperature=TEMPERATURE,
            log_path=str(log_folder),
            async_config=async_config,
        )
        await cookbook.do_async_training(
            start_batch=self._start_step,
            end_batch=run.total_steps,
            num_batches=run.total_steps,
            config=cookbook_config,
            training_client=cast(tinker.TrainingClient, NonBlockingTrainingClient(training_client)),
            kl_reference_client=None,
            evaluators=[],
            dataset=SlotDataset(self._scheduler.next_group, config.groups, run.total_steps),
            ml_logger=self,
            tokenizer=get_tokenizer(config.model),
            strategy=self._scheduler,
            checkpoint_mgr=checkpoints,
        )

    async def _score_checkpoints(self) -> None:
        """Score the checkpoints in order, while training continues.

        The cookbook's own evaluator is not used, because it skips the checkpoints that are saved while it is busy.
        """
        while (step := await self._steps_to_score.get()) is not None:
            if not self._scheduler.stop_error:
                await self._score_held_out(step)

    async def _score_held_out(self, step: int) -> None:
        run = self._run
        groups = run.held_out_at(step)
        if not groups:
            return
        completer = await self._service.load_completer(run.checkpoint(step))
        episodes = await together(
            self._engine.run_episode(
                task, self._service.make_policy(completer), seed, key=f"{run.id}:{step}/{group_index}/{index}"
            )
            for group_index, (task, seed) in enumerate(groups)
            for index in range(self._config.group_size)
        )
        budget_error = next((episode.error for episode in episodes if episode.status == "over_budget"), None)
        if budget_error:
            self._scheduler.stop(OverBudget(budget_error))
        else:
            run.record_held_out(step, episodes)


class _CheckpointManager(checkpoint_utils.CheckpointManager):
    """Saves a checkpoint after every step, with no expiry. The cookbook's checkpoints would expire after 7 days."""

    def __init__(
        self, run: Run, training_client: tinker.TrainingClient, service_client: tinker.ServiceClient, log_folder: str
    ) -> None:
        super().__init__(training_client, service_client, log_folder, save_every=1)
        self._run = run
        self._client = training_client
        self._log_folder = log_folder

    async def save_periodic_async(self, step: int, loop_state: dict[str, Any]) -> dict[str, str]:
        paths: dict[str, str] = await checkpoint_utils.save_checkpoint_async(
            self._client, f"step-{step:04d}", self._log_folder, loop_state, kind="both", ttl_seconds=None
        )
        save_remote_paths(self._run, step, paths)
        return paths
