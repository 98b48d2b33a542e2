"""Trains the stages of a job one after another, with one launch of prime-rl for each."""

import shutil
from pathlib import Path

from trainwright import InfrastructureFault, Training
from trainwright_prime_rl.failures import last_error, read_log_tail
from trainwright_prime_rl.installation import Installation
from trainwright_prime_rl.job_package import JOIN_SCRIPT, copy_template
from trainwright_prime_rl.launch import RlLaunch, SftLaunch
from trainwright_prime_rl.processes import ProcessTree
from trainwright_prime_rl.stages import is_supervised


class StageSequence:
    """The unfinished stages of one job. prime-rl has `start_seconds` to start each of them."""

    def __init__(
        self, installation: Installation, base_weights: Path, training: Training, start_seconds: float
    ) -> None:
        self._installation = installation
        self._base_weights = base_weights
        self._training = training
        self._start_seconds = start_seconds

    async def run(self, target: Path) -> None:
        """Train the stages, and put the weights that they end with in `target`. Raises what `Launch.run` raises."""
        training = self._training
        stages, total = training.stages(), len(training.settings.stages)
        trained = training.checkpoint
        for position, stage in enumerate(stages):
            name = f"stage-{total - len(stages) + position + 1}"
            logs = training.logs / name if total > 1 else training.logs
            folder = training.scratch / name
            folder.mkdir()
            start, output = self._base_weights, folder / "weights"
            if trained:
                if position > 0:
                    _save_checkpoint(stage, trained)
                start = folder / "start"
                self._join("merge", self._base_weights, trained, start)
            launch_class = SftLaunch if is_supervised(stage.recipe) else RlLaunch
            launch = launch_class(self._installation, self._base_weights, start, stage, folder, logs)
            await launch.run(output, self._start_seconds, training.loading())
            result = training.scratch / f"after-{name}"
            if trained:
                self._join("add", start, trained, output, result)
                shutil.rmtree(trained)
            else:
                output.rename(result)
            trained = result
            shutil.rmtree(folder)
        assert trained
        shutil.move(trained, target)

    def _join(self, action: str, *folders: Path) -> None:
        """Run `join_stages.py` in prime-rl's environment, which has torch. Raise InfrastructureFault if it fails."""
        scratch = self._training.scratch
        script, log_path = scratch / JOIN_SCRIPT, scratch / "join.log"
        copy_template(JOIN_SCRIPT, script)
        command: list[str | Path] = [self._installation.bin_folder / "python", script, action, *folders]
        with log_path.open("wb") as log, ProcessTree(command, scratch, self._installation.environment, log) as tree:
            status = tree.wait(self._start_seconds)
        if status != 0:
            cause = "it took too long" if status is None else last_error(read_log_tail(log_path)) or f"status {status}"
            raise InfrastructureFault(f"the weights of the stages could not be joined: {cause}")


def _save_checkpoint(next_stage: Training, trained: Path) -> None:
    """Keep the weights of the finished stages, so that an interrupted job resumes at the start of the next one."""
    with next_stage.saving_checkpoint() as folder:
        for path in trained.iterdir():
            (folder / path.name).symlink_to(path)
