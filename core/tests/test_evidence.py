"""evaluate, compare, controls, noise and rescore, from the command line."""

import contextlib
import json
import sqlite3
import statistics
from pathlib import Path

import pytest

MOCK = ("--set", "provider={type='mock', speed=1000000}")


def test_an_agent_is_scored_on_the_test_split_with_intervals(lab):
    found = lab.json("evaluate", "search", "--task", "task.toml", "--task", "triage", "--episodes", 3, *MOCK)
    episodes = [lab.json("show", id) for id in found["episode_ids"]]
    assert {(e["split"], e["run"]) for e in episodes} == {("test", None)} and len({e["seed"] for e in episodes}) == 6
    for measure in ("reward", "post", "uplift"):
        low, high = found[measure]["interval"]
        assert low < found[measure]["mean"] == pytest.approx(statistics.fmean(e[measure] for e in episodes))
        assert found[measure]["mean"] < high
    assert [(row["task"], row["max_job_steps"]) for row in found["tasks"]] == [
        ("calc_chain:tiny", 32),
        ("triage:tiny", 32),
    ]
    assert (found["simulated"], found["scripted"], found["completion_rate"]["mean"]) == (True, True, 1)


def test_a_comparison_is_paired(lab):
    slow = ("--set", "agent={type='search', learning_rates=[1e-5]}", "--episodes", 3, "--training-seed", 7, *MOCK)
    found = lab.json("compare", "search", "reference", *slow)
    gain = found["difference"]["reward"]
    assert gain["mean"] == pytest.approx(found["second"]["reward"]["mean"] - found["first"]["reward"]["mean"])
    assert gain["interval"][0] > 0 and found["second"]["distinct_jobs"] == 1
    assert lab.json("compare", "search", "search", *slow)["difference"]["reward"]["interval"] == [0, 0]
    printed = lab.cli("compare", "search", "reference", *slow)[1]
    assert (
        "(scripted) (simulated)" in printed and "seed 7, whose luck" in printed and "reference less search" in printed
    )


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
        (("rescore", "latest"), 1, "is not a home"),
    ],
)
def test_what_cannot_be_measured_is_refused(lab, arguments, code, message):
    assert message in lab.json(*arguments, code=code)["error"]
    assert not lab.arrivals("train")


def test_the_controls_are_the_reference_job_with_one_thing_changed(lab):
    found = lab.json("controls")
    jobs = {job["job"]: job for job in found["jobs"]}
    assert list(jobs) == ["reference", "starter", "no_training", "random_reward", "format_only"]
    assert {job["status"] for job in jobs.values()} == {"completed"}
    folders = {name: Path(lab.json("show", job["id"])["path"]) for name, job in jobs.items()}
    settings = {
        name: json.loads((path / "recipe.json").read_text())["job"]["settings"] for name, path in folders.items()
    }
    rewards = {
        name: [json.loads(line)["rubric"] for line in (folders[name] / "metrics.jsonl").read_text().splitlines()]
        for name in ("random_reward", "format_only")
    }
    assert settings["no_training"]["learning_rate"] == 0
    assert settings["random_reward"] == settings["format_only"] == {**settings["reference"], "rubric": {}}
    assert rewards["format_only"] == [{"control": 1.0}] * 12  # The stand-in is right only half of the time.
    assert 0.3 < statistics.fmean(step["control"] for step in rewards["random_reward"]) < 0.7
    assert jobs["starter"]["reference_lead"] == pytest.approx(jobs["reference"]["post"] - jobs["starter"]["post"])
    assert "random reward" in lab.cli("controls")[1] and len(lab.arrivals("train")) == 5


def test_noise_trains_each_job_with_each_seed(lab):
    found = lab.json("noise", "--jobs", 4, "--seeds", 3, *MOCK)
    assert len({job["job_hash"] for job in found["jobs"]}) == 4
    seeds = {tuple(lab.json("show", id)["seed"] for id in job["ids"]) for job in found["jobs"]}
    assert [len(set(row)) for row in seeds] == [3]
    assert sum(found["share"].values()) == pytest.approx(1) and found["variance"]["eval_sampling"] > 0
    assert "Ranks within a group" in lab.cli("noise", "--jobs", 4, "--seeds", 3, *MOCK)[1]


def test_rescoring_shows_the_advantages_that_change_sign_and_changes_nothing(lab):
    run = lab.json("train", "--outer", "repeater", "--steps", 3, *MOCK)

    def everything():
        with contextlib.closing(sqlite3.connect(lab.home / "trainwright.db")) as database:
            return list(database.iterdump()), {path: path.read_bytes() for path in lab.home.glob("episodes/*/*.json")}

    before = everything()
    same = lab.json("rescore", run["id"])
    assert [step["mean_new_reward"] for step in same["steps"]] == [step["mean_reward"] for step in run["steps"]]
    assert not any(row["sign_changed"] for row in same["episodes"])
    Path("upside_down.toml").write_text("[reward.weights]\nvalidation = -0.35\njob_quality = -0.6\ntrain_speed = -0.05")
    turned = lab.json("rescore", "latest", "--config", "upside_down.toml")["episodes"]
    assert [row["new_advantage"] for row in turned] == pytest.approx([-row["advantage"] for row in turned])
    assert [row["sign_changed"] for row in turned] == [row["advantage"] != 0 for row in turned] != [False] * 6
    assert "of 6 advantages change sign" in lab.cli("rescore", "latest", "--config", "upside_down.toml")[1]
    assert everything() == before
