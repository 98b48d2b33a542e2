"""Runs prime-rl's `rl` or `sft` command for one stage, from writing the stage's files to collecting its weights."""

import asyncio
import shutil
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import ClassVar

from trainwright import InfrastructureFault, JobFault, Training
from trainwright_prime_rl.checkpoints import check_space_for_checkpoints, move_final_checkpoint
from trainwright_prime_rl.failures import LAUNCHER_LOG, diagnose, read_log_tail
from trainwright_prime_rl.installation import Installation
from trainwright_prime_rl.job_package import RL_COMMAND, SFT_COMMAND, compile_job, write_sft_files
from trainwright_prime_rl.metrics import MetricsReader, SftMetricsReader
from trainwright_prime_rl.processes import ProcessTree, find_free_port
from trainwright_prime_rl.rl_config import OUTPUT_FOLDER, PORT_OFFSETS
from trainwright_prime_rl.sft_data import sample_of, write_dataset

_POLL_SECONDS = 0.2
_MIN_FAILED_ROLLOUTS_TO_ABORT = 64


class Launch(ABC):
    """One run of a prime-rl command, which works in `folder` and writes its logs to `logs`.

    `weights` is the model that the stage starts from. For the first stage, that is `base_weights`.
    """

    command: ClassVar[Sequence[str]]
    ready_log_lines: ClassVar[Mapping[str, str]]
    """What each of the command's components logs when it has started."""

    def __init__(
        self,
        installation: Installation,
        base_weights: Path,
        weights: Path,
        training: Training,
        folder: Path,
        logs: Path,
    ) -> None:
        self._installation = installation
        self._base_weights = base_weights
        self._weights = weights
        self._training = training
        self._folder = folder
        self._outputs = folder / OUTPUT_FOLDER
        self._logs = logs

    @abstractmethod
    async def _write_stage(self) -> MetricsReader | SftMetricsReader:
        """Write the files that the command reads, and return a reader for the metrics that it will write."""

    async def run(self, target: Path, start_seconds: float, starting: AbstractContextManager[None]) -> None:
        """Train the stage and move its weights to `target`. prime-rl has `start_seconds` to start, within `starting`.

        The training time limit is not checked here. The job runner enforces it by ending its own process, which also
        ends prime-rl's process tree.

        Raises JobFault or InfrastructureFault if the cause of a failure is known, and Crash if it is not.
        """
        training = self._training
        check_space_for_checkpoints(self._weights, self._folder)
        metrics = await self._write_stage()
        self._create_output_folders()
        program, *arguments = self.command
        command: list[str | Path] = [self._installation.bin_folder / program, *arguments]
        environment = {**self._installation.environment, "PYTHONPATH": str(self._folder)}
        with (
            (self._logs / LAUNCHER_LOG).open("wb") as log,
            ProcessTree(command, self._folder, environment, log) as tree,
        ):
            with starting:
                await self._wait_until_started(tree, start_seconds)
            await self._wait_until_finished(tree, metrics)
        if metrics.steps_done < training.settings.steps:
            progress = f"{metrics.steps_done} of {training.settings.steps} steps"
            raise diagnose(self._logs, 0, f"prime-rl ended after {progress}, without an error")
        move_final_checkpoint(self._outputs, training.recipe, target)

    def _create_output_folders(self) -> None:
        self._logs.mkdir(parents=True)
        self._outputs.mkdir()
        # prime-rl logs straight to the folder that is kept, because the runner may be killed before it can copy logs.
        (self._outputs / "logs").symlink_to(self._logs)
        for config in self._folder.glob("*.toml"):
            shutil.copy(config, self._logs)

    def _rollout_errors(self) -> Sequence[str]:
        """Raise any fault that the job's environment has reported, or return the errors since its last good rollout."""
        return ()

    async def _wait_until_started(self, tree: ProcessTree, seconds: float) -> None:
        """Wait until every component has logged the start of its loop."""
        deadline = time.monotonic() + seconds
        starting = list(self.ready_log_lines)
        while True:
            status = tree.wait()
            starting = [component for component in starting if not self._has_started(component)]
            if not starting:
                return
            self._rollout_errors()
            if status is not None:
                raise InfrastructureFault(f"prime-rl did not start: {diagnose(self._logs, status)}")
            if time.monotonic() > deadline:
                raise InfrastructureFault(
                    f"prime-rl's {' and '.join(starting)} did not start within {seconds:g} s. "
                    "If this machine is only slow, raise inner.start_seconds"
                )
            await asyncio.sleep(_POLL_SECONDS)

    def _has_started(self, component: str) -> bool:
        return self.ready_log_lines[component] in read_log_tail(self._logs / f"{component}.log")

    async def _wait_until_finished(self, tree: ProcessTree, metrics: MetricsReader | SftMetricsReader) -> None:
        """Record each training step until prime-rl exits, and raise as soon as anything goes wrong."""
        # prime-rl replaces failed rollouts without limit, so a broken run would end as a time-out, which is blamed on
        # the job. The threshold is above one batch, because a healthy run drops its rollouts in flight as it finishes.
        abort_threshold = max(_MIN_FAILED_ROLLOUTS_TO_ABORT, 2 * self._training.settings.batch_size)
        while True:
            # The status is read first, so that the files read next are complete if prime-rl has exited.
            status = tree.wait()
            metrics.record_new_steps()
            rollout_errors = self._rollout_errors()
            if status == 0:
                return
            if status is not None:
                raise diagnose(self._logs, status)
            if len(rollout_errors) >= abort_threshold:
                symptom = f"{len(rollout_errors)} rollouts in a row failed: {rollout_errors[-1]}"
                if metrics.steps_done == 0:
                    raise InfrastructureFault(symptom)
                raise diagnose(self._logs, None, symptom)
            await asyncio.sleep(_POLL_SECONDS)


class RlLaunch(Launch):
    """One run of the `rl` command."""

    command = RL_COMMAND
    ready_log_lines = {"orchestrator": "Starting orchestrator loop", "trainer": "Starting training loop"}

    async def _write_stage(self) -> MetricsReader:
        compile_job(self._training, self._weights, find_free_port(PORT_OFFSETS), self._folder)
        return MetricsReader(self._outputs, self._training)

    def _rollout_errors(self) -> Sequence[str]:
        return self._training.read_journal()


class SftLaunch(Launch):
    """One run of the `sft` command. Its data set is tokenised beforehand, in the way that the evaluator tokenises."""

    command = SFT_COMMAND
    ready_log_lines = {"trainer": "Starting training loop"}

    async def _write_stage(self) -> SftMetricsReader:
        # Importing transformers takes seconds, and a GRPO stage does not need it.
        from trainwright_prime_rl.transcripts import transcript_factory

        training = self._training
        new_transcript = transcript_factory(self._base_weights)
        batches = []
        for step in range(training.settings.steps):
            transcripts = [new_transcript().replay(example) for example in await training.demonstrations(step)]
            try:
                batches.append([sample_of(turns, training.limits.context_tokens) for turns in transcripts])
            except ValueError as error:
                raise JobFault(str(error)) from error
        write_dataset(batches, self._folder)
        write_sft_files(training.recipe, self._folder, str(self._weights))
        tokens_by_step = [sum(len(sample.tokens) for sample in batch) for batch in batches]
        return SftMetricsReader(self._outputs, training, tokens_by_step)

    def _has_started(self, component: str) -> bool:
        log = read_log_tail(self._logs / f"{component}.log")
        if "Initialized Qwen3Renderer" in log:
            raise InfrastructureFault("prime-rl's trainer did not load renderer/sitecustomize.py, so it cannot train")
        return super()._has_started(component)
