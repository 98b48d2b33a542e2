"""The inner loop: trains one LoRA adapter for the small model through the stages of a job."""

import time
from pathlib import Path

import torch

from trainwright import InfrastructureFault, JobFault, Training
from trainwright_torch.collapse import describe_collapse
from trainwright_torch.completion import CompletionRequest, DivergenceError
from trainwright_torch.inner_steps import Steps
from trainwright_torch.learner import Learner
from trainwright_torch.memory import is_out_of_memory, share_held_by_others
from trainwright_torch.optimizer import learning_rate_at, make_optimizer, schedule_options
from trainwright_torch.sampler import Sampler
from trainwright_torch.stages import StoppableStage, TorchGrpoStage

_STATE_FILE = "stage.pt"


async def train(learner: Learner, training: Training, adapter_folder: Path) -> None:
    """Train an adapter for the job, or continue from its checkpoint, and save it in `adapter_folder`.

    Raises JobFault if training diverges, collapses or runs out of memory, because the job's settings cause these.
    """
    options = training.recipe.options
    try:
        if training.checkpoint:
            learner.load_adapter(training.checkpoint, trainable=True)
        else:
            rank, alpha = options["trainer.model.lora.rank"], options["trainer.model.lora.alpha"]
            learner.add_adapter(rank, alpha, training.seed, options.get("trainer.model.lora.target_modules"))
        for stage in training.stages():
            await _StageLoop(learner, stage).run()
    except DivergenceError as error:
        raise JobFault(f"training diverged: {error}. Lower the job's learning_rate") from error
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error) and (share := share_held_by_others(learner.device)) > 0.5:
            message = f"other programs hold {share:.0%} of the {learner.device.type} device's memory, and it ran out"
            raise InfrastructureFault(message) from error
        if is_out_of_memory(error):
            raise JobFault(
                f"the job's settings exhausted the {learner.device.type} device's memory, even in the smallest passes. "
                "Lower its max_tokens or its LoRA rank"
            ) from error
        raise
    learner.save_adapter(adapter_folder)


class _StageLoop:
    """Trains one stage. It continues from the learner's adapter, but has its own optimizer and schedule."""

    def __init__(self, learner: Learner, training: Training) -> None:
        stage = training.stage
        assert isinstance(stage, StoppableStage)
        self._stage = stage
        self._learner = learner
        self._training = training
        self._optimizer = make_optimizer(learner.trainable_parameters(), training.recipe.options)
        self._steps = Steps(learner, self._optimizer, training)
        self._rewards: list[float] = []
        self._reference: list[torch.Tensor] = []
        """The trainable parameters at the start of the stage, if a KL penalty needs them."""
        if training.checkpoint and training.first_step:
            self._restore(training.checkpoint)
        elif isinstance(stage, TorchGrpoStage) and stage.kl_penalty:
            self._reference = [parameter.detach().clone() for parameter in learner.trainable_parameters()]

    async def run(self) -> None:
        stage, training = self._stage, self._training
        options = schedule_options(training)
        began = time.monotonic() - training.earlier_seconds
        for step in range(training.first_step, stage.steps):
            # On a machine that is too slow for `max_seconds`, the clock and not the step drives the schedule.
            share_of_time = (time.monotonic() - began) / stage.max_seconds if stage.max_seconds else 0.0
            if share_of_time >= 1 and step > 0:
                print(f"the stage's {stage.max_seconds:g} s are used up after {step} of its steps", flush=True)
                break
            position = max(step, min(int(share_of_time * stage.steps), stage.steps - 1))
            await self._take_step(step, learning_rate_at(position, stage.steps, options))
            if stage.stop_on_collapse and (collapse := describe_collapse(self._rewards)):
                raise JobFault(f"training collapsed at step {step + 1}: {collapse}. Lower the job's learning_rate")
            if training.checkpoint_is_due:
                self._save_checkpoint()
        self._check_last_update()

    async def _take_step(self, step: int, learning_rate: float) -> None:
        for parameter_group in self._optimizer.param_groups:
            parameter_group["lr"] = learning_rate
        if isinstance(self._stage, TorchGrpoStage):
            reward = await self._steps.grpo(step, learning_rate, self._stage.kl_penalty, self._reference)
        else:
            reward = await self._steps.sft(step, learning_rate)
        self._rewards.append(reward)

    def _check_last_update(self) -> None:
        """Sample one token, to see whether the last update broke the model.

        Otherwise the evaluator would find the NaNs, and the failure would not count as the job's fault.
        """
        if tokens := self._steps.latest_tokens:
            request = CompletionRequest(tokens, max_tokens=1, temperature=0.0, stop_tokens=frozenset())
            Sampler(self._learner).sample([request])

    def _save_checkpoint(self) -> None:
        with self._training.saving_checkpoint() as folder:
            self._learner.save_adapter(folder)
            state = {"optimizer": self._optimizer.state_dict(), "rewards": self._rewards, "reference": self._reference}
            torch.save(state, folder / _STATE_FILE)

    def _restore(self, folder: Path) -> None:
        state = torch.load(folder / _STATE_FILE, map_location="cpu", weights_only=True)
        self._optimizer.load_state_dict(state["optimizer"])
        self._rewards, self._reference = state["rewards"], state["reference"]
