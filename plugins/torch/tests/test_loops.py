"""Runs the inner loop and the outer loop through the engine, on toy models."""

import json
import shutil
import types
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
from toy_models import BREVITY_JOB_EDITS, BREVITY_REWARD_EDITS, length_reduction, make_length_aware_toy
from trainwright import evidence
from trainwright.json_lines import read_json_lines
from trainwright_torch import imitation, inner_loop

pytestmark = pytest.mark.slow


def adapter_weights(folder):
    """Return all the weights of a saved adapter as one flat tensor."""
    tensors = load_file(Path(folder, "adapter_model.safetensors"))
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


def checkpoint_weights(run, step):
    return adapter_weights(Path(run["path"], f"checkpoints/step-{step:04d}"))


def reward_for_length(policy):
    return sum(len(turn.text) for turn in policy.transcript.turns) / 100


@pytest.fixture
def train_agent(lab, toy):
    """Return a function that runs the outer loop with the toy model as the agent, and returns the run's summary.

    The toy model never submits a job, so each episode's reward is replaced by `reward(policy)`.
    """

    async def train_agent(steps, *overrides, resume=None, reward=reward_for_length):
        defaults = ("provider.type=simulator", f"outer.model={toy}", "outer.max_tokens=4", "outer.warm_start_steps=2")
        async with lab.engine(*defaults, f"outer.steps={steps}", *overrides) as engine:
            run_episode = engine.run_episode

            async def run_episode_and_replace_reward(task, policy, seed):
                episode = await run_episode(task, policy, seed)
                return episode.model_copy(update={"reward": reward(policy)})

            engine.run_episode = run_episode_and_replace_reward
            return await engine.train(resume)

    return train_agent


@pytest.mark.slow
async def test_a_job_improves_its_own_reward_and_uses_its_options(lab, tmp_path):
    toy = make_length_aware_toy(tmp_path / "toy")
    (lab.folder / "task.toml").write_text(
        f"family = 'calc_chain'\neval_items = 4\nmodels = [{toy!r}]\n[limits]\nmax_tokens = 4"
    )
    set_rank = edit("[rubric]", "[prime_rl.trainer.model.lora]\nrank = 2\n[rubric]")
    agent = Script(*BREVITY_JOB_EDITS, set_rank, SUBMIT)
    episode = await lab.episode(agent, "inner.type=torch", "evaluator.type=torch")
    assert episode.status == "completed", episode.error
    assert (episode.settings.learning_rate, episode.settings.steps, episode.settings.batch_size) == (0.01, 30, 64)
    metrics = read_json_lines(Path(episode.path, "metrics.jsonl"))
    assert length_reduction(metrics) > 0.15
    assert max(step["logprob_gap"] for step in metrics) < 1e-3
    assert json.loads(Path(episode.path, "adapter/adapter_config.json").read_text())["r"] == 2


async def test_a_second_stage_continues_from_the_adapter_of_the_first(lab, tmp_path):
    toy = make_length_aware_toy(tmp_path / "toy")
    (lab.folder / "task.toml").write_text(
        f"family = 'calc_chain'\neval_items = 2\nmodels = [{toy!r}]\n[limits]\nmax_tokens = 4"
    )
    first = "[[stage]]\nmethod = 'grpo'\nsteps = 2\nbatch_size = 16\nlearning_rate = 0.01\n"
    second = "[[stage]]\nmethod = 'grpo'\nsteps = 1\nbatch_size = 16\nlearning_rate = 0.0001\n"
    async with lab.engine("inner.type=torch", "evaluator.type=torch") as engine:
        one_stage, two_stages = [
            await engine.run_episode(
                engine.task(), Script(*BREVITY_REWARD_EDITS, edit("[rubric]", f"{stages}[rubric]"), SUBMIT), 0
            )
            for stages in (first, first + second)
        ]
    metrics = read_json_lines(Path(two_stages.path, "metrics.jsonl"))
    assert [(step["stage"], step["learning_rate"]) for step in metrics] == [(1, 0.01), (1, 0.01), (2, 0.0001)]
    before, after = (adapter_weights(Path(episode.path, "adapter")) for episode in (one_stage, two_stages))
    # One step of Adam moves no weight by much more than its learning rate.
    assert 0 < (after - before).abs().max() < 0.00011


