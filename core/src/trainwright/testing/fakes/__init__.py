"""Stand-ins for the conformance suites, all named `toy`. They are never registered in ordinary use.

The toy "model" gets an item right with its skill as the chance: 25% untrained, and 75% once trained.
"""

import asyncio
import contextlib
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


class ToyFamily(WorldFamily):
    name = "toy"
    world = world
    levels = four_levels("Teach the model to look in the box.", calls=(1, 1, 1, 1))
    system_prompt = "Answer with what is in the box."


def knows(answer: str, skill: int) -> bool:
    return zlib.crc32(answer.encode()) % 100 < skill


class _ToyModel:
    def __init__(self, skill: int) -> None:
        self._skill = skill

    async def act(self, messages: Sequence[Message], tools: Sequence[Tool]) -> Turn:
        last = messages[-1]["content"]
        return Turn(f"answer({last if knows(last, self._skill) else 0})" if last.isdigit() else "peek()")


class ToyTrainer(InnerTrainer):
    name = "toy"

    class Config(Table):
        seconds: float = 0
        fail: bool = False

    def prepare(self, model: Model) -> None:
        """There is nothing to load."""

    async def train(self, training: Training, adapter: Path) -> None:
        print("toy training began", flush=True)
        await asyncio.sleep(self.config.seconds)
        if self.config.fail:
            raise JobFault("the toy trainer was told to fail")
        for step in range(training.settings.steps):
            training.report(step, [await training.play(task, _ToyModel(25)) for task in training.tasks(step)], 1)
        adapter.mkdir()
        (adapter / "skill").write_text("75")


class ToyEvaluator(Evaluator):
    name = "toy"

    @contextlib.asynccontextmanager
    async def serve(self, model: Model, adapter: Path | None, limits: Limits) -> AsyncIterator[Serving]:
        skill = int((adapter / "skill").read_text()) if adapter else 25
        yield Serving(lambda: _ToyModel(skill), concurrency=8, hardware="toy")


class ToyProvider(Provider):
    """Runs nothing. A job scores higher the higher its learning rate is."""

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
        """Nothing is held."""

    async def recover(self) -> Mapping[str, Handle]:
        return {}


class ToyReward(RewardTerm):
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
