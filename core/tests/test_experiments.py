import asyncio
import contextlib
import json
from pathlib import Path

import pytest

import trainwright as tw
from controlled_provider import ControlledJobs as Puppet
from lab import wait_until
from stand_ins import SUBMIT, Script, edit
from trainwright.store.home import Home

RUN, RESULTS = ("run_experiment", {}), ("get_results", {})
MOCK = "provider={type='mock', speed=100000}"
A_STEP = 32 * 512
"""The most tokens that a step of the starter can train on."""


def steps(old, new):
    return edit(f"steps = {old}", f"steps = {new}")


def choose(number):
    return ("submit_job", {"experiment": number})


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


async def on_puppet(lab, policy, *overrides, jobs=None):
    async with lab.engine("provider.type=puppet", *overrides, registry=tw.Registry([jobs or Puppet()])) as engine:
        return await engine.run_episode(engine.task(), policy, 0)


async def test_only_the_choice_is_scored_on_hidden_items_and_it_is_not_trained_again(lab):
    lab.allow(max_jobs=3)
    agent = Script(steps(8, 2), RUN, steps(2, 5), RUN, RESULTS, steps(5, 1), RUN, RESULTS, RUN, choose(2))
    episode = await lab.episode(agent, "reward.weights={job_quality=1, compute_used=-1}")
    assert (episode.status, episode.chosen, episode.attempts, episode.settings.steps) == ("completed", 2, 1, 5)
    assert (len(lab.arrivals("train")), len(lab.arrivals("evaluate"))) == (3, 4)
    assert [path.parent for path in lab.home.glob("episodes/**/hidden_eval.jsonl")] == [Path(episode.path)]
    assert Path(episode.path, "adapter/skill").read_text() == "40" and episode.result.trained.tokens == 50

    first, second = json.loads(agent.replies[4])["results"]
    dev = lines(Path(episode.path, "experiments/2/dev_eval.jsonl"))
    hidden = lines(Path(episode.path, "hidden_eval.jsonl"))
    assert len(dev) == len(hidden) == 64 and second["dev_score"] == round(sum(row["score"] for row in dev) / 64, 3)
    assert (list(first["training_reward_by_step"]), len(first["failed_dev_items"])) == (["1", "2"], 3)
    assert not [row for row in hidden if row["item"]["prompt"] in json.dumps(agent.messages)]
    assert agent.replies[-1] == "error: this job is experiment 3: change something first"
    assert episode.terms["compute_used"] == 80 / (3 * 32 * 64 * 512)

    (lab.folder / "task.toml").write_text((lab.folder / "task.toml").read_text().replace("max_jobs = 3", ""))
    plain = await lab.episode(Script(steps(8, 5), SUBMIT))
    assert plain.result.scores == episode.result.scores
    assert plain.result.trained.overlap == episode.result.trained.overlap


async def test_with_one_job_the_agent_hears_nothing_of_experiments(lab):
    agent = Script(RUN, choose(1), SUBMIT)
    episode = await on_puppet(lab, agent)
    assert "there is no tool run_experiment" in agent.replies[0] and "no parameter 'experiment'" in agent.replies[1]
    assert "xperiment" not in agent.messages[1]["content"] and "## Compute" not in agent.messages[1]["content"]
    assert (episode.status, episode.experiments) == ("completed", ())


async def test_jobs_and_tokens_are_limited_and_the_agent_sees_what_is_left(lab):
    lab.allow(max_jobs=2, compute_tokens=8 * A_STEP)
    agent = Script(
        RUN, steps(4, 5), RUN, steps(5, 9), RUN, steps(9, 3), RUN, steps(3, 1), RUN, SUBMIT, choose(7), choose(1)
    )
    episode = await on_puppet(lab, agent)
    assert f"train on {8 * A_STEP} tokens" in agent.messages[1]["content"]
    started, _, dear, _, beyond, _, last, _, third, fourth, unknown = agent.replies
    assert json.loads(started) == {"experiment": 1, "jobs_left": 1, "tokens_left": 4 * A_STEP}
    assert f"{5 * A_STEP} tokens, and {4 * A_STEP} are left" in dear and "the compute budget is" in beyond
    assert json.loads(last) == {"experiment": 2, "jobs_left": 0, "tokens_left": A_STEP}
    assert "all 2 jobs are used" in third and third == fourth and "no experiment 7" in unknown
    assert (episode.status, episode.attempts) == ("completed", 1)


async def test_submitting_cancels_the_experiments_that_still_run_and_charges_them_in_full(lab):
    lab.allow(max_jobs=3)
    jobs = Puppet()
    jobs.holds = lambda _, bundle: bundle.job.settings.steps == 8 or len(jobs.started) < 2
    episode = await on_puppet(lab, Script(RUN, steps(8, 2), RUN, SUBMIT), jobs=jobs)
    assert (episode.chosen, episode.experiments[0].result) == (2, None)
    assert jobs.cancelled == [next(iter(jobs.started))] and episode.compute_tokens >= 8 * A_STEP


