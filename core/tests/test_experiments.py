"""Episodes in which the agent may try several jobs on the dev split before it chooses one."""

import asyncio
import contextlib
import json
from pathlib import Path

import pytest

import trainwright as tw
from controlled_provider import ControlledJobs
from lab import wait_until
from stand_ins import SUBMIT, Script, Trainer, edit

RUN = ("run_experiment", {})
GET_RESULTS = ("get_results", {})
FAST_MOCK = "provider={type='mock', speed=100000}"
CONTROLLED = f"provider.type={ControlledJobs.provider_name}"
TOKENS_PER_STEP = 32 * 512
"""The most tokens that one step of the starter job can train on: its batch size times the context length."""


def change_steps(old, new):
    return edit(f"steps = {old}", f"steps = {new}")


def choose(number):
    return ("submit_job", {"experiment": number})


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


async def controlled_episode(lab, agent, *overrides, jobs=None):
    """Run an episode on the controlled provider. Pass `jobs` to hold, break or inspect the provider's jobs."""
    registry = tw.Registry([jobs or ControlledJobs()])
    async with lab.engine(CONTROLLED, *overrides, registry=registry) as engine:
        return await engine.run_episode(engine.task(), agent, 0)


async def test_only_the_chosen_experiment_is_scored_on_hidden_items_and_it_is_not_trained_again(lab):
    lab.allow(max_jobs=3)
    agent = Script(
        *(change_steps(8, 2), RUN),
        *(change_steps(2, 5), RUN, GET_RESULTS),
        *(change_steps(5, 1), RUN, GET_RESULTS),
        RUN,
        choose(2),
    )
    episode = await lab.episode(agent, "reward.weights={job_quality=1, compute_used=-1}")
    folder = Path(episode.path)
    assert (episode.status, episode.chosen, episode.attempts, episode.settings.steps) == ("completed", 2, 1, 5)
    assert (len(lab.arrivals("train")), len(lab.arrivals("evaluate"))) == (3, 4)
    assert [path.parent for path in lab.home.glob("episodes/**/hidden_eval.jsonl")] == [folder]
    assert (folder / "adapter/skill").read_text() == "40"
    assert episode.result.trained.tokens == 50

    # The agent is told about the dev items only.
    first, second = json.loads(agent.replies[4])["results"]
    dev = read_lines(folder / "experiments/2/dev_eval.jsonl")
    hidden = read_lines(folder / "hidden_eval.jsonl")
    assert len(dev) == len(hidden) == 64
    assert second["dev_score"] == round(sum(row["score"] for row in dev) / 64, 3)
    assert (list(first["training_reward_by_step"]), len(first["failed_dev_items"])) == (["1", "2"], 3)
    assert not [row for row in hidden if row["item"]["prompt"] in json.dumps(agent.messages)]
    assert agent.replies[-1] == "error: this job is experiment 3: change something first"
    assert episode.terms["compute_used"] == 80 / (3 * 32 * 64 * 512)

    # The same job gets the same result when it is submitted without experiments.
    task_file = lab.folder / "task.toml"
    task_file.write_text(task_file.read_text().replace("max_jobs = 3", ""))
    direct = await lab.episode(Script(change_steps(8, 5), SUBMIT))
    assert direct.result.scores == episode.result.scores
    assert direct.result.trained.overlap == episode.result.trained.overlap


async def test_an_agent_that_may_run_one_job_is_not_told_about_experiments(lab):
    agent = Script(RUN, choose(1), SUBMIT)
    episode = await controlled_episode(lab, agent)
    instructions = agent.messages[1]["content"]
    assert "there is no tool run_experiment" in agent.replies[0]
    assert "no parameter 'experiment'" in agent.replies[1]
    assert "experiment" not in instructions.lower()
    assert "## Compute" not in instructions
    assert (episode.status, episode.experiments) == ("completed", ())


