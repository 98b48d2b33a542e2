"""Both loops through the engine, on a toy model."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import trainwright as tw
from experimenting import check_step
from stand_ins import SUBMIT, Script, edit
from toy_agent import compact, make_experimenter
from toy_models import PAID_FOR_BREVITY, make_pupil, shrinkage
from trainwright import evidence
from trainwright.disk import read_lines


def weights(folder):
    return torch.cat(
        [tensor.flatten() for _, tensor in sorted(load_file(Path(folder, "adapter_model.safetensors")).items())]
    )


@pytest.mark.slow
async def test_a_job_raises_its_own_reward_and_honours_its_options(lab, tmp_path):
    toy = make_pupil(tmp_path / "pupil")
    (lab.folder / "task.toml").write_text(
        f"family = 'calc_chain'\neval_items = 4\nmodels = [{toy!r}]\n[limits]\nmax_tokens = 4"
    )
    rank = edit("[rubric]", "[prime_rl.trainer.model.lora]\nrank = 2\n[rubric]")
    episode = await lab.episode(Script(*PAID_FOR_BREVITY, rank, SUBMIT), "inner.type=torch", "evaluator.type=torch")
    assert episode.status == "completed", episode.error
    assert (episode.settings.learning_rate, episode.settings.steps, episode.settings.batch_size) == (0.01, 30, 64)
    metrics = read_lines(Path(episode.path, "metrics.jsonl"))
    assert shrinkage(metrics) > 0.15
    assert max(step["logprob_gap"] for step in metrics) < 1e-3
    assert json.loads(Path(episode.path, "adapter/adapter_config.json").read_text())["r"] == 2


@pytest.mark.slow
async def test_a_warm_runner_loads_the_model_once_and_trains_as_a_new_one_does(lab, toy):
    limits = "[limits]\nmax_tokens = 4\nmax_steps = 2"
    (lab.folder / "task.toml").write_text(f"family = 'calc_chain'\neval_items = 4\nmodels = [{toy!r}]\n{limits}")
    adapters = []
    for home, seeds in (("first", [1, 0]), ("second", [0])):
        async with lab.engine(f"home={home}", "inner.type=torch", "evaluator.type=torch") as engine:
            for seed in seeds:
                episode = await engine.run_episode(engine.task(), Script(*PAID_FOR_BREVITY[:2], SUBMIT), seed)
                assert "loading the weights" not in Path(episode.path, "job.log").read_text()
        assert sum(log.read_text().count("loading the weights") for log in Path(home).glob("jobs/*/job.log")) == 1
        adapters.append(weights(Path(episode.path, "adapter")))
    assert torch.equal(*adapters)


@pytest.fixture
def train(lab, toy):
    """The toy agent never submits, so its episodes are rewarded for their length."""

    async def train(steps, *more, resume=None):
        overrides = ("provider.type=simulator", f"outer.model={toy}", "outer.max_tokens=4", "outer.warm_start_steps=2")
        async with lab.engine(*overrides, f"outer.steps={steps}", *more) as engine:
            run_episode = engine.run_episode

            async def rewarded(task, policy, seed):
                episode = await run_episode(task, policy, seed)
                return episode.model_copy(update={"reward": train.reward(episode, policy)})

            engine.run_episode = rewarded
            return await engine.train(resume)

    train.reward = lambda episode, policy: sum(len(turn.text) for turn in policy.transcript.turns) / 100
    return train


async def test_a_resumed_run_ends_with_the_same_weights_as_an_unbroken_one(train):
    whole = await train(3)
    part = await train(1)
    checkpoints = Path(part["path"], "checkpoints")
    # As if the process had died between writing a checkpoint and recording its step.
    shutil.copytree(checkpoints / "step-0000", checkpoints / "step-0002")
    resumed = await train(3, resume=part["id"])
    assert [step["mean_reward"] for step in resumed["steps"]] == [step["mean_reward"] for step in whole["steps"]]
    final = [weights(Path(run["path"], run["steps"][-1]["checkpoint"])) for run in (whole, resumed)]
    torch.testing.assert_close(*final, atol=1e-5, rtol=0)
    assert not torch.allclose(weights(checkpoints / "step-0001"), final[1], atol=1e-4)
    assert all(step["metrics"]["logprob_gap"] < 1e-3 for step in resumed["steps"])


async def test_an_episode_without_a_reward_leaves_its_group(train):
    rewards = iter([None, 0.5, 0.5, 0.5])
    train.reward = lambda *_: next(rewards)
    (step,) = (await train(1))["steps"]
    assert (step["mean_reward"], step["metrics"]["samples_trained"]) == (0.5, 0)


async def test_the_agent_imitates_experiments_without_any_job_running(train, lab):
    lab.allow(max_jobs=2)
    run = await train(1, "outer.warm_start_steps=1", "outer.warm_start_batch=1", "outer.group_size=2")
    with tw.Archive(lab.home) as archive:
        assert [row["kind"] for row in archive.costs() if row["simulated"]] == ["baseline"]
        played = Path(archive.episode(run["steps"][0]["episode_ids"][0]).path, "trajectory.jsonl").read_text()
    assert "submit_job(experiment)" in played and "up to 2 experiments" in played


def test_the_agent_is_trained_on_its_experiments(lab, tmp_path):
    lab.allow(max_jobs=2)
    outer = f"outer={{model='{make_experimenter(tmp_path, compact)}', group_size=8, warm_start_steps=0, steps=1}}"
    run = lab.json("train", "--set", outer, "--set", "provider={type='mock', speed=100000}")
    (step,) = run["steps"]
    check_step(lab.home, step)
    assert step["metrics"]["samples_trained"] == 8 and step["metrics"]["logprob_gap"] < 1e-3
    assert not torch.equal(*(weights(Path(run["path"], f"checkpoints/step-000{n}")) for n in (0, 1)))


async def test_a_step_without_any_reward_stops_the_run_and_says_how_to_go_on(train):
    train.reward = lambda *_: None
    with pytest.raises(tw.TrainwrightError, match="--resume run-"):
        await train(1)


async def test_held_out_tasks_are_scored_but_never_trained_on(train):
    plain, with_held_out = await train(1), await train(1, "outer.held_out=['calc_chain:small']")
    assert plain["steps"][0]["held_out_reward"] is None
    assert with_held_out["steps"][0]["held_out_reward"] > 0
    final = [weights(Path(run["path"], "checkpoints/step-0001")) for run in (plain, with_held_out)]
    torch.testing.assert_close(*final, atol=1e-5, rtol=0)


async def test_a_warm_start_begins_at_the_checkpoint_which_can_be_played_and_exported(train, lab, toy):
    first = await train(2)
    second = await train(1, f"outer.start_from={first['id']}:1", "reward.weights.validation=1")
    assert [(step["run"], step["step"]) for step in second["arc"]] == [(first["id"], 1), (second["id"], 1)]
    start = weights(Path(first["path"], "checkpoints/step-0001"))
    assert torch.equal(weights(Path(second["path"], "checkpoints/step-0000")), start)
    with pytest.raises(tw.ConfigError, match=r"outer\.lora_rank, which is 8"):
        await train(1, "outer.start_from=latest", "outer.lora_rank=4")

    async with lab.engine("provider.type=simulator") as engine:
        checkpoint = engine.checkpoint(f"{first['path']}/checkpoints/step-0001")
        await engine.export_agent(checkpoint, Path("exported"))
        scored = await evidence.evaluate(engine, checkpoint, [engine.task()], episodes=2)
        assert scored == await evidence.evaluate(engine, checkpoint.name, [engine.task()], episodes=2)
    assert (scored["reward"]["mean"], scored["post"]["mean"]) == (-0.1, None)
    assert torch.equal(weights("exported"), start)
    assert peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(toy), "exported")
    card = Path("exported/README.md").read_text()
    assert "rewards were simulated" in card and "agent.dialect=compact" in card and "\n| 2 |" not in card
