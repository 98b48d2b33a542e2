"""Plugins that each have one flaw, which a conformance test must find. Each is a sound plugin apart from that."""

import contextlib
import itertools
import random
import shutil
import types

import click

import trainwright as tw
from stand_ins import Repeater
from trainwright.testing import fakes
from trainwright_local import LocalProvider

# Task families.


def toy_with(name, **changes):
    """Return the toy family with some of its world's functions replaced."""
    world = types.SimpleNamespace(**vars(fakes.world) | changes)
    return type(name, (fakes.ToyFamily,), {"name": name, "world": world})


UsesGlobalRandomness = toy_with("unseeded", make_item=lambda level, _: fakes.world.make_item(level, random))
SolvesWrongly = toy_with("wrong", solve=lambda item: ([("peek", {})], "0"))
NeedsTooManyTurns = toy_with("slow", solve=lambda item: ([("peek", {})] * 9, item["answer"]))
ReadsTheAnswer = toy_with("cheat", solve=lambda item: ([], item["answer"]))
HasOneAnswer = toy_with("constant", make_item=lambda _, rng: {"prompt": str(rng.random()), "answer": "7"})
ShowsTheAnswer = toy_with("shown", make_item=lambda _, rng: dict.fromkeys(("prompt", "answer"), str(rng.random())))
RewardsSilence = toy_with("silent", correct=lambda item, rollout: rollout.answer is None)
AcceptsAList = toy_with("lenient", correct=lambda item, rollout: item["answer"] in (rollout.answer or ""))


class SharesItemsBetweenSplits(fakes.ToyFamily):
    name = "shared"

    def split(self, split, count):
        return [self.item("tiny", random.Random(seed)) for seed in range(count)]


class HasAnInvalidStarter(fakes.ToyFamily):
    name = "invalid"

    def starter(self, task):
        return {**super().starter(task), "environment.py": "def make_task("}


# Providers.


class RunsNothing(fakes.ToyProvider):
    name = "idle"


class LeavesTheWeightsBehind(LocalProvider):
    async def collect(self, handle, folder):
        result = await super().collect(handle, folder)
        shutil.rmtree(folder / "adapter")
        return result


class DropsInlineWeights(LocalProvider):
    async def start(self, bundle, key):
        return await super().start(bundle.model_copy(update={"adapter": {}}), key)


class DropsTheWeightsFolder(LocalProvider):
    async def start(self, bundle, key):
        return await super().start(bundle.model_copy(update={"weights_folder": None}), key)


class ForgetsItsJobs(LocalProvider):
    async def recover(self):
        return {}


class BlamesTheMachine(LocalProvider):
    async def collect(self, handle, folder):
        result = await super().collect(handle, folder)
        return tw.Result(fault=tw.Fault(kind="infrastructure", message="failed")) if result.fault else result


class NeverStopsAJob(LocalProvider):
    """Deletes a job's folder, and so no longer knows of the job. The test ends the processes in `leaked`."""

    leaked = []

    async def _kill(self, job):
        self.leaked.append(int((job.path / "pid").read_text()))


# Trainers and evaluators.


class ReportsNoSteps(fakes.ToyTrainer):
    name = "mute"

    async def train(self, training, adapter):
        adapter.mkdir()
        (adapter / "skill").write_text("75")


class HidesErrors(fakes.ToyTrainer):
    name = "hiding"

    async def train(self, training, adapter):
        try:
            await super().train(training, adapter)
        except tw.EnvironmentFault as error:
            raise tw.InfrastructureFault(str(error)) from None


class SamplesWithAFixedSeed(tw.Evaluator):
    name = "seeded"

    @contextlib.asynccontextmanager
    async def serve(self, model, adapter, limits):
        self.rng = random.Random(0)
        yield tw.Serving(lambda: self, concurrency=1, hardware="dice")

    async def act(self, messages, tools):
        return tw.Turn(f"answer({self.rng.randrange(10)})")


class SeedsEachRollout(tw.Evaluator):
    """Samples from a real model, and gives the same question the same reply every time."""

    name = "reseeded"

    @contextlib.asynccontextmanager
    async def serve(self, model, adapter, limits):
        from trainwright_torch import Runtime
        from trainwright_torch.learner import Learner
        from trainwright_torch.policy import SampledPolicy
        from trainwright_torch.sampler import Sampler

        sampler = Sampler(Learner(model, Runtime()))
        yield tw.Serving(lambda: SampledPolicy(sampler, temperature=1, max_tokens=4, context_tokens=999), 16, "dice")


class IgnoresTheAdapter(fakes.ToyEvaluator):
    name = "ignoring"

    def serve(self, model, adapter, limits):
        return super().serve(model, None, limits)


# The rest.


class DropsARung(tw.Ladder):
    name = "short"

    def order(self, rungs):
        return rungs[:1]


class RemembersEpisodes(fakes.ToyReward):
    count = itertools.count()

    def score(self, record):
        return next(self.count)


class HasNoDescription(fakes.ToyReward):
    def describe(self, *, full):
        return ""


class CountsNoTokens(tw.Agent):
    name = "uncounted"

    def policy(self, family, task, seed):
        async def act(messages, tools):
            return tw.Turn("Hmm.")

        return types.SimpleNamespace(act=act, profile=tw.Profile(name=self.name, model="large"))


class SavesNoCheckpoint(Repeater):
    name = "unsaved"


class RepeatsEpisodes(Repeater):
    name = "forgetful"

    async def train(self, engine):
        task = engine.run.tasks[0]
        await engine.run_episode(task, engine.policy(task, 0), 0)
        await super().train(engine)


HAS_NO_HELP = click.Command("mute")


@tw.hookimpl
def register_task_families(register):
    for family in (UsesGlobalRandomness, SharesItemsBetweenSplits, HasAnInvalidStarter):
        register(family)
    for family in (SolvesWrongly, NeedsTooManyTurns, HasOneAnswer, ShowsTheAnswer, RewardsSilence, AcceptsAList):
        register(family)


@tw.hookimpl
def register_inner_trainers(register):
    register(ReportsNoSteps)
    register(HidesErrors)


@tw.hookimpl
def register_evaluators(register):
    for evaluator in (SamplesWithAFixedSeed, SeedsEachRollout, IgnoresTheAdapter):
        register(evaluator)


@tw.hookimpl
def register_agents(register):
    register(CountsNoTokens)


@tw.hookimpl
def register_outer_trainers(register):
    register(SavesNoCheckpoint)
    register(RepeatsEpisodes)
