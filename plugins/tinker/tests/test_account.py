"""What a run costs on Tinker, what it stores there, and what `doctor` finds. Tinker's client is a fake."""

from pathlib import Path

import pytest

from fake_tinker import FakeTinker
from toy_agent import on_tinker

SIMULATED = ("--provider", "simulator")


@pytest.fixture
def tinker(lab, toy_agent, monkeypatch):
    return FakeTinker(monkeypatch, toy_agent)


def storage_usd(lab):
    return sum(row["usd"] for row in lab.json("costs")["kinds"] if row["kind"] == "storage")


def test_storage_is_booked_once_and_old_checkpoints_can_be_deleted(lab, toy_agent, tinker):
    on_tinker(lab, toy_agent, storage_usd_per_gb_month=0.1, steps=3)
    lab.json("baselines", *SIMULATED)
    run = lab.json("train", *SIMULATED)["id"]
    tinker.stored.add("tinker://fake/left-by-a-crash")
    booked = storage_usd(lab)
    assert booked == pytest.approx(0.1 * (len(tinker.stored) - 1), rel=1e-3)
    assert lab.json("tinker-checkpoints")[0]["steps"] == [0, 1, 2, 3]
    assert storage_usd(lab) == pytest.approx(booked, rel=1e-3)

    (report,) = lab.json("tinker-checkpoints", "latest", "--keep", 1)
    assert (report["steps"], report["usd_per_month"], tinker.stored) == ([3], 0.1, {"tinker://fake/step-0003"})
    assert "were deleted from Tinker" in lab.json("export", "agent", f"{run}:1", "old", code=1)["error"]
    assert len(lab.json("train", "--resume", "--steps", 4, *SIMULATED)["steps"]) == 4


def test_after_a_smoke_run_the_agent_is_priced_by_the_episode(lab, toy_agent, tinker):
    on_tinker(lab, toy_agent, groups=5, group_size=8, steps=54)
    lab.json("baselines", *SIMULATED)
    lab.json("train", "--smoke", *SIMULATED)
    usd_for_two_episodes = lab.json("costs")["total_usd"]
    estimate = lab.json("train", "--dry-run", *SIMULATED)
    assert estimate["usd"]["agent"] == pytest.approx(usd_for_two_episodes / 2 * 54 * 40)


def test_a_dry_run_needs_no_key_and_refuses_a_model_that_does_not_exist(lab, toy_agent, monkeypatch):
    on_tinker(lab, toy_agent)
    low, high = lab.json("train", "--dry-run", *SIMULATED)["usd_ranges"]["agent"]
    assert 0 < low < high
    config = Path("trainwright.toml")
    config.write_text(config.read_text().replace("renderer =", "# renderer ="))
    assert (
        "does not know Qwen/Typo" in lab.json("train", "--dry-run", "--model", "Qwen/Typo", *SIMULATED, code=2)["error"]
    )


@pytest.mark.parametrize(
    "change, problem",
    [
        ({}, None),
        ({"model_name": "other"}, "such as other"),
        ({"max_context_length": 99}, "lower outer.context_tokens"),
    ],
)
def test_doctor_asks_tinker_about_the_model(lab, toy_agent, tinker, change, problem):
    on_tinker(lab, toy_agent)
    vars(tinker.models[0]).update(change)
    checks = lab.json("doctor", "--config", "trainwright.toml", code=1 if problem else 0)["checks"]
    assert [(problem or "accepts the key") in check["detail"] for check in checks if check["name"] == "Tinker"] == [
        True
    ]


@pytest.mark.slow
def test_the_bill_falls_within_the_estimate_before_and_after_a_smoke_run(lab, toy_agent, tinker, monkeypatch):
    on_tinker(lab, toy_agent, groups=2, group_size=4, steps=3, held_out=["triage"], tasks=["calc_chain"])
    hits = {"before": 0, "after": 0}
    for seed in range(10):
        monkeypatch.setenv("TRAINWRIGHT_HOME", f"home-{seed}")
        monkeypatch.setenv("TRAINWRIGHT_PROVIDER", f"{{type = 'mock', speed = 5000, seed = {seed}}}")

        def spent():
            costs = lab.json("costs")
            return costs["total_usd"] + costs["simulated_usd"]

        ranges = {"before": lab.json("train", "--dry-run")["total_usd_range"]}
        lab.json("baselines")
        baselines = spent()
        lab.json("train", "--smoke")
        ranges["after"], before_the_run = lab.json("train", "--dry-run")["total_usd_range"], spent()
        lab.json("train", "--seed", seed)
        bills = {"before": spent() - before_the_run + baselines, "after": spent() - before_the_run}
        for when, (low, high) in ranges.items():
            hits[when] += low <= bills[when] <= high
        print(f"seed {seed}: the bills {bills}, and the ranges {ranges}")
    assert min(hits.values()) >= 9