@pytest.mark.slow
async def test_a_reused_runner_loads_the_model_once_and_trains_the_same_weights_as_a_new_runner(lab, toy):
    limits = "[limits]\nmax_tokens = 4\nmax_steps = 2"
    (lab.folder / "task.toml").write_text(f"family = 'calc_chain'\neval_items = 4\nmodels = [{toy!r}]\n{limits}")

    async def train_jobs_in_one_runner(home, seeds):
        """Train a job for each seed, and return the last job's weights."""
        async with lab.engine(f"home={home}", "inner.type=torch", "evaluator.type=torch") as engine:
            for seed in seeds:
                episode = await engine.run_episode(engine.task(), Script(*BREVITY_REWARD_EDITS, SUBMIT), seed)
                # The baseline evaluation has already loaded the model.
                assert "loading the weights" not in Path(episode.path, "job.log").read_text()
        logs = [log.read_text() for log in Path(home).glob("jobs/*/job.log")]
        assert sum(log.count("loading the weights") for log in logs) == 1
        return adapter_weights(Path(episode.path, "adapter"))

    after_another_job = await train_jobs_in_one_runner("first", seeds=[1, 0])
    as_the_first_job = await train_jobs_in_one_runner("second", seeds=[0])
    assert torch.equal(after_another_job, as_the_first_job)


async def test_a_resumed_run_ends_with_the_same_weights_as_an_uninterrupted_run(train_agent):
    uninterrupted = await train_agent(3)
    interrupted = await train_agent(1)
    checkpoints = Path(interrupted["path"], "checkpoints")
    # This stray checkpoint is what a process leaves if it dies between saving a step and recording it.
    shutil.copytree(checkpoints / "step-0000", checkpoints / "step-0002")
    resumed = await train_agent(3, resume=interrupted["id"])

    def mean_rewards(run):
        return [step["mean_reward"] for step in run["steps"]]

    def final_weights(run):
        return adapter_weights(Path(run["path"], run["steps"][-1]["checkpoint"]))

    assert mean_rewards(resumed) == mean_rewards(uninterrupted)
    torch.testing.assert_close(final_weights(uninterrupted), final_weights(resumed), atol=1e-5, rtol=0)
    assert not torch.allclose(checkpoint_weights(interrupted, 1), final_weights(resumed), atol=1e-4)
    assert all(step["metrics"]["logprob_gap"] < 1e-3 for step in resumed["steps"])


async def test_imitation_continues_after_its_last_finished_step(train_agent, monkeypatch):
    uninterrupted, step, calls = await train_agent(1), imitation.supervised_step, []

    def failing_in_the_second_step(*arguments):
        calls.append(arguments)
        if len(calls) == 2:
            raise InterruptedError
        return step(*arguments)

    monkeypatch.setattr(imitation, "supervised_step", failing_in_the_second_step)
    with pytest.raises(InterruptedError):
        await train_agent(1)
    resumed = await train_agent(1, resume="latest")
    assert len(calls) == 3 and not list(Path(resumed["path"]).rglob("imitation.*"))
    assert torch.equal(checkpoint_weights(resumed, 0), checkpoint_weights(uninterrupted, 0))


async def test_an_episode_without_a_reward_is_left_out_of_its_group(train_agent):
    rewards = iter([None, 0.5, 0.5, 0.5])
    run = await train_agent(1, reward=lambda policy: next(rewards))
    (step,) = run["steps"]
    assert (step["mean_reward"], step["metrics"]["samples_trained"]) == (0.5, 0)


async def test_imitating_experiments_runs_no_job(train_agent, lab):
    lab.allow(max_jobs=2)
    run = await train_agent(1, "outer.warm_start_steps=1", "outer.warm_start_batch=1", "outer.group_size=2")
    with tw.Archive(lab.home) as archive:
        assert [row["kind"] for row in archive.costs() if row["simulated"]] == ["baseline"]
        first_episode = archive.episode(run["steps"][0]["episode_ids"][0])
    trajectory = Path(first_episode.path, "trajectory.jsonl").read_text()
    assert "submit_job(experiment)" in trajectory
    assert "up to 2 experiments" in trajectory


async def test_an_agent_that_chooses_hyperparameters_imitates_only_points_that_the_task_allows(
    train_agent, monkeypatch
):
    imitated, policy = [], imitation.HyperparameterPolicy
    monkeypatch.setattr(imitation, "HyperparameterPolicy", lambda *given: imitated.append(given[1]) or policy(*given))
    run = await train_agent(1, "outer.interface=hyperparameters")
    assert len(set(imitated)) > 4 and {point.stages for point in imitated} == {"grpo"}
    trajectory = Path(run["path"]).parents[1] / "episodes" / run["steps"][0]["episode_ids"][0] / "trajectory.jsonl"
    assert "Untrained score: 0.2" in trajectory.read_text()


