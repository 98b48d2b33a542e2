"""Runs prime-rl's `rl` command for one job, from writing the job's package to collecting its checkpoint."""

import asyncio
import shutil
import time
from pathlib import Path

from trainwright import InfrastructureFault, Training
from trainwright_prime_rl.checkpoints import check_space_for_checkpoints, move_final_checkpoint
from trainwright_prime_rl.failures import LAUNCHER_LOG, diagnose, read_log_tail
from trainwright_prime_rl.installation import Installation
from trainwright_prime_rl.job_package import CONFIG_FILE, compile_job
from trainwright_prime_rl.metrics import MetricsReader
from trainwright_prime_rl.processes import ProcessTree, find_free_port
from trainwright_prime_rl.rl_config import OUTPUT_FOLDER, PORT_OFFSETS

_POLL_SECONDS = 0.2
_READY_LOG_LINES = {"orchestrator": "Starting orchestrator loop", "trainer": "Starting training loop"}
_MIN_FAILED_ROLLOUTS_TO_ABORT = 64


class RlLaunch:
    """One run of the `rl` command."""

    def __init__(self, installation: Installation, base_weights: Path, training: Training) -> None:
        self._installation = installation
        self._base_weights = base_weights
        self._training = training
        self._outputs = training.scratch / OUTPUT_FOLDER
        self._logs = training.logs
        self._metrics = MetricsReader(self._outputs, training)

    async def run(self, target: Path, start_seconds: float) -> None:
        """Train the job and move its final checkpoint to `target`. prime-rl has `start_seconds` to start.

        The training time limit is not checked here. The job runner enforces it by ending its own process, which also
        ends prime-rl's process tree.

        Raises JobFault or InfrastructureFault if the cause of a failure is known, and Crash if it is not.
        """
        training = self._training
        self._write_files()
        command: list[str | Path] = [self._installation.bin_folder / "rl", "@", CONFIG_FILE]
        environment = {**self._installation.environment, "PYTHONPATH": str(training.scratch)}
        with (
            (self._logs / LAUNCHER_LOG).open("wb") as log,
            ProcessTree(command, training.scratch, environment, log) as tree,
        ):
            with training.loading():
                await self._wait_until_started(tree, start_seconds)
            await self._wait_until_finished(tree)
        if self._metrics.steps_done < training.settings.steps:
            progress = f"{self._metrics.steps_done} of {training.settings.steps} steps"
            raise diagnose(self._logs, 0, f"prime-rl ended after {progress}, without an error")
        move_final_checkpoint(self._outputs, training.recipe, target)

    def _write_files(self) -> None:
        """Write the job's package and config, and create the folders that prime-rl writes to."""
        scratch = self._training.scratch
        check_space_for_checkpoints(self._base_weights, scratch)
        compile_job(self._training, self._base_weights, find_free_port(PORT_OFFSETS))
        self._logs.mkdir()
        self._outputs.mkdir()
        # prime-rl logs straight to the folder that is kept, because the runner may be killed before it can copy logs.
        (self._outputs / "logs").symlink_to(self._logs)
        shutil.copy(scratch / CONFIG_FILE, self._logs)

    async def _wait_until_started(self, tree: ProcessTree, seconds: float) -> None:
        """Wait until both the orchestrator and the trainer have logged the start of their loops."""
        deadline = time.monotonic() + seconds
        starting = list(_READY_LOG_LINES)
        while True:
            status = tree.wait()
            starting = [component for component in starting if not self._has_started(component)]
            if not starting:
                return
            self._training.read_journal()  # This call raises any fault that the job's environment has reported.
            if status is not None:
                raise InfrastructureFault(f"prime-rl did not start: {diagnose(self._logs, status)}")
            if time.monotonic() > deadline:
                raise InfrastructureFault(
                    f"prime-rl's {' and '.join(starting)} did not start within {seconds:g} s. "
                    "If this machine is only slow, raise inner.start_seconds"
                )
            await asyncio.sleep(_POLL_SECONDS)

    def _has_started(self, component: str) -> bool:
        return _READY_LOG_LINES[component] in read_log_tail(self._logs / f"{component}.log")

    async def _wait_until_finished(self, tree: ProcessTree) -> None:
        """Record each training step until prime-rl exits, and raise as soon as anything goes wrong."""
        # prime-rl replaces failed rollouts without limit, so a broken run would end as a time-out, which is blamed on
        # the job. The threshold is above one batch, because a healthy run drops its rollouts in flight as it finishes.
        abort_threshold = max(_MIN_FAILED_ROLLOUTS_TO_ABORT, 2 * self._training.settings.batch_size)
        while True:
            # The status is read first, so that the files read next are complete if prime-rl has exited.
            status = tree.wait()
            self._metrics.record_new_steps()
            rollout_errors = self._training.read_journal()
            if status == 0:
                return
            if status is not None:
                raise diagnose(self._logs, status)
            if len(rollout_errors) >= abort_threshold:
                symptom = f"{len(rollout_errors)} rollouts in a row failed: {rollout_errors[-1]}"
                if self._metrics.steps_done == 0:
                    raise InfrastructureFault(symptom)
                raise diagnose(self._logs, None, symptom)
            await asyncio.sleep(_POLL_SECONDS)