async def test_an_experiment_may_train_every_weight_without_lora(lab):
    class FullTrainer(Trainer):
        name = "full"
        honours = {"trainer.model.lora": None}

    class Plugin:
        @tw.hookimpl
        def register_inner_trainers(self, register):
            register(FullTrainer)

    lab.allow(max_jobs=2)
    without_lora = edit("[rubric]", '[prime_rl.trainer.model]\nlora = "None"\n[rubric]')
    agent = Script(without_lora, RUN, choose(1))
    async with lab.engine(CONTROLLED, "inner.type=full", registry=tw.Registry([ControlledJobs(), Plugin()])) as engine:
        episode = await engine.run_episode(engine.task(), agent, 0)
    assert (episode.status, episode.chosen) == ("completed", 1), agent.replies
    assert episode.settings.prime_rl["trainer.model.lora"] == "None"


async def test_jobs_and_tokens_are_limited_and_the_agent_sees_what_is_left(lab):
    lab.allow(max_jobs=2, compute_tokens=8 * TOKENS_PER_STEP)  # This budget lowers the starter job to 4 steps.
    agent = Script(
        RUN,
        *(change_steps(4, 5), RUN),
        *(change_steps(5, 9), RUN),
        *(change_steps(9, 3), RUN),
        *(change_steps(3, 1), RUN),
        SUBMIT,
        choose(7),
        choose(1),
    )
    episode = await controlled_episode(lab, agent)
    assert f"train on {8 * TOKENS_PER_STEP} tokens" in agent.messages[1]["content"]
    first, _, over_the_rest, _, over_the_budget, _, second, _, third, submission, unknown = agent.replies
    assert json.loads(first) == {"experiment": 1, "jobs_left": 1, "tokens_left": 4 * TOKENS_PER_STEP}
    assert f"{5 * TOKENS_PER_STEP} tokens, and {4 * TOKENS_PER_STEP} are left" in over_the_rest
    assert "the compute budget is" in over_the_budget
    assert json.loads(second) == {"experiment": 2, "jobs_left": 0, "tokens_left": TOKENS_PER_STEP}
    assert "all 2 jobs are used" in third
    assert submission == third
    assert "no experiment 7" in unknown
    assert (episode.status, episode.attempts) == ("completed", 1)


async def test_submitting_cancels_the_running_experiments_and_charges_them_in_full(lab):
    lab.allow(max_jobs=3)
    jobs = ControlledJobs()
    # The first experiment never ends, and the second ends once both have started.
    jobs.holds = lambda _, bundle: bundle.job.settings.steps == 8 or len(jobs.started) < 2
    episode = await controlled_episode(lab, Script(RUN, change_steps(8, 2), RUN, SUBMIT), jobs=jobs)
    first_key = next(iter(jobs.started))
    assert (episode.chosen, episode.experiments[0].result) == (2, None)
    assert jobs.cancelled == [first_key]
    assert episode.compute_tokens >= 8 * TOKENS_PER_STEP


async def test_an_experiment_lost_to_an_infrastructure_fault_costs_the_agent_nothing(lab, monkeypatch):
    monkeypatch.setattr("trainwright.scheduler.worker.RETRY_WAITS", (0,))
    lab.allow(max_jobs=2)
    jobs = ControlledJobs()
    jobs.breaks = lambda number, _: number == 0
    agent = Script(RUN, GET_RESULTS, choose(1))
    episode = await controlled_episode(lab, agent, jobs=jobs)
    assert json.loads(agent.replies[1])["jobs_left"] == 2
    assert "not your doing" in agent.replies[2]
    assert (episode.status, episode.reward, episode.compute_tokens) == ("infra_failed", None, 0)


async def test_an_experiment_that_fails_by_its_own_fault_is_charged_and_not_evaluated(lab):
    lab.allow(max_jobs=2)
    lab.fail("train", "nan")
    agent = Script(RUN, GET_RESULTS, choose(1))
    episode = await lab.episode(agent)
    assert json.loads(agent.replies[1])["results"] == [{"experiment": 1, "error": "the loss is NaN"}]
    assert (episode.status, episode.compute_tokens) == ("job_failed", 8 * TOKENS_PER_STEP)
    assert lab.arrivals("evaluate") == []


@pytest.mark.parametrize("submit_best, status, chosen", [("false", "no_submission", None), ("true", "completed", 2)])
async def test_submit_best_chooses_for_an_agent_that_never_submits(lab, submit_best, status, chosen):
    lab.allow(max_jobs=2)
    agent = Script(RUN, edit("1e-05", "0.0003"), RUN)
    episode = await controlled_episode(lab, agent, f"episode.submit_best={submit_best}")
    assert (episode.status, episode.chosen) == (status, chosen)


