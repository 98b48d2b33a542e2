"""Tests evaluate, compare, controls, noise and rescore through the command line."""

import contextlib
import json
import sqlite3
import statistics
from pathlib import Path

import pytest

import trainwright as tw
from trainwright import testing
from trainwright_evidence.commands import COMMANDS
from trainwright_evidence.control_jobs import control_jobs_for, controls
from trainwright_evidence.tasks import load_tasks

MOCK = ("--set", "provider={type='mock', speed=1000000}")


class TestCommands(testing.CommandSuite):
    @pytest.fixture(autouse=True, params=COMMANDS, ids=lambda command: command.name)
    def each_command(self, request):
        self.plugin = request.param


def test_an_agent_is_scored_on_the_test_split_with_intervals(lab):
    result = lab.json("evaluate", "search", "--task", "task.toml", "--task", "triage", "--episodes", 3, *MOCK)
    episodes = [lab.json("show", id) for id in result["episode_ids"]]
    assert {(episode["split"], episode["run"]) for episode in episodes} == {("test", None)}
    assert len({episode["seed"] for episode in episodes}) == 6
    for metric in ("reward", "post", "uplift"):
        low, high = result[metric]["interval"]
        assert result[metric]["mean"] == pytest.approx(statistics.fmean(episode[metric] for episode in episodes))
        assert low < result[metric]["mean"] < high
    step_limits = [(task["task"], task["max_job_steps"]) for task in result["tasks"]]
    assert step_limits == [("calc_chain:tiny", 32), ("triage:tiny", 32)]
    assert (result["simulated"], result["scripted"], result["completion_rate"]["mean"]) == (True, True, 1)


@pytest.mark.slow
def test_two_agents_are_compared_on_paired_episodes(lab):
    weak_search = ("--set", "agent={type='search', learning_rates=[1e-5]}")
    options = (*weak_search, "--episodes", 3, "--training-seed", 7, *MOCK)
    result = lab.json("compare", "search", "reference", *options)
    gain = result["difference"]["reward"]
    assert gain["mean"] == pytest.approx(result["second"]["reward"]["mean"] - result["first"]["reward"]["mean"])
    assert gain["mean"] > 0 > gain["interval"][0], "three pairs cannot rule out failures"
    assert result["second"]["distinct_jobs"] == 1

    with_itself = lab.json("compare", "search", "search", *options)
    assert with_itself["difference"]["reward"]["mean"] == 0
    more = lab.json("compare", "search", "reference", *options, "--episodes", 48)
    assert more["difference"]["post"]["interval"][0] > 0

    _, printed, _ = lab.cli("compare", "search", "reference", *options)
    assert "(scripted) (simulated)" in printed
    assert "seed 7, so the intervals do not cover" in printed
    assert "reference minus search" in printed


@pytest.mark.parametrize(
    "arguments, code, message",
    [
        (("evaluate", "run-9"), 1, "is not a home"),
        (("compare", "reference", "nobody"), 1, "is not a home"),
        (("evaluate", "search:large"), 2, "has no model"),
        (("evaluate", "search", "--episodes", 1), 2, "not in the range"),
        (("evaluate", "search", "--task", "triage", "--task", "triage"), 2, "one at a time"),
        (("evaluate", "search", *MOCK, "--set", "budget.total_usd=0.001"), 1, "budget.total_usd"),
        (("noise", "--agent", "reference", "--jobs", 2, "--provider", "simulator"), 1, "wrote 1 different jobs"),
        (("evaluate", "search", "--task", "none/*.toml"), 2, "no task file matches none/*.toml"),
        (("rescore", "latest"), 1, "is not a home"),
    ],
)
def test_a_request_that_cannot_be_measured_is_refused_without_training(lab, arguments, code, message):
    assert message in lab.json(*arguments, code=code)["error"]
    assert not lab.arrivals("train")


@pytest.mark.slow
def test_a_pattern_names_every_task_file_that_it_matches(tmp_path):
    for family in ("triage", "calc_chain"):
        (tmp_path / f"{family}.task.toml").write_text(f'family = "{family}"')
    tasks = load_tasks(tw.Engine(tw.Settings(home=tmp_path / "home")), [f"{tmp_path}/*.task.toml", "unit_ladder"])
    assert [task.family for task in tasks] == ["calc_chain", "triage", "unit_ladder"]


