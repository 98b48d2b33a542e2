"""Tests that the mock's scores, times and metrics apply to each stage of a job."""

import math
import statistics

import pytest

import trainwright as tw
from clouds import bundle
from stand_ins import SUBMIT, Script
from trainwright_mock.config import MockConfig
from trainwright_mock.learning import scores, simulate_metrics, simulate_training

ONE_MINUTE = MockConfig(job_minutes=(1, 1), stragglers=0)


def sft(steps=25, learning_rate=1e-3, **keys):
    return tw.StoredStage(method="sft", steps=steps, batch_size=16, learning_rate=learning_rate, **keys)


def grpo(learning_rate=3e-4):
    return tw.StoredStage(method="grpo", steps=12, batch_size=32, learning_rate=learning_rate)


def bundle_with(*stages):
    """Return a bundle whose job has these stages. The job's files stay the same, and so does its noise."""
    original = bundle()
    job = original.job.model_copy(update={"settings": original.job.settings.with_stages(stages)})
    return original.model_copy(update={"job": job, "items": ({},) * 1000})


def mean_score(*stages):
    return statistics.fmean(scores(bundle_with(*stages)))


def seconds(*stages, pace=1):
    return simulate_training(bundle_with(*stages), ONE_MINUTE, pace).seconds


def test_each_stage_continues_from_the_last_with_its_own_settings():
    assert mean_score(sft(), sft()) > mean_score(sft()) + 0.05
    assert mean_score(sft(), sft(learning_rate=0)) == mean_score(sft())
    assert mean_score(sft(), grpo(learning_rate=1e-1)) < 0.1


def test_sft_beats_grpo_in_equal_time_and_grpo_then_adds_a_little():
    assert seconds(sft(250)) == pytest.approx(seconds(grpo()))
    assert mean_score(grpo()) < mean_score(sft(250)) < mean_score(sft(250), grpo()) < mean_score(sft(250)) + 0.1


def test_sft_wants_a_higher_learning_rate_than_grpo():
    assert max((1e-4, 3e-4, 1e-3, 3e-3, 1e-1), key=lambda rate: mean_score(sft(learning_rate=rate))) == 1e-3


def test_each_stage_takes_its_own_time_and_tokens():
    assert (seconds(sft()), seconds(sft(50)), seconds(sft(), grpo())) == pytest.approx((6, 12, 66))
    assert seconds(sft(250, max_seconds=10), pace=2) == pytest.approx(10)
    one, three = (simulate_training(bundle_with(*[sft()] * count), ONE_MINUTE, pace=1) for count in (1, 3))
    assert three.tokens == 3 * one.tokens


def test_metrics_have_the_real_trainers_keys_and_add_up_to_the_job():
    job = bundle_with(sft(), grpo())
    lines, trained = simulate_metrics(job, ONE_MINUTE, pace=1), simulate_training(job, ONE_MINUTE, pace=1)
    assert [line["step"] for line in lines] == list(range(1, 38))
    assert [(line["stage"], line.get("method")) for line in lines] == [(1, "sft")] * 25 + [(2, None)] * 12
    assert lines[0]["loss"] > lines[24]["loss"] == pytest.approx(-math.log(lines[24]["reward"]))
    assert sum(line["tokens"] for line in lines) == trained.tokens
    assert lines[-1]["seconds"] == pytest.approx(trained.seconds)


def test_a_grpo_job_has_the_results_of_the_release():
    job = bundle().model_copy(update={"items": ({},) * 1000})
    settings = job.job.settings.model_copy(update={"steps": 12, "batch_size": 32, "learning_rate": 1e-4})
    job = job.model_copy(update={"job": tw.Job(files={"environment.py": ""}, settings=settings)})
    trained = simulate_training(job, MockConfig(job_minutes=(1, 2)), pace=1)
    assert (sum(scores(job)), trained.seconds, trained.tokens) == pytest.approx((592, 90.523049, 49152))
    assert simulate_metrics(job, MockConfig(), pace=1) == []


async def test_an_episode_with_an_sft_stage_gets_its_metrics_and_pays_for_its_time(lab):
    lab.folder.joinpath("trainwright.toml").write_text("task = 'task.toml'\n")
    lab.folder.joinpath("task.toml").write_text("family = 'calc_chain'\neval_items = 16\nmethods = ['sft', 'grpo']\n")
    async with lab.engine("provider.type=mock", "provider.speed=5000") as engine:
        task = engine.task()
        job_toml = f"base_model = '{task.models[0].name}'\n[[stage]]\nmethod = 'sft'\nsteps = 4\nbatch_size = 8\n"
        script = Script(("write_file", {"path": "job.toml", "content": job_toml}), SUBMIT)
        episode = await engine.run_episode(task, script, 0)
    assert (episode.status, episode.cost_usd > 0) == ("completed", True), (episode.error, script.replies)
    (metrics,) = lab.home.glob("episodes/*/metrics.jsonl")
    assert [line["method"] for line in tw.read_json_lines(metrics)] == ["sft"] * 4