@pytest.mark.slow
def test_resuming_after_a_kill_does_not_train_a_finished_experiment_again(lab):
    lab.allow(max_jobs=3)
    lab.hold("evaluate")
    process = lab.spawn("run")
    wait_until(lambda: lab.arrivals("evaluate"))
    lab.hold("train")
    lab.release("evaluate")
    # The process is killed when the first experiment has its result and the second is training.
    with contextlib.closing(tw.Home(lab.home)) as home:
        wait_until(lambda: len(lab.arrivals("train")) == 2 and home.episodes.matching()[0].experiments[0].result)
    process.kill()
    process.wait()
    (interrupted,) = lab.json("runs")
    assert interrupted["status"] == "unfinished"
    assert interrupted["experiments"][0]["dev_score"] > 0

    lab.release("train")
    resumed = lab.json("run", "--resume")
    assert (resumed["id"], resumed["status"], len(lab.arrivals("train"))) == (interrupted["id"], "completed", 3)
    assert resumed["experiments"][0] == interrupted["experiments"][0]


async def test_resuming_does_not_ask_or_pay_a_model_for_its_earlier_turns(lab):
    lab.allow(max_jobs=2)
    before = Script(change_steps(8, 3), RUN, GET_RESULTS, tw.InfrastructureFault("down"), usd=0.1)
    after = Script(choose(1), usd=0.1)
    before.profile = after.profile = tw.Profile(name="a model", workspace="starter")
    jobs = ControlledJobs()
    failed = await controlled_episode(lab, before, jobs=jobs)
    async with lab.engine(CONTROLLED, registry=tw.Registry([jobs])) as engine:
        with pytest.raises(tw.TrainwrightError, match="was played by a model"):
            await engine.resume_episode(failed.id)
        episode = await engine.resume_episode(failed.id, after)
    assert (episode.status, episode.turns, episode.cost_usd) == ("completed", 4, pytest.approx(0.5))
    assert after.messages == before.messages == read_lines(Path(episode.path, "trajectory.jsonl"))[:-2]


async def test_parallel_experiments_stay_within_the_episodes_budget_and_the_choice_is_still_scored(lab):
    lab.allow(max_jobs=4)
    provider = "provider={type='mock', speed=100000, job_minutes=[10, 10], stragglers=0, ladder=[{gpu='NVIDIA A40'}]}"
    with_one_job = await lab.episode(Script(RUN, choose(1)), provider, "home=uncapped")
    cap = 2.5 * with_one_job.cost_usd
    agent = Script(
        RUN,
        *(change_steps(8, 7), RUN),
        *(change_steps(7, 6), RUN),
        *(change_steps(6, 5), RUN),
        GET_RESULTS,
        choose(1),
    )
    async with lab.engine(provider, f"budget.episode_usd={cap}") as engine:
        episode = await engine.run_episode(engine.task(), agent, 0)
        entries = engine.home.ledger.entries()
        costs = [entry["usd"] for entry in entries if entry["kind"] == "pod_job" and entry["episode"]]
    faults = [experiment.result.fault and experiment.result.fault.kind for experiment in episode.experiments]
    assert episode.status == "completed"
    assert faults == [None, None, "episode_budget", "episode_budget"]
    assert sum(costs[:-1]) <= 1.05 * cap  # The last entry is the hidden evaluation, which the cap does not stop.


@pytest.mark.parametrize("agent", ["reference", "search"])
async def test_scripted_agents_choose_by_dev_score_and_can_be_rehearsed(lab, agent):
    lab.allow(max_jobs=3)
    async with lab.engine(FAST_MOCK, f"agent.type={agent}") as engine:
        task = engine.task()
        rehearsal, episode = await asyncio.gather(
            engine.rehearse(task, engine.policy(task, 0)), engine.run_episode(task, engine.policy(task, 0), 0)
        )
    scores = [experiment.result.mean for experiment in episode.experiments]
    assert rehearsal
    assert len(scores) == 3
    assert scores[episode.chosen - 1] == max(scores) > min(scores)