async def test_an_experiment_that_a_machine_lost_is_given_back_and_never_costs_the_agent(lab):
    lab.allow(max_jobs=2)
    jobs = Puppet()
    jobs.breaks = lambda number, _: number == 0
    agent = Script(RUN, RESULTS, choose(1))
    episode = await on_puppet(lab, agent, jobs=jobs)
    assert json.loads(agent.replies[1])["jobs_left"] == 2 and "not your doing" in agent.replies[2]
    assert (episode.status, episode.reward, episode.compute_tokens) == ("infra_failed", None, 0)


async def test_a_failed_experiment_is_the_agents_and_is_not_scored(lab):
    lab.allow(max_jobs=2)
    lab.fail("train", "nan")
    agent = Script(RUN, RESULTS, choose(1))
    episode = await lab.episode(agent)
    assert json.loads(agent.replies[1])["results"] == [{"experiment": 1, "error": "the loss is NaN"}]
    assert (episode.status, episode.compute_tokens, lab.arrivals("evaluate")) == ("job_failed", 8 * A_STEP, [])


@pytest.mark.parametrize("submit_best, status", [("false", "no_submission"), ("true", "completed")])
async def test_an_agent_that_never_answers_gets_its_best_experiment_only_if_that_is_set(lab, submit_best, status):
    lab.allow(max_jobs=2)
    agent = Script(RUN, edit("1e-05", "0.0003"), RUN)
    episode = await on_puppet(lab, agent, f"episode.submit_best={submit_best}")
    assert (episode.status, episode.chosen) == (status, 2 if status == "completed" else None)


@pytest.mark.slow
def test_after_a_kill_no_finished_experiment_is_trained_again(lab):
    lab.allow(max_jobs=3)
    lab.hold("evaluate")
    killed = lab.spawn("run")
    wait_until(lambda: lab.arrivals("evaluate"))
    lab.hold("train")
    lab.release("evaluate")
    with contextlib.closing(Home(lab.home)) as home:
        wait_until(lambda: len(lab.arrivals("train")) == 2 and home.episodes.matching()[0].experiments[0].result)
    killed.kill()
    killed.wait()
    (shown,) = lab.json("runs")
    assert shown["status"] == "unfinished" and shown["experiments"][0]["dev_score"] > 0
    lab.release("train")
    resumed = lab.json("run", "--resume")
    assert (resumed["id"], resumed["status"], len(lab.arrivals("train"))) == (shown["id"], "completed", 3)
    assert resumed["experiments"][0] == shown["experiments"][0]


async def test_a_resumed_agent_is_not_asked_or_paid_for_its_earlier_turns(lab):
    lab.allow(max_jobs=2)
    before, after = (
        Script(steps(8, 3), RUN, RESULTS, tw.InfrastructureFault("down"), usd=0.1),
        Script(choose(1), usd=0.1),
    )
    before.profile = after.profile = tw.Profile(name="a model", workspace="starter")
    jobs = Puppet()
    failed = await on_puppet(lab, before, jobs=jobs)
    async with lab.engine("provider.type=puppet", registry=tw.Registry([jobs])) as engine:
        with pytest.raises(tw.TrainwrightError, match="was played by a model"):
            await engine.resume_episode(failed.id)
        episode = await engine.resume_episode(failed.id, after)
    assert (episode.status, episode.turns, episode.cost_usd) == ("completed", 4, pytest.approx(0.5))
    assert after.messages == before.messages == lines(Path(episode.path, "trajectory.jsonl"))[:-2]


async def test_experiments_at_once_on_pods_stay_within_the_episodes_dollars_and_the_choice_is_still_scored(lab):
    lab.allow(max_jobs=4)
    agent = Script(RUN, steps(8, 7), RUN, steps(7, 6), RUN, steps(6, 5), RUN, RESULTS, choose(1))
    quick = "provider={type='mock', speed=100000, job_minutes=[10, 10], stragglers=0, ladder=[{gpu='NVIDIA A40'}]}"
    free = await lab.episode(Script(RUN, choose(1)), quick, "home=free")
    cap = 2.5 * free.cost_usd
    async with lab.engine(quick, f"budget.episode_usd={cap}") as engine:
        episode = await engine.run_episode(engine.task(), agent, 0)
        paid = [
            entry["usd"] for entry in engine.home.ledger.entries() if entry["kind"] == "pod_job" and entry["episode"]
        ]
    faults = [experiment.result.fault and experiment.result.fault.kind for experiment in episode.experiments]
    assert episode.status == "completed" and faults == [None, None, "episode_budget", "episode_budget"]
    assert sum(paid[:-1]) <= 1.05 * cap


@pytest.mark.parametrize("agent", ["reference", "search"])
async def test_scripted_agents_choose_by_dev_score_and_can_be_rehearsed(lab, agent):
    lab.allow(max_jobs=3)
    async with lab.engine(MOCK, f"agent.type={agent}") as engine:
        task = engine.task()
        rehearsed, episode = await asyncio.gather(
            engine.rehearse(task, engine.policy(task, 0)), engine.run_episode(task, engine.policy(task, 0), 0)
        )
    scores = [experiment.result.mean for experiment in episode.experiments]
    assert rehearsed and len(scores) == 3 and scores[episode.chosen - 1] == max(scores) > min(scores)
