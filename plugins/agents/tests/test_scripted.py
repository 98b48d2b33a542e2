"""The scripted agents `reference` and `search`."""

import tomllib

import pytest

from lab import TASK
from trainwright import testing
from trainwright_agents import ReferenceAgent, SearchAgent
from trainwright_agents.experiments import hill_climb


class TestReference(testing.AgentSuite):
    plugin = ReferenceAgent


class TestSearch(testing.AgentSuite):
    plugin = SearchAgent


async def run_search(lab, seed, *overrides):
    async with lab.engine("provider.type=simulator", "agent.type=search", *overrides) as engine:
        return await engine.run_episode(engine.task(), engine.policy(engine.task(), seed), 0)


async def test_search_makes_valid_varied_jobs_that_are_reproducible_from_the_seed(lab):
    (lab.folder / "task.toml").write_text(TASK.replace("}]", '}, { name = "strong", dialect = "compact" }]'))
    episodes = [await run_search(lab, seed) for seed in range(8)]
    for episode in episodes:
        assert (episode.status, episode.attempts, episode.agent.scripted) == ("completed", 1, True)
    for setting in ("base_model", "learning_rate", "temperature", "rubric"):
        assert len({str(getattr(episode.settings, setting)) for episode in episodes}) > 1
    assert (await run_search(lab, 3)).job_hash == episodes[3].job_hash


async def test_search_respects_the_task_limits_and_works_in_a_blank_workspace(lab):
    (lab.folder / "task.toml").write_text(TASK + "[limits]\nmax_learning_rate = 5e-5\nmax_batch_size = 12\n")
    episode = await run_search(lab, 0, "episode.workspace=blank")
    assert (episode.attempts, episode.settings.learning_rate, episode.settings.batch_size) == (1, 3e-5, 8)


@pytest.mark.parametrize("level", ["tiny", "small", "standard", "hard"])
@pytest.mark.parametrize("agent", ["reference", "search"])
async def test_the_scripted_agents_write_a_valid_job_at_every_level(lab, agent, level):
    async with lab.engine() as engine:
        task = engine.task(f"calc_chain:{level}")
        assert await engine.rehearse(task, engine.policy(task, 0, agent=agent))


def test_the_reference_agents_experiments_vary_the_last_stage_of_a_job(lab):
    lab.allow(max_jobs=2)
    script = hill_climb(lab.engine().task(), '[[stage]]\nmethod = "sft"\nlearning_rate = 0.003\n')
    first = next(script)
    script.send("ok")
    second = script.send('{"experiment": 1}')
    jobs = [tomllib.loads(call.arguments["content"]) for call in (first, second)]
    assert [job["learning_rate"] for job in jobs] == [0.003, 0.001]
    assert [job["stage"] for job in jobs] == [[{"method": "sft"}]] * 2
