"""An agent that calls the tools by itself works under the limits of the chat loop."""

import asyncio
from pathlib import Path

import pytest

import trainwright as tw

STARTER = ("episode.workspace=starter", "provider.type=simulator")


class Program:
    """An external agent whose work is a function of `call`."""

    def __init__(self, work, *, detached=False):
        self.profile = tw.Profile(name="program", external=True, detached=detached)
        self._work = work

    async def play(self, session, call):
        await self._work(call)
        return "left"


async def test_each_call_is_a_turn_even_if_all_are_made_at_once(lab):
    async def work(call):
        await asyncio.gather(*(call("write_file", {"path": f"{number}.txt", "content": ""}) for number in range(5)))

    episode = await lab.episode(Program(work), *STARTER, "episode.max_turns=3")
    assert (episode.turns, episode.stop_reason, episode.status) == (3, "max_turns", "no_submission")
    assert sorted(path.name for path in Path(episode.path).glob("workspace/*.txt")) == ["0.txt", "1.txt", "2.txt"]


async def test_parallel_edits_take_effect_in_order_and_only_one_submission_counts(lab):
    async def work(call):
        calls = [call("write_file", {"path": "notes.txt", "content": "0"})]
        calls += [call("edit_file", {"path": "notes.txt", "old": str(n), "new": str(n + 1)}) for n in range(20)]
        await asyncio.gather(*calls, call("submit_job", {}), call("submit_job", {}))

    episode = await lab.episode(Program(work), *STARTER)
    assert (episode.status, episode.stop_reason, episode.attempts, episode.cost_usd) == (
        "completed",
        "submitted",
        1,
        None,
    )
    assert Path(episode.path, "workspace/notes.txt").read_text() == "20"


async def test_a_submission_counts_even_if_the_program_leaves_before_the_reply(lab):
    async def work(call):
        submitting = asyncio.create_task(call("submit_job", {}))
        await asyncio.sleep(0)
        submitting.cancel()

    assert (await lab.episode(Program(work, detached=True), *STARTER)).status == "completed"


async def test_the_attempts_and_the_time_are_limited(lab):
    async def submit_for_ever(call):
        while True:
            await call("submit_job", {})
            await asyncio.sleep(0)

    refused = await lab.episode(Program(submit_for_ever), "provider.type=simulator", "episode.max_attempts=2")
    assert (refused.status, refused.stop_reason, refused.attempts) == ("invalid", "max_attempts", 2)
    late = await lab.episode(Program(lambda _: asyncio.Event().wait()), *STARTER, "episode.max_seconds=0.01")
    assert (late.status, late.stop_reason) == ("no_submission", "time_limit")


async def test_a_job_is_stored_before_the_agent_is_told_that_it_was_accepted(lab):
    async with lab.engine(*STARTER) as engine, engine.open_episode(engine.task()) as session:
        await session.call("submit_job")
        stored = engine.episode("latest")
        assert (stored.stop_reason, engine.recipe(stored).job.hash) == ("submitted", stored.job_hash)


async def test_a_worker_finishes_a_detached_episode_that_stopped_before_its_job_was_queued(lab):
    async def submit_and_crash(call):
        try:
            await call("submit_job", {})
        finally:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        await lab.episode(Program(submit_and_crash, detached=True), *STARTER)
    async with lab.engine() as other_providers_worker:
        assert await other_providers_worker.work(once=True) == 0
    async with lab.engine("provider.type=simulator") as engine:
        assert engine.episode("latest").reward is None
        assert await engine.work(once=True) == 1
        assert engine.episode("latest").status == "completed"
