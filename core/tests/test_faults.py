"""Which failures count against the agent and which are retried. The jobs run in the real runner's process."""

import pytest

from lab import TASK
from stand_ins import SUBMIT, Script, edit


@pytest.mark.parametrize(
    "stage, faults, status, attempts",
    [
        ("train", ["nan"], "job_failed", 1),
        ("train", ["kill"], "completed", 2),
        ("train", ["kill", "kill"], "job_failed", 2),
        ("train", ["kill", "infra"], "completed", 3),
        ("train", ["infra"], "completed", 2),
        ("train", ["infra", "disk"], "infra_failed", 2),
        ("train", ["term", "term"], "infra_failed", 2),
        ("prepare", ["kill", "kill"], "infra_failed", 2),
        ("evaluate", ["kill", "kill"], "infra_failed", 2),
        ("baseline", ["infra", "infra"], "infra_failed", 2),
    ],
)
async def test_only_the_jobs_own_faults_count_against_the_agent(lab, stage, faults, status, attempts):
    lab.fail(stage, *faults)
    episode = await lab.episode(Script(SUBMIT))
    assert (episode.status, len(lab.arrivals(stage))) == (status, attempts)
    if status != "completed":
        # A job that failed by its own fault keeps the reward for passing validation. Any other failure has no reward.
        reward = 0.35 if status == "job_failed" else None
        assert (episode.reward, episode.post) == (reward, None)
        assert episode.error


async def test_a_job_that_met_an_infrastructure_fault_runs_again_for_the_next_episode(lab):
    lab.fail("train", "infra", "infra")
    await lab.episode(Script(SUBMIT))
    again = await lab.episode(Script(SUBMIT))
    assert (again.status, again.cached) == ("completed", False)


async def test_nothing_is_spent_on_an_agent_when_there_is_no_baseline(lab):
    lab.fail("baseline", "infra", "infra")
    episode = await lab.episode(Script(SUBMIT, usd=1.0))
    assert episode.cost_usd == 0


async def test_an_environment_that_raises_only_in_training_fails_its_job_and_names_the_line(lab):
    # The assertion fails only at a progress of 4/7, which the fifth of eight steps has and validation never tries.
    late = "def make_task(rng, progress):\n    assert not 0.5 < progress < 0.6 or 7 * progress % 1 > 1e-9, 'late'"
    episode = await lab.episode(Script(edit("def make_task(rng):", late, "environment.py"), SUBMIT))
    assert episode.status == "job_failed"
    assert episode.error.startswith("environment.py:")
    assert episode.error.endswith("AssertionError: late")


async def test_an_exception_in_a_tool_is_counted_and_the_job_goes_on(lab):
    failing_tool = "assert not expression.isdigit()\n    result = evaluate(expression)"
    agent = Script(edit("result = evaluate(expression)", failing_tool, "environment.py"), SUBMIT)
    episode = await lab.episode(agent)
    # Each of the 8 steps has 4 rollouts, in which the stand-in model calls the tool with a plain number.
    assert (episode.status, episode.result.trained.tool_errors) == ("completed", 8 * 4)


async def test_the_time_limit_ends_a_trainer_that_hangs(lab):
    (lab.folder / "task.toml").write_text(TASK + "[limits]\ntrain_seconds = 0.5\n")
    lab.hold("train")
    episode = await lab.episode(Script(SUBMIT))
    assert (episode.status, episode.error) == ("job_failed", "training ran past its limit of 0.5 s")
