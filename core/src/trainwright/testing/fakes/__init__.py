"""Fake plugins for the conformance suites, all named `toy`. They are never registered in ordinary use.

The toy model's only weight is its skill: the percentage of items that it answers correctly.
"""

import asyncio
import contextlib
import math
import zlib
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path

from trainwright.episodes.reward import RewardTerm
from trainwright.errors import JobFault
from trainwright.hookspecs import Register, hookimpl
from trainwright.inputs.tables import Table
from trainwright.jobs.bundle import Bundle
from trainwright.jobs.evaluation import Evaluator, Serving
from trainwright.jobs.result import Progress, Result, Trained
from trainwright.jobs.trainer import InnerTrainer
from trainwright.jobs.training import Training
from trainwright.records.episode import Episode
from trainwright.rollout.messages import Message, Turn
from trainwright.rollout.tools import Tool
from trainwright.scheduler.provider import Handle, Provider
from trainwright.tasks.task import Limits, Model
from trainwright.tasks.world import WorldFamily, four_levels
from trainwright.testing.fakes import world

UNTRAINED_SKILL = 25
TRAINED_SKILL = 75
_HEARTBEAT_SECONDS = 0.05


class ToyFamily(WorldFamily):
    """A family whose items need one tool call, which returns the answer."""

    name = "toy"
    world = world
    levels = four_levels("Teach the model to look in the box.", calls=(1, 1, 1, 1))
    system_prompt = "Answer with what is in the box."


def knows(answer: str, skill: int) -> bool:
    """Return whether a toy model with this skill gets an answer right. The result is the same in every process."""
    return zlib.crc32(answer.encode()) % 100 < skill


class _ToyModel:
    def __init__(self, skill: int) -> None:
        self._skill = skill

    async def act(self, messages: Sequence[Message], tools: Sequence[Tool]) -> Turn:
        last_message = messages[-1]["content"]
        if not last_message.isdigit():  # The message is the prompt, and not yet the tool's reply.
            return Turn("peek()")
        answer = last_message if knows(last_message, self._skill) else "0"
        return Turn(f"answer({answer})")


class ToyTrainer(InnerTrainer):
    """Plays the job's rollouts, and saves an adapter with TRAINED_SKILL whatever their rewards were."""

    name = "toy"

    class Config(Table):
        seconds: float = 0
        """How long to wait before the first step."""
        fail: bool = False
        """Whether to raise JobFault instead of training."""
        heartbeat: str | None = None
        """A file that grows for as long as the trainer waits, if its folder exists on the trainer's machine."""

    def prepare(self, model: Model) -> None:
        """Do nothing, because there is no model to load."""

    async def train(self, training: Training, adapter: Path) -> None:
        print("toy training began", flush=True)
        for _ in range(math.ceil(self.config.seconds / _HEARTBEAT_SECONDS)):
            if self.config.heartbeat:
                with contextlib.suppress(OSError), open(self.config.heartbeat, "a") as file:
                    file.write(".")
            await asyncio.sleep(_HEARTBEAT_SECONDS)
        if self.config.fail:
            raise JobFault("the toy trainer was told to fail")
        for step in range(training.settings.steps):
            rollouts = [await training.play(item, _ToyModel(UNTRAINED_SKILL)) for item in training.tasks(step)]
            training.report(step, rollouts, 1)
        adapter.mkdir()
        (adapter / "skill").write_text(str(TRAINED_SKILL))


class ToyEvaluator(Evaluator):
    """Serves the toy model, with the skill that the adapter holds."""

    name = "toy"

    @contextlib.asynccontextmanager
    async def serve(self, model: Model, adapter: Path | None, limits: Limits) -> AsyncIterator[Serving]:
        skill = int((adapter / "skill").read_text()) if adapter else UNTRAINED_SKILL
        yield Serving(lambda: _ToyModel(skill), concurrency=8, hardware="toy")


class ToyProvider(Provider):
    """Makes up results without running anything. A higher learning rate gives a higher score, up to 0.75."""

    name = "toy"
    simulated = True

    def capacity(self) -> int:
        return 16

    async def start(self, bundle: Bundle, key: str) -> Handle:
        gain = min(0.5, 500 * bundle.job.settings.learning_rate) if bundle.job else 0
        return {"scores": [0.25 + gain] * len(bundle.items), "trained": bundle.job is not None}

    async def poll(self, handle: Handle) -> Progress | None:
        return None

    async def collect(self, handle: Handle, folder: Path) -> Result:
        return Result(scores=handle["scores"], trained=Trained(seconds=1, tokens=1) if handle["trained"] else None)

    async def cancel(self, handle: Handle) -> None:
        """Do nothing, because no job is ever running."""

    async def recover(self) -> Mapping[str, Handle]:
        return {}


class ToyReward(RewardTerm):
    # The agent's instructions quote this docstring after the term's name.
    """the trained model's score."""

    name = "toy"

    def score(self, record: Episode) -> float:
        return record.post or 0.0


@hookimpl
def register_task_families(register: Register) -> None:
    register(ToyFamily)


@hookimpl
def register_inner_trainers(register: Register) -> None:
    register(ToyTrainer)


@hookimpl
def register_evaluators(register: Register) -> None:
    register(ToyEvaluator)


@hookimpl
def register_providers(register: Register) -> None:
    register(ToyProvider)


@hookimpl
def register_rewards(register: Register) -> None:
    register(ToyReward)
