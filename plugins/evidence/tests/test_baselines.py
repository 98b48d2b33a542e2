"""Tests headroom, choices and the baselines of compare, on simulated jobs whose scores are known."""

import itertools
import statistics

import pytest

import trainwright as tw
from lab import install
from trainwright_evidence.fixed_job import choose_fixed_job, fixed_job_for
from trainwright_evidence.random_search import expected_winner, jobs_worth

CONFIG = """
[provider]
type = "known_scores"
[reward]
weights = { job_quality = 1 }
terms.job_quality.post_share = 1
[grid]
stages = ["grpo"]
steps_percents = [100]
learning_rates = [0.0001, 0.001]
ranks = [4]
rubric_weights = [0]
[outer]
type = "learner"
tasks = ["train/*.toml"]
"""
STEPS = {"calc_chain": 4, "unit_ladder": 8, "persona_hops": 8}
HIGH_RATE = "grpo, 100% of the steps, rate 0.001, rank 4, partial credit 0"


@pytest.fixture
def suite(lab):
    install(lab.site, "known-scores", "known_scores")
    (lab.folder / "trainwright.toml").write_text(CONFIG)
    (lab.folder / "train").mkdir()
    for family, steps in STEPS.items():
        task = f"family = '{family}'\neval_items = 4\n[limits]\nmax_steps = {steps}\n"
        (lab.folder / "train" / f"{family}.toml").write_text(task)
    (lab.folder / "triage.toml").write_text("family = 'triage'\neval_items = 4\n")
    return lab


def point(stages):
    return tw.Hyperparameters(stages=stages, steps_percent=100, learning_rate=0.001, rank=4, rubric_weight=0)


def test_the_headroom_is_the_gap_between_each_tasks_best_job_and_the_best_job_for_all(suite):
    result = suite.json("headroom")
    assert result["fixed_job"] == [HIGH_RATE]
    assert result["gap"] == result["gap_when_chosen"] == pytest.approx(0.5 / 3)
    assert [task["retested"] for task in result["tasks"]] == [
        {"best": 0.75, "fixed": 0.25},
        {"best": 0.75, "fixed": 0.75},
        {"best": 0.75, "fixed": 0.75},
    ]
    with tw.Archive(suite.home) as archive:
        episodes = archive.episodes()
        assert [row["split"] for row in episodes] == ["hidden"] * 6 + ["test"] * 4
        assert not {row["seed"] for row in episodes[:6]} & {row["seed"] for row in episodes[6:]}
        _, printed, _ = suite.cli("headroom")
        assert "The headroom is +0.167." in printed and "(simulated)" in printed
        assert len(archive.episodes()) == 10, "the second command should reuse the episodes"


def test_the_fixed_job_is_chosen_on_the_training_tasks_and_not_on_those_that_it_is_scored_on(suite):
    result = suite.json("compare", "best-fixed", "reader", "--task", "triage.toml", "--episodes", 2)
    assert result["fixed_job"] == [HIGH_RATE]
    assert (result["first"]["reward"]["mean"], result["difference"]["reward"]["mean"]) == (0.25, 0.5)


def test_an_agent_loses_its_advantage_if_it_is_shown_the_facts_of_other_tasks(suite):
    tasks = ("--task", "train/calc_chain.toml", "--task", "train/unit_ladder.toml", "--training-seed", 1)
    result = suite.json("compare", "reader", "reader", "--shuffle-facts", *tasks, "--episodes", 12)
    assert result["second"]["agent"] == "reader with shuffled facts"
    assert result["first"]["reward"]["mean"] == 0.75
    assert 0.35 < result["second"]["reward"]["mean"] < 0.65


def test_a_search_chooses_on_the_dev_split_and_is_scored_on_the_test_split(suite):
    options = ("--episodes", 2, "--training-seed", 1)
    misled = suite.json("compare", "best-of:2", "reader", "--task", "triage.toml", *options)
    assert misled["first"]["reward"]["mean"] == 0.25
    assert misled["search"] == {"agent": "reader", "rewards": [0.5, 0.25], "jobs": 2}
    _, printed, _ = suite.cli("compare", "reader", "best-of:3", "--task", "train/calc_chain.toml", *options)
    assert "reward              0.500  0.750  0.750" in printed
    assert "One job of reader is worth at least 3 of the search's." in printed