def test_each_control_is_the_reference_job_with_one_thing_changed(lab):
    jobs = {job["job"]: job for job in lab.json("controls")["jobs"]}
    assert list(jobs) == ["reference", "starter", "no_training", "random_reward", "format_only"]
    assert {job["status"] for job in jobs.values()} == {"completed"}
    folders = {name: Path(lab.json("show", job["id"])["path"]) for name, job in jobs.items()}

    def settings(name):
        return json.loads((folders[name] / "recipe.json").read_text())["job"]["settings"]

    def rubric_by_step(name):
        return [step["rubric"] for step in tw.read_json_lines(folders[name] / "metrics.jsonl")]

    assert settings("no_training")["learning_rate"] == 0
    assert settings("random_reward") == settings("format_only") == {**settings("reference"), "rubric": {}}
    # The stand-in model is right only half of the time, but its answers always have the right form.
    assert rubric_by_step("format_only") == [{"control": 1.0}] * 12
    assert 0.3 < statistics.fmean(rubric["control"] for rubric in rubric_by_step("random_reward")) < 0.7
    assert jobs["starter"]["reference_lead"] == pytest.approx(jobs["reference"]["post"] - jobs["starter"]["post"])

    _, printed, _ = lab.cli("controls")
    assert "random reward" in printed
    assert len(lab.arrivals("train")) == 5, "the second command should reuse the jobs"


def test_the_controls_also_override_the_stages_of_a_reference_job():
    stage = tw.StoredStage(method="grpo", steps=4, batch_size=8, learning_rate=0.001, rubric={"correct": 1.0})
    settings = tw.JobSettings(base_model="small", stage=(stage, stage))
    reference = tw.Job.freeze({"environment.py": ""}, settings)
    jobs = control_jobs_for(reference, reference, tw.Registry().get("environment", "python")())
    assert [(stage.steps, stage.learning_rate) for stage in jobs["no_training"].settings.stages] == [(1, 0)]
    assert [stage.rubric for stage in jobs["random_reward"].settings.stages] == [{}, {}]


@pytest.mark.parametrize(
    ("methods", "control_methods"),
    [(["sft", "grpo"], {"random_reward": ["grpo"], "format_only": ["grpo"]}), (["sft"], {})],
)
async def test_a_reward_is_never_replaced_in_a_supervised_job_which_would_ignore_it(tmp_path, methods, control_methods):
    settings = tw.Settings(home=tmp_path, provider={"type": "mock", "speed": 1_000_000})
    task_file = tmp_path / "task.json"
    task_file.write_text(json.dumps({"family": "meeting_slot", "methods": methods}))
    async with tw.Engine(settings) as engine:
        results = await controls(engine, engine.task(str(task_file)))
    assert {job["status"] for job in results["jobs"]} == {"completed"}
    used = {}
    for job in results["jobs"]:
        recipe = json.loads((tmp_path / "episodes" / job["id"] / "recipe.json").read_text())
        used[job["job"]] = [stage.method for stage in tw.JobSettings(**recipe["job"]["settings"]).stages]
    assert used.pop("reference") == ["sft"]
    del used["starter"], used["no_training"]
    assert used == control_methods


def test_noise_trains_each_job_with_each_seed(lab):
    command = ("noise", "--jobs", 4, "--seeds", 3, *MOCK)
    result = lab.json(*command)
    assert len({job["job_hash"] for job in result["jobs"]}) == 4
    seed_lists = {tuple(lab.json("show", id)["seed"] for id in job["ids"]) for job in result["jobs"]}
    assert [len(set(seeds)) for seeds in seed_lists] == [3], "all jobs should have the same three seeds"
    assert sum(result["share"].values()) == pytest.approx(1)
    assert result["variance"]["eval_sampling"] > 0
    _, printed, _ = lab.cli(*command)
    assert "Ranks within a group" in printed


def test_rescore_lists_the_advantages_that_change_sign_and_writes_nothing(lab):
    run = lab.json("train", "--outer", "repeater", "--steps", 3, *MOCK)

    def stored_state():
        with contextlib.closing(sqlite3.connect(lab.home / "trainwright.db")) as database:
            return list(database.iterdump()), {path: path.read_bytes() for path in lab.home.glob("episodes/*/*.json")}

    state_before = stored_state()
    unchanged = lab.json("rescore", run["id"])
    assert [step["mean_new_reward"] for step in unchanged["steps"]] == [step["mean_reward"] for step in run["steps"]]
    assert not any(episode["sign_changed"] for episode in unchanged["episodes"])

    Path("negated.toml").write_text("[reward.weights]\nvalidation = -0.35\njob_quality = -0.6\ntrain_speed = -0.05")
    negated = lab.json("rescore", "latest", "--config", "negated.toml")["episodes"]
    advantages = [episode["advantage"] for episode in negated]
    assert any(advantages)
    assert [episode["new_advantage"] for episode in negated] == pytest.approx([-value for value in advantages])
    assert [episode["sign_changed"] for episode in negated] == [value != 0 for value in advantages]
    _, printed, _ = lab.cli("rescore", "latest", "--config", "negated.toml")
    assert "of 6 advantages change sign" in printed
    assert stored_state() == state_before
