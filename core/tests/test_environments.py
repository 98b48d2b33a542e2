"""An environment is an asynchronous interface, and a plugin can add another form of it."""

import asyncio
import json
import socket
from pathlib import Path

import pytest

import extensions
import trainwright as tw
from stand_ins import SUBMIT, Script
from trainwright.jobs.environments import PlainPython
from trainwright.rollout.environment import play
from trainwright.rollout.loop import Replay
from trainwright.testing import fakes

RULES = tw.Rules("", (tw.Tool("wait", ""),), "compact", 4)
ASYNC_CODE = """
import asyncio

async def make_task(rng):
    return {"prompt": "p", "answer": "2", "count": 0}

async def wait(task):
    await asyncio.gather(asyncio.sleep(0.001), asyncio.sleep(0.002))
    task["count"] += 1
    return task["count"]

async def counted(task, rollout):
    await asyncio.sleep(0)
    return task["count"]

TOOLS = [wait]
RUBRIC = [counted]
"""


@pytest.fixture
def open_code():
    opened = []

    def open_code(code):
        opened.append(PlainPython().open({"environment.py": code}, unsafe_no_sandbox=False))
        return opened[-1]

    yield open_code
    for environment in opened:
        environment.close()


def waiting(times):
    return Replay(([("wait", {})] * times, "2"), tw.Rules("", (), "compact", times + 1))


async def test_async_functions_run_in_the_sandbox_with_a_state_for_each_rollout(open_code):
    environment = open_code(ASYNC_CODE)
    item = await environment.make_task(0, 0)
    played = await asyncio.gather(*(play(environment, item, waiting(times), RULES, {}) for times in (1, 2, 3)))
    assert [scored.reward for scored in played] == [1, 2, 3]
    assert [call.result for call in played[2].rollout.calls] == ["1", "2", "3"]


async def test_an_event_loop_gives_agent_code_no_network(open_code):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        code = ASYNC_CODE.replace('task["count"] += 1', f"await asyncio.open_connection(*{listener.getsockname()})")
        scored = await play(open_code(code), {"prompt": "p", "count": 0}, waiting(1), RULES, {})
    assert "PermissionError" in str(scored.raised[0])


async def test_an_async_tool_that_never_returns_meets_the_time_limit(open_code):
    environment = open_code(ASYNC_CODE.replace('task["count"] += 1', "await asyncio.Event().wait()"))
    with pytest.raises(tw.EnvironmentFault, match="no reply within"):
        await play(environment, {"prompt": "p"}, waiting(1), RULES, {})


async def test_a_family_with_async_tools_is_trained_and_evaluated(lab):
    Path("task.toml").write_text('family = "async_boxes"\nmodels = [{ name = "weak", dialect = "compact" }]\n')
    toys = ("inner.type=toy", "evaluator.type=toy")
    async with lab.engine(*toys, registry=tw.Registry([extensions, fakes])) as engine:
        episode = await engine.run_episode(engine.task(), Script(SUBMIT), 0)
    assert episode.status == "completed", (episode.error, episode.submissions)
    assert episode.pre < 0.5 < episode.post
    assert all(line["rubric"]["progress"] == 1 for line in tw.read_json_lines(Path(episode.path, "metrics.jsonl")))


async def test_a_plugins_environment_type_is_explained_validated_and_trained_on(lab):
    lab.allow(environment='"table"')
    rows = [[f"Start with {number}. Add 1.", str(number + 1)] for number in range(20)]
    async with lab.engine(registry=tw.Registry([extensions])) as engine:
        task = engine.task()
        async with engine.open_episode(task) as session:
            assert "## items.json" in session.instructions
            assert "environment.py" not in session.instructions + await session.call("list_files")
            job_toml = task.job_toml(steps=2, batch_size=4, group_size=2)
            await session.call("write_file", {"path": "job.toml", "content": job_toml})
            assert "items.json:1: the list is empty" in await session.call("submit_job")
            await session.call("write_file", {"path": "items.json", "content": json.dumps(rows)})
            assert await session.call("submit_job") == "Accepted."
    assert session.record.status == "completed", session.record.error
    metrics = tw.read_json_lines(Path(session.record.path, "metrics.jsonl"))
    assert [line["rubric"]["calls"] for line in metrics] == [1, 1]


def test_an_unknown_environment_type_is_refused_when_the_task_is_loaded(lab):
    lab.allow(environment='"pyhton"')
    with pytest.raises(tw.ConfigError, match=r"task\.toml: unknown environment 'pyhton'; did you mean python\?"):
        lab.engine().task()