@pytest.mark.parametrize(
    "arguments, message",
    [
        (("compare", "reader", "best-of:0"), "give the number of jobs"),
        (("compare", "reader", "best-of:many"), "give the number of jobs"),
        (("headroom", "--task", "triage.toml"), "at least two tasks"),
        (("headroom", "--set", "grid.stages=['sft']"), "allows no point of the grid"),
        (("headroom", "--set", "grid.stages=['sft grpo']"), "grid.stages"),
    ],
)
def test_a_baseline_that_cannot_be_run_is_refused_before_any_episode(suite, arguments, message):
    assert message in suite.json(*arguments, code=2)["error"]
    assert not list(suite.home.glob("episodes/*"))


def test_the_choices_are_counted_for_each_kind_of_task_and_period_without_held_out_episodes(suite):
    task = suite.folder / "train/calc_chain.toml"
    task.write_text("methods = ['sft', 'grpo']\ndemonstration_noise = 0.8\n" + task.read_text())
    tasks = "outer.tasks=['train/calc_chain.toml', 'train/unit_ladder.toml']"
    suite.json("train", "--steps", 5, "--set", tasks, "--set", "outer.held_out=['triage.toml']")
    rows = suite.json("choices")["choices"]
    kinds = ["grpo, SmolLM2-135M-Instruct", "sft or grpo, mostly wrong demonstrations, SmolLM2-135M-Instruct"]
    assert [(row["task_kind"], row["first_step"], row["last_step"], row["episodes"]) for row in rows] == [
        (kind, *period) for kind in kinds for period in [(1, 2, 6), (3, 4, 6), (5, 5, 3)]
    ]
    early, late = rows[0], rows[2]
    assert (early["learning_rate"], early["learning_rate_share"], early["steps_percent"]) == (0.0001, 1, 50)
    assert (early["rank"], early["rubric"], early["mean_reward"]) == (4, "progress 0.5", 0.25)
    assert (late["learning_rate"], late["learning_rate_share"]) == (0.001, pytest.approx(2 / 3))
    assert "0.001 (67%)" in suite.cli("choices")[1]


def test_the_fixed_job_falls_back_only_where_its_method_is_not_allowed():
    sft, grpo = point("sft"), point("grpo")
    slow_sft = sft.model_copy(update={"learning_rate": 0.0001})
    allows_both, allows_sft = {sft: 0.9, slow_sft: 0.1, grpo: 0.6}, {sft: 0.2, slow_sft: 0.7}
    # `sft` is best where both are allowed, but it would then have to be used on the other task too.
    assert choose_fixed_job([allows_both, allows_sft]) == [grpo, slow_sft]
    assert choose_fixed_job([allows_both, allows_both, allows_sft]) == [sft]
    task = tw.Engine().task("calc_chain")
    assert fixed_job_for(task, [sft, grpo]) == grpo
    with pytest.raises(tw.ConfigError, match="allows neither"):
        fixed_job_for(task, [sft])


@pytest.mark.parametrize("jobs", [1, 2, 3, 5])
def test_the_expected_winner_is_the_mean_over_every_possible_draw(jobs):
    ranked = [0.7, 0.9, 0.4, 0.5, 0.1]
    assert expected_winner(ranked, jobs) == pytest.approx(
        statistics.fmean(draw[0] for draw in itertools.combinations(ranked, jobs))
    )


@pytest.mark.parametrize("reward, jobs", [(0.4, 0), (0.5, 1), (0.65, 2), (0.9, 4)])
def test_an_agent_is_worth_the_jobs_of_the_largest_search_that_does_no_better(reward, jobs):
    assert jobs_worth(reward, [0.5, 0.6, 0.7, 0.64]) == jobs
