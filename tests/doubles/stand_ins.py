"""A trainer and an evaluator without torch, so that the engine's real processes can be tested in a second.

The "model" solves a fixed share of calc_chain's items: its skill. Training adds `steps` points to it.
"""

import asyncio
import contextlib
import json
import os
import re
import signal
import time
import zlib
from pathlib import Path

import trainwright as tw


class Guesser:
    def __init__(self, skill):
        self.skill = skill

    async def act(self, messages, tools):
        prompt = next((m["content"] for m in reversed(messages) if m["content"].startswith("Start")), "0")
        value, *_ = map(int, re.findall(r"\d+", prompt))
        for word, operand in re.findall(r"(Add|Subtract|Multiply) \D*(\d+)", prompt):
            value = {"Add": value + int(operand), "Subtract": value - int(operand)}.get(word, value * int(operand))
        if messages[-1]["content"] == prompt:
            return tw.Turn(f"calc({value})")
        return tw.Turn(f"answer({value if zlib.crc32(prompt.encode()) % 100 < self.skill else -1})")


def base_skill(model):
    config = Path(model.name) / "config.json"
    return json.loads(config.read_text())["skill"] if config.is_absolute() else 20


def count_and_wait(stage):
    """Each arrival leaves a line in `<stage>.count`, and waits while `<stage>.hold` exists."""
    signals = Path(os.environ["STAND_IN_SIGNALS"])
    with (signals / f"{stage}.count").open("a") as file:
        file.write(f"{os.getpid()}\n")
    while (signals / f"{stage}.hold").exists():
        time.sleep(0.02)
    script = signals / f"{stage}.faults"
    faults = script.read_text().split() if script.exists() else []
    script.write_text(" ".join(faults[1:]))
    match faults[:1]:
        case ["kill"]:
            os.kill(os.getpid(), signal.SIGKILL)
        case ["term"]:
            os.kill(os.getpid(), signal.SIGTERM)
        case ["infra"]:
            raise tw.InfrastructureFault("the device fell off the bus")
        case ["disk"]:
            raise OSError(28, "No space left on device")
        case ["nan"]:
            raise tw.JobFault("the loss is NaN")


class Trainer(tw.InnerTrainer):
    name = "stand_in"
    stays_warm = "STAND_IN_WARM" in os.environ

    def prepare(self, model):
        count_and_wait("prepare")

    async def train(self, training, adapter):
        count_and_wait("train")
        for step in range(training.settings.steps):
            played = [await training.play(task, Guesser(50)) for task in training.tasks(step)]
            training.report(step, played, tokens=10)
        adapter.mkdir()
        (adapter / "skill").write_text(str(base_skill(training.model) + 4 * training.settings.steps))


class Evaluator(tw.Evaluator):
    name = "stand_in"
    stays_warm = Trainer.stays_warm

    @contextlib.asynccontextmanager
    async def serve(self, model, adapter, limits):
        print("loading the weights")
        count_and_wait("evaluate" if adapter else "baseline")
        skill = int((adapter / "skill").read_text()) if adapter else base_skill(model)
        yield tw.Serving(lambda: Guesser(skill), concurrency=16, hardware=os.environ.get("STAND_IN_HARDWARE", "abacus"))


class Simulator(tw.Provider):
    name = "simulator"
    simulated = True

    def capacity(self):
        return 4

    async def start(self, bundle, key):
        return {"items": len(bundle.items), "score": 0.75 if bundle.job else 0.25}

    async def poll(self, handle):
        return None

    async def collect(self, handle, folder):
        return tw.Result(scores=(handle["score"],) * handle["items"])

    async def cancel(self, handle):
        pass

    async def recover(self):
        return {}


class Repeater(tw.OuterTrainer):
    """Runs two episodes of the search agent a step, and learns nothing."""

    name = "repeater"

    def episodes_per_step(self):
        return 2

    async def train(self, engine):
        task = engine.run.tasks[0]
        for step in range(len(engine.run.steps), engine.run.total_steps):
            policies = [engine.policy(task, 2 * step + i, agent="search") for i in range(2)]
            engine.run.record_step(await asyncio.gather(*(engine.run_episode(task, p, step) for p in policies)))


class LearningRate(tw.RewardTerm):
    """the job's learning rate, which the stand-in trainer's scores do not depend on."""

    name = "learning_rate"

    def score(self, record):
        return record.settings.learning_rate if record.settings else 0.0


class Script:
    """An agent that plays these turns, then says nothing. A tuple is a call: (name, arguments)."""

    def __init__(self, *turns, workspace="starter", usd=0.0):
        self.profile = tw.Profile(name="script", scripted=True, workspace=workspace)
        self.turns, self.usd, self.messages = list(turns), usd, []

    async def act(self, messages, tools):
        self.messages = messages
        tw.charge(10, 1, self.usd)
        turn = self.turns.pop(0) if self.turns else tw.Turn("Hmm.")
        if isinstance(turn, Exception):
            raise turn
        return tw.Turn(calls=(tw.ToolCall(*turn),)) if isinstance(turn, tuple) else turn

    @property
    def replies(self):
        return [message["content"] for message in self.messages if message["role"] == "tool"]


SUBMIT = ("submit_job", {})


def edit(old, new, path="job.toml"):
    return ("edit_file", {"path": path, "old": old, "new": new})


@tw.hookimpl
def register_inner_trainers(register):
    register(Trainer)


@tw.hookimpl
def register_evaluators(register):
    register(Evaluator)


@tw.hookimpl
def register_rewards(register):
    register(LearningRate)


@tw.hookimpl
def register_providers(register):
    register(Simulator)


@tw.hookimpl
def register_outer_trainers(register):
    register(Repeater)
