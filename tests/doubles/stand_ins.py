"""Stand-in plugins that need no torch, so that a test can run the engine's real processes in about a second.

A stand-in "model" is only a number, its skill, which is the percentage of calc_chain's items that it solves. Each step
of training adds to the skill. This module also has `Script`, an agent whose turns the test writes.
"""

import asyncio
import contextlib
import json
import os
import re
import signal
import subprocess
import time
import zlib
from pathlib import Path

import trainwright as tw

SKILL_PER_STEP = 4
DEFAULT_SKILL = 20
PAUSE_SECONDS = 4
BUSY_WORK_SECONDS = 1.5


class StandInModel:
    """A policy that makes one call and then answers. Its answer is right for `skill` percent of all prompts."""

    def __init__(self, skill):
        self.skill = skill

    async def act(self, messages, tools):
        prompts = [message["content"] for message in messages if message["content"].startswith("Start")]
        prompt = prompts[-1] if prompts else "0"  # An earlier prompt belongs to the worked example.
        value = work_out(prompt)
        if messages[-1]["content"] == prompt:
            return tw.Turn(f"calc({value})")
        is_right = zlib.crc32(prompt.encode()) % 100 < self.skill
        return tw.Turn(f"answer({value if is_right else -1})")


def work_out(prompt):
    """Return the right answer to a calc_chain prompt."""
    value = int(re.findall(r"\d+", prompt)[0])
    for operation, operand in re.findall(r"(Add|Subtract|Multiply) \D*(\d+)", prompt):
        if operation == "Add":
            value += int(operand)
        elif operation == "Subtract":
            value -= int(operand)
        else:
            value *= int(operand)
    return value


def base_skill(model):
    """Return the skill in a local model's config.json, or the default skill for a model that has a Hub name."""
    config = Path(model.name) / "config.json"
    if not config.is_absolute():
        return DEFAULT_SKILL
    return json.loads(config.read_text())["skill"]


def reach_stage(stage):
    """Tell the test that this process has reached a stage, and then wait or fail if the test has asked for that.

    This adds the process id to `<stage>.count`, waits while `<stage>.hold` exists, and uses up the first fault that
    `<stage>.faults` lists. `Lab` reads and writes those files.
    """
    signals = Path(os.environ["STAND_IN_SIGNALS"])
    with (signals / f"{stage}.count").open("a") as file:
        file.write(f"{os.getpid()}\n")
    while (signals / f"{stage}.hold").exists():
        time.sleep(0.02)
    faults_file = signals / f"{stage}.faults"
    faults = faults_file.read_text().split() if faults_file.exists() else []
    faults_file.write_text(" ".join(faults[1:]))
    if faults:
        cause_fault(faults[0])


def cause_fault(name):
    match name:
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "term":
            os.kill(os.getpid(), signal.SIGTERM)
        case "infra":
            raise tw.InfrastructureFault("the device fell off the bus")
        case "disk":
            raise OSError(28, "No space left on device")
        case "native_disk":
            raise RuntimeError("Error while serializing: I/O error: No space left on device (os error 28)")
        case "bug":
            raise RuntimeError("something unforeseen")
        case "pause":
            subprocess.Popen(["sh", "-c", f"sleep {PAUSE_SECONDS}; kill -CONT {os.getpid()}"])
            os.kill(os.getpid(), signal.SIGSTOP)
        case "busy":
            work_beside_busy_processes()
        case "nan":
            raise tw.JobFault("the loss is NaN")


def work_beside_busy_processes():
    """Compute for `BUSY_WORK_SECONDS`, on a core that three other programs want too."""
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    # The shell ends at once, so the programs are not this process's descendants.
    script = 'for _ in 1 2 3; do timeout 60 sh -c "while :; do :; done" >/dev/null & echo $!; done'
    others = subprocess.check_output(["sh", "-c", script]).split()
    end = time.process_time() + BUSY_WORK_SECONDS
    while time.process_time() < end:
        pass
    for pid in others:
        os.kill(int(pid), signal.SIGTERM)


class Trainer(tw.InnerTrainer):
    """Runs the job's real environment, and saves the model's new skill as its adapter."""

    name = "stand_in"
    stays_warm = "STAND_IN_WARM" in os.environ

    def prepare(self, model):
        reach_stage("prepare")

    async def train(self, training, adapter):
        reach_stage("train")
        for step in range(training.settings.steps):
            rollouts = [await training.play(item, StandInModel(50)) for item in training.tasks(step)]
            training.report(step, rollouts, tokens=10)
        reach_stage("save")
        adapter.mkdir()
        skill = base_skill(training.model) + SKILL_PER_STEP * training.settings.steps
        (adapter / "skill").write_text(str(skill))


class Evaluator(tw.Evaluator):
    """Serves a stand-in model that has the adapter's skill, or the base model's skill if there is no adapter."""

    name = "stand_in"
    stays_warm = Trainer.stays_warm

    @contextlib.asynccontextmanager
    async def serve(self, model, adapter, limits):
        print("loading the weights")
        reach_stage("evaluate" if adapter else "baseline")
        skill = int((adapter / "skill").read_text()) if adapter else base_skill(model)
        hardware = os.environ.get("STAND_IN_HARDWARE", "abacus")
        yield tw.Serving(lambda: StandInModel(skill), concurrency=16, hardware=hardware)


class Simulator(tw.Provider):
    """Finishes every request at once. An untrained model scores 0.25, and a trained model scores 0.75."""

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
    """Runs two episodes of the search agent in each step, and learns nothing."""

    name = "repeater"

    def episodes_per_step(self):
        return 2

    async def train(self, engine):
        task = engine.run.tasks[0]
        for step in range(len(engine.run.steps), engine.run.total_steps):
            policies = [engine.policy(task, 2 * step + i, agent="search") for i in range(2)]
            episodes = await asyncio.gather(*(engine.run_episode(task, policy, step) for policy in policies))
            engine.run.record_step(episodes)


class LearningRate(tw.RewardTerm):
    """the job's learning rate, which the stand-in trainer's scores do not depend on."""

    name = "learning_rate"

    def score(self, record):
        return record.settings.learning_rate if record.settings else 0.0


class Script:
    """An agent that plays the given turns in order, and afterwards replies without calling a tool.

    A turn is a `tw.Turn`, a tool call in the form (name, arguments), or an exception to raise. Each turn costs `usd`.
    """

    def __init__(self, *turns, workspace="starter", usd=0.0):
        self.profile = tw.Profile(name="script", scripted=True, workspace=workspace)
        self.turns = list(turns)
        self.usd = usd
        self.messages = []
        """The conversation that the agent was last shown."""

    async def act(self, messages, tools):
        self.messages = messages
        tw.charge(10, 1, self.usd)
        turn = self.turns.pop(0) if self.turns else tw.Turn("Hmm.")
        if isinstance(turn, Exception):
            raise turn
        if isinstance(turn, tuple):
            return tw.Turn(calls=(tw.ToolCall(*turn),))
        return turn

    @property
    def replies(self):
        """The tools' replies that the agent has been shown."""
        return [message["content"] for message in self.messages if message["role"] == "tool"]


SUBMIT = ("submit_job", {})


def edit(old, new, path="job.toml"):
    """Return a turn for `Script` that replaces text in a file of the workspace."""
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
