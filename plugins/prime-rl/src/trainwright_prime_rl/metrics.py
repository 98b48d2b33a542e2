"""Reads prime-rl's metrics files while they are being written.

The trainer's file has each step's optimizer update. Under `rl`, the orchestrator's file has each step's rewards.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainwright import JobFault, JsonLinesReader, Training

# prime-rl's "effective" averages leave out rollouts that ended in an error. Its "all" averages count them as zero.
_EFFECTIVE = "train/agg/effective/agent"
_RUBRIC_PREFIX = f"{_EFFECTIVE}/metrics/rubric/"


class MetricsReader:
    """Passes each step in prime-rl's metrics files on to `Training.record`."""

    def __init__(self, outputs: Path, training: Training) -> None:
        self._training = training
        self._orchestrator_file = JsonLinesReader(outputs / "run_default" / "metrics.jsonl")
        self._trainer_file = JsonLinesReader(outputs / "metrics.jsonl")
        self._batch_by_step: dict[int, dict[str, Any]] = {}
        self._update_by_step: dict[int, dict[str, Any]] = {}
        self.steps_done = 0

    def record_new_steps(self) -> None:
        """Record each step that both the orchestrator and the trainer have finished since the last call.

        Raises JobFault if a step's gradient was not finite.
        """
        for row in self._orchestrator_file.read_new():
            if "progress/tokens" in row:
                self._batch_by_step[row["step"]] = row
        for row in self._trainer_file.read_new():
            if "optim/lr" in row:
                self._update_by_step[row["step"]] = row
        # prime-rl counts steps from 1.
        while update := self._update_by_step.get(self.steps_done + 1):
            # When a value is not finite, prime-rl leaves it out of the row and continues to train.
            if "optim/grad_norm" not in update:
                raise JobFault(f"training diverged: the gradient of step {update['step']} is not finite")
            batch = self._batch_by_step.pop(update["step"], None)
            if batch is None:
                return
            self._record_step(batch, update)
            self.steps_done += 1

    def _record_step(self, batch: dict[str, Any], update: dict[str, Any]) -> None:
        rubric = {
            key.removeprefix(_RUBRIC_PREFIX).removesuffix("/mean"): value
            for key, value in batch.items()
            if key.startswith(_RUBRIC_PREFIX) and key.endswith("/mean")
        }
        rollouts = batch["progress/rollouts"]
        dropped = round(batch["train/agg/all/agent/has_error/mean"] * rollouts)
        tool_errors = round(batch[f"{_EFFECTIVE}/metrics/tool_errors/mean"] * (rollouts - dropped))
        self._training.record(
            self.steps_done,
            batch[f"{_EFFECTIVE}/reward/mean"],
            rubric,
            batch["progress/tokens"],
            tool_errors,
            dropped_rollouts=dropped,
            learning_rate=update["optim/lr"],
            grad_norm=update["optim/grad_norm"],
        )


class SftMetricsReader:
    """Passes each step of the `sft` command on to `Training.record`.

    `tokens_by_step` holds the size of each step's demonstrations, because prime-rl's own count includes padding.
    """

    def __init__(self, outputs: Path, training: Training, tokens_by_step: Sequence[int]) -> None:
        self._training = training
        self._tokens_by_step = tokens_by_step
        self._file = JsonLinesReader(outputs / "metrics.jsonl")
        self._values: dict[str, Any] = {}
        self.steps_done = 0

    def record_new_steps(self) -> None:
        """Record each step that has finished since the last call.

        Raises JobFault if a step's loss or gradient was not finite.
        """
        for row in self._file.read_new():
            self._values |= row
            # Each step has several rows, and the row of its loss follows the row of its update.
            if "loss/nan_count" in row:
                self._record_step(self._values)
                self._values = {}
                self.steps_done += 1

    def _record_step(self, values: dict[str, Any]) -> None:
        # prime-rl continues after a loss or gradient that is not finite, and leaves that value out of its row.
        if values["loss/nan_count"] or "loss/mean" not in values or "optim/grad_norm" not in values:
            raise JobFault(f"training diverged: the loss or gradient of step {values['step']} is not finite")
        self._training.record(
            self.steps_done,
            math.exp(-values["loss/mean"]),
            {},
            self._tokens_by_step[self.steps_done],
            0,
            learning_rate=values["optim/lr"],
            loss=values["loss/mean"],
            grad_norm=values["optim/grad_norm"],
        )