async def test_an_untrained_agent_that_keeps_to_the_grid_submits_only_its_points(train_agent, lab):
    grid = "grid={stages=['grpo'], steps_percents=[100], learning_rates=[1e-4, 1e-3], ranks=[8], rubric_weights=[0]}"
    outer = ["interface=hyperparameters", "keep_to_grid=true", "warm_start_steps=0", "group_size=8", "max_tokens=128"]
    run = await train_agent(1, grid, *(f"outer.{setting}" for setting in outer))
    (step,) = run["steps"]
    with tw.Archive(lab.home) as archive:
        episodes = [archive.episode(episode_id) for episode_id in step["episode_ids"]]
    messages = [message for episode in episodes for message in read_json_lines(Path(episode.path, "trajectory.jsonl"))]
    replies = [message["content"] for message in messages if message["role"] == "assistant"]
    assert len(replies) == 8
    assert set(replies) == {"submit_job(grpo, 100, 0.0001, 8, 0.0)", "submit_job(grpo, 100, 0.001, 8, 0.0)"}
    assert step["metrics"]["samples_trained"] == 8 and step["metrics"]["logprob_gap"] < 1e-3


def test_the_agent_is_trained_on_episodes_that_run_experiments(lab, tmp_path):
    lab.allow(max_jobs=2)
    agent = make_experimenter(tmp_path, compact)
    outer = f"outer={{model='{agent}', group_size=8, warm_start_steps=0, steps=1}}"
    run = lab.json("train", "--set", outer, "--set", "provider={type='mock', speed=100000}")
    (step,) = run["steps"]
    check_step(lab.home, step)
    assert step["metrics"]["samples_trained"] == 8
    assert step["metrics"]["logprob_gap"] < 1e-3
    assert not torch.equal(checkpoint_weights(run, 0), checkpoint_weights(run, 1))


async def test_a_step_without_any_reward_stops_the_run_and_says_how_to_resume(train_agent):
    with pytest.raises(tw.TrainwrightError, match="--resume run-"):
        await train_agent(1, reward=lambda policy: None)


async def test_held_out_tasks_are_scored_but_never_trained_on(train_agent):
    without_held_out = await train_agent(1)
    with_held_out = await train_agent(1, "outer.held_out=['calc_chain:small']")
    assert without_held_out["steps"][0]["held_out_reward"] is None
    assert with_held_out["steps"][0]["held_out_reward"] > 0
    torch.testing.assert_close(
        checkpoint_weights(without_held_out, 1), checkpoint_weights(with_held_out, 1), atol=1e-5, rtol=0
    )


async def test_a_checkpoint_can_start_a_new_run_and_be_evaluated_and_exported(train_agent, lab, toy):
    first = await train_agent(2)
    second = await train_agent(1, f"outer.start_from={first['id']}:1", "reward.weights.validation=1")
    assert [(step["run"], step["step"]) for step in second["arc"]] == [(first["id"], 1), (second["id"], 1)]
    starting_weights = checkpoint_weights(first, 1)
    assert torch.equal(checkpoint_weights(second, 0), starting_weights)
    with pytest.raises(tw.ConfigError, match=r"outer\.lora_rank, which is 8"):
        await train_agent(1, "outer.start_from=latest", "outer.lora_rank=4")

    async with lab.engine("provider.type=simulator") as engine:
        checkpoint = engine.checkpoint(f"{first['path']}/checkpoints/step-0001")
        await engine.export_agent(checkpoint, Path("exported"))
        scores = await evidence.evaluate(engine, checkpoint, [engine.task()], episodes=2)
        assert scores == await evidence.evaluate(engine, checkpoint.name, [engine.task()], episodes=2)
    assert (scores["reward"]["mean"], scores["post"]["mean"]) == (-0.1, None)

    assert torch.equal(adapter_weights("exported"), starting_weights)
    assert peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(toy), "exported")
    model_card = Path("exported/README.md").read_text()
    assert "rewards were simulated" in model_card
    assert "agent.dialect=compact" in model_card
    assert "\n| 2 |" not in model_card, "the card must not list steps after the exported checkpoint"


@pytest.mark.parametrize("free_gb, fault", [(1, tw.InfrastructureFault), (90, tw.JobFault)])
async def test_running_out_of_memory_is_not_the_jobs_fault_if_other_programs_hold_it(monkeypatch, free_gb, fault):
    memory = types.SimpleNamespace(total=100e9, available=free_gb * 1e9)
    monkeypatch.setattr("psutil.virtual_memory", lambda: memory)
    learner = types.SimpleNamespace(device=torch.device("cpu"), load_adapter=lambda *_, **__: torch.empty(2**50))
    training = types.SimpleNamespace(recipe=types.SimpleNamespace(options={}), checkpoint=Path("checkpoint"))
    with pytest.raises(fault, match="memory"):
        await inner_loop.train(learner, training, Path("adapter"))
