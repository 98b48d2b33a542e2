"""A program that trains asynchronously with a paid agent on the mock provider, at the pace that a test sets.

Each group is begun one step before the step that trains on it. A test controls the run by creating files in the
folder `signals`: `step-N` lets step N end, `straggler` lets the one slow episode go on, and `kill` makes the program
kill itself with SIGKILL as soon as it has a pod. The program resumes the run that its argument names, if it has one.
"""

import asyncio
import os
import signal
import sys
from pathlib import Path

import trainwright as tw
from stand_ins import SUBMIT, Script, edit

SIGNALS = Path("signals")
USD_A_TURN = 0.01
SETTINGS = [
    "outer.type=asynchronous",
    "outer.steps=50",
    "provider={type='mock', speed=100000, max_pods=2, stragglers=0}",
    "budget={run_usd=5000, total_usd=9000}",
]


async def wait_for_signal(name):
    while not (SIGNALS / name).exists():
        await asyncio.sleep(0.02)


def write_notes(name):
    """Return a turn that writes a file, which is long enough for the viewer to put it in a section that is closed."""
    return ("write_file", {"path": name, "content": f"The notes in {name}\n" + "More notes.\n" * 100})


class Straggler(Script):
    """Writes one file and waits. It then writes another, whose name sorts before every other file's."""

    def __init__(self):
        super().__init__(write_notes("z.txt"), write_notes("a.txt"), SUBMIT, usd=USD_A_TURN)

    async def act(self, messages, tools):
        if len(self.turns) == 2:
            await wait_for_signal("straggler")
        return await super().act(messages, tools)


class AsynchronousTrainer(tw.OuterTrainer):
    name = "asynchronous"

    async def train(self, engine):
        run = engine.run
        task = run.tasks[0]

        def begin_group(step):
            agents = [Script(edit("steps = 8", f"steps = {steps}"), SUBMIT, usd=USD_A_TURN) for steps in (2, 6)]
            return asyncio.gather(*(engine.run_episode(task, agent, step) for agent in agents))

        async with asyncio.TaskGroup() as background:
            background.create_task(self.die_with_a_pod(engine))
            if not run.steps:
                background.create_task(engine.run_episode(task, Straggler(), 0))
            upcoming = begin_group(len(run.steps) + 1)
            for step in range(len(run.steps) + 1, run.total_steps + 1):
                episodes = await upcoming
                await wait_for_signal(f"step-{step}")
                upcoming = begin_group(step + 1)
                await asyncio.sleep(0)  # The next group begins with the weights from before this step.
                group = tw.Group(episode_ids=tuple(episode.id for episode in episodes), staleness=min(1, step - 1))
                run.record_step(episodes, groups=[group])

    async def die_with_a_pod(self, engine):
        await wait_for_signal("kill")
        (SIGNALS / "kill").unlink()
        episode = asyncio.create_task(engine.run_episode(engine.run.tasks[0], Script(SUBMIT), os.getpid()))
        with tw.Archive(engine.home.path) as archive:
            while not episode.done():
                if any(pod["state"] == "job" and pod["has_worker"] for pod in archive.pods()):
                    os.kill(os.getpid(), signal.SIGKILL)
                await asyncio.sleep(0)
        raise AssertionError("the episode ended before a pod was seen working on it")


@tw.hookimpl
def register_outer_trainers(register):
    register(AsynchronousTrainer)


async def train(resume=None):
    settings = tw.load_settings(overrides=SETTINGS)
    async with tw.Engine(settings, registry=tw.Registry([sys.modules[__name__]])) as engine:
        await engine.train(resume)


if __name__ == "__main__":
    asyncio.run(train(*sys.argv[1:]))
