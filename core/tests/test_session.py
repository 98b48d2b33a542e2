"""`Engine.open_episode` lets any program be the agent."""

import asyncio

import pytest

import trainwright as tw
from stand_ins import SUBMIT, Script

STARTER = ("episode.workspace=starter", "provider.type=simulator")


async def test_a_session_ends_in_the_same_record_as_the_chat_loop(lab):
    async with lab.engine(*STARTER) as engine:
        async with engine.open_episode(engine.task(), 7, agent=tw.Profile(name="mine")) as session:
            assert session.instructions == await session.call("read_file", {"path": "INSTRUCTIONS.md"})
            assert [tool.name for tool in session.tools][-1] == "submit_job"
            assert (session.stop_reason, session.record.status) == (None, "unfinished")
            assert await session.call("submit_job") == "Accepted."
            assert session.stop_reason == "submitted"
        chatted = await engine.run_episode(engine.task(), Script(SUBMIT), 7)
        assert engine.episode(session.record.id) == session.record

    record = session.record
    assert (record.status, record.agent.name, record.stop_reason) == ("completed", "mine", "submitted")
    assert (record.job_hash, record.reward) == (chatted.job_hash, chatted.reward)
    assert chatted.cached


@pytest.mark.parametrize(
    ("name", "arguments", "reply"),
    [
        ("finish", {}, "error: there is no tool finish"),
        ("read_file", {}, "error: read_file needs path"),
        ("read_file", {"path": "../../trainwright.db"}, "error: '../../trainwright.db' is not a path"),
        ("write_file", {"path": "INSTRUCTIONS.md", "content": ""}, "error: INSTRUCTIONS.md is read-only"),
    ],
)
async def test_a_mistaken_call_gets_an_error_as_its_reply(lab, name, arguments, reply):
    async with lab.engine(*STARTER) as engine, engine.open_episode(engine.task()) as session:
        assert (await session.call(name, arguments)).startswith(reply)
    assert (session.record.status, session.record.reward) == ("no_submission", -0.1)


async def test_a_client_cannot_pass_the_limit_on_attempts_even_with_concurrent_calls(lab):
    async with lab.engine("provider.type=simulator", "episode.max_attempts=2") as engine:
        async with engine.open_episode(engine.task()) as session:
            replies = await asyncio.gather(*(session.call("submit_job") for _ in range(3)))
            assert sorted(reply.split()[0] for reply in replies) == ["Refused.", "Refused.", "error:"]
            assert session.stop_reason == "max_attempts"
            assert (await session.call("list_files")).startswith("error:")
            record = await session.finish()
            assert await session.finish() == record
        assert (record.status, record.attempts) == ("invalid", 2)
        with pytest.raises(tw.TrainwrightError, match="takes no more tool calls"):
            await session.call("list_files")


async def test_a_job_that_was_accepted_before_the_client_crashed_can_be_resumed(lab):
    async with lab.engine(*STARTER) as engine:
        with pytest.raises(ZeroDivisionError):
            async with engine.open_episode(engine.task()) as session:
                await session.call("submit_job")
                raise ZeroDivisionError
        stored = engine.episode("latest")
        assert (stored.status, stored.reward, stored.error) == ("unfinished", None, "ZeroDivisionError()")
        assert (await engine.resume_episode(stored.id)).status == "completed"


async def test_a_session_can_run_experiments_and_submit_one(lab):
    lab.allow(max_jobs=2)
    async with lab.engine("episode.workspace=starter") as engine, engine.open_episode(engine.task()) as session:
        await session.call("run_experiment")
        assert "dev_score" in await session.call("get_results")
        assert await session.call("submit_job", {"experiment": 1}) == "Accepted."
    assert (session.record.status, session.record.chosen) == ("completed", 1)
    assert (len(lab.arrivals("train")), len(lab.arrivals("evaluate"))) == (1, 2)


async def test_a_failed_baseline_is_raised_and_recorded(lab):
    lab.fail("baseline", "infra", "infra")
    async with lab.engine() as engine:
        with pytest.raises(tw.InfrastructureFault, match="no baseline"):
            async with engine.open_episode(engine.task()):
                pytest.fail("the agent must not be paid")
        assert engine.episode("latest").status == "infra_failed"
