"""Supervised stages, their checkpoints and the keys that end a stage early, on toy models."""

import contextlib
import itertools
import json
import math
import os
import signal
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

import echo_model
import trainwright as tw
from lab import install, wait_until
from toy_models import TOOL_TEMPLATE, make_toy
from trainwright.jobs import checkpoints
from trainwright.jobs.environments import PlainPython
from trainwright.jobs.trainer import with_options_of
from trainwright.json_lines import write_json_lines
from trainwright.rollout.demonstrations import demonstrate
from trainwright.rollout.environment import play
from trainwright.tasks.family import evaluation_rules
from trainwright_torch import inner_loop
from trainwright_torch.collapse import describe_collapse
from trainwright_torch.config import Runtime
from trainwright_torch.inner_steps import Steps
from trainwright_torch.inner_trainer import TorchTrainer
from trainwright_torch.learner import Learner
from trainwright_torch.policy import SampledPolicy
from trainwright_torch.sampler import Sampler
from trainwright_torch.samples import samples_from_turns

SFT = "[[stage]]\nmethod = 'sft'\nbatch_size = 2\nlearning_rate = 0.01\n"
GRPO = "[[stage]]\nmethod = 'grpo'\nbatch_size = 4\ngroup_size = 4\nmax_tokens = 3\nlearning_rate = 0.01\n"
BREVITY = "\ndef short(task, rollout):\n    return -len(rollout.messages[-1]['content']) / 1000\nRUBRIC.append(short)\n"


class Interrupted(Exception):
    pass


def write_task(model):
    text = f"family = 'calc_chain'\nmethods = ['sft', 'grpo']\neval_items = 2\nmodels = [{model}]\n"
    Path("task.toml").write_text(f"{text}[limits]\nmax_tokens = 4\nmax_steps = 100000\ncontext_tokens = 1024")


async def recipe_for(lab, job_toml):
    async with lab.engine("inner.type=torch") as engine:
        task = engine.task()
        family, model = engine.family(task), task.models[0]
        code = family.reference(task)["environment.py"] + BREVITY
        files = {"environment.py": code, "job.toml": f"base_model = {json.dumps(model.name)}\n{job_toml}"}
        verdict = await engine.validate_files(task, files)
    assert verdict.ok, verdict.problems
    rules = await evaluation_rules(family, task, model)
    recipe = tw.Recipe(job=verdict.job, model=model, limits=task.limits, seed=0, rules=rules)
    return with_options_of(TorchTrainer(), recipe)


@contextlib.contextmanager
def environment_of(recipe, folder):
    with contextlib.closing(PlainPython().open(recipe.job.files, unsafe_no_sandbox=False, scratch=folder)) as opened:
        yield opened


def weights_in(folder):
    tensors = load_file(folder / "adapter_model.safetensors")
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


@pytest.fixture
def train(lab, toy):
    """Return a function that trains a job in this process, as the runner would, and returns the job's folder."""
    write_task(repr(toy))

    async def train(job_toml, name="job", interrupt_at=None):
        recipe, folder = await recipe_for(lab, job_toml), tw.JobFolder(lab.folder / name)
        folder.scratch.mkdir(parents=True, exist_ok=True)
        folder.outputs.mkdir(exist_ok=True)
        saved = tw.JobCheckpoints(folder)
        saved.restore()
        lines = list(saved.history.metrics)

        def on_step(line):
            if line["step"] == interrupt_at:
                raise Interrupted
            lines.append(line | {"seconds": 0.0})
            write_json_lines(folder.metrics, lines)

        with environment_of(recipe, folder.path) as environment:
            context = tw.TrainingContext(
                environment,
                folder.scratch,
                folder.logs,
                False,
                on_step,
                contextlib.nullcontext,
                TorchTrainer.methods,
                saved,
            )
            await inner_loop.train(Learner(recipe.model, Runtime()), tw.Training(recipe, context), folder.adapter)
        return folder

    return train


@pytest.mark.parametrize(
    ("dialect", "template"), [("compact", None), ("native", TOOL_TEMPLATE)], ids=["compact", "native"]
)
async def test_training_sees_the_tokens_of_an_evaluation_and_only_replies_carry_loss(lab, dialect, template):
    write_task(f"{{name = {make_toy(lab.folder / 'toy', template=template)!r}, dialect = {dialect!r}}}")
    recipe = await recipe_for(lab, SFT)
    learner = Learner(recipe.model, Runtime())
    with environment_of(recipe, lab.folder) as environment:
        item = await environment.make_task(0, 0.0)
        demonstration = await demonstrate(environment, item, recipe.rules)
        replies = [exchange.reply for exchange in demonstration.exchanges]
        unsaid = iter(replies)

        class PerfectSampler(Sampler):
            async def complete(self, request):
                request.tokens += [*learner.tokenizer.encode(next(unsaid)), learner.tokenizer.eos_token_id]

        policy = SampledPolicy(PerfectSampler(learner), temperature=0, max_tokens=99, context_tokens=1024)
        evaluated = (await play(environment, item, policy, recipe.rules, {})).rollout
    assert evaluated.answer == item["answer"]

    (sample,) = samples_from_turns(learner.new_transcript().replay(demonstration), advantage=1.0)
    assert sample.tokens == evaluated.turns[-1].prompt_ids + evaluated.turns[-1].sampled_ids
    with_loss = learner.tokenizer.decode([sample.tokens[position] for position in sample.sampled_positions])
    assert len(replies) > 1
    assert with_loss == "".join(f"{reply}<|im_end|>" for reply in replies)


async def test_a_supervised_stage_lowers_its_loss_on_a_decaying_schedule(train):
    metrics = tw.read_json_lines((await train(f"{SFT}steps = 10")).metrics)
    assert metrics[-1]["loss"] < metrics[0]["loss"] - 1
    assert [line["learning_rate"] for line in metrics] == pytest.approx([n / 1000 for n in range(10, 0, -1)])
    assert all(line["method"] == "sft" and line["reward"] == math.exp(-line["loss"]) for line in metrics)


@pytest.mark.parametrize("path", ["fast", "general"])
async def test_grpo_samples_among_the_labels_and_learns_with_the_same_probabilities(train, toy, monkeypatch, path):
    echo_model.write_task("labels", toy, "context_tokens = 1024")
    if path == "general":
        monkeypatch.setattr(Learner, "_try_tree_attention", lambda *_: False)
    job = f"[rubric]\ngraded = 1.0\nwell_formed = 0.1\n{GRPO}steps = 3\ntemperature = 2.0"
    metrics = tw.read_json_lines((await train(job)).metrics)
    assert [line["rubric"]["well_formed"] for line in metrics] == [1, 1, 1]
    assert any(line["grad_norm"] > 0 for line in metrics)
    assert max(line["logprob_gap"] for line in metrics) < 1e-3


@pytest.mark.parametrize("interrupt_at", [3, 4, 6], ids=["during sft", "between the stages", "during grpo"])
async def test_a_resumed_job_ends_with_the_same_weights(train, monkeypatch, capsys, interrupt_at):
    monkeypatch.setattr(checkpoints, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    job = f"{SFT}steps = 3\n{GRPO}steps = 3\nkl_penalty = 0.5"
    whole = await train(job, "whole")
    with pytest.raises(Interrupted):
        await train(job, interrupt_at=interrupt_at)
    resumed = await train(job)
    assert f"resuming after {interrupt_at - 1} steps" in capsys.readouterr().out
    assert torch.equal(weights_in(resumed.adapter), weights_in(whole.adapter))
    assert tw.read_json_lines(resumed.metrics) == tw.read_json_lines(whole.metrics)


async def test_a_checkpoint_that_was_cut_short_is_ignored(train, monkeypatch, capsys):
    monkeypatch.setattr(checkpoints, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    folder = await train(f"{SFT}steps = 2")
    expected = weights_in(folder.adapter)
    folder.checkpoint.write_bytes(folder.checkpoint.read_bytes()[:5000])
    assert torch.equal(weights_in((await train(f"{SFT}steps = 2")).adapter), expected)
    assert "checkpoint is damaged" in capsys.readouterr().out


async def test_a_kl_penalty_keeps_the_model_closer_to_where_the_stage_began(train):
    async def divergences(penalty):
        folder = await train(f"{SFT}steps = 1\n{GRPO}steps = 10\nkl_penalty = {penalty}", str(penalty))
        return [line["kl"] for line in tw.read_json_lines(folder.metrics)[1:]]

    weak, strong = await divergences(1e-9), await divergences(10)
    assert weak[0] == strong[0] == pytest.approx(0, abs=1e-6)
    assert sum(strong[5:]) < sum(weak[5:])


async def test_only_the_target_modules_are_trained(train):
    folder = await train(f"prime_rl.trainer.model.lora.target_modules = ['q_proj', 'up_proj']\n{SFT}steps = 1")
    tensors = load_file(folder.adapter / "adapter_model.safetensors")
    assert {name.split(".")[-3] for name in tensors} == {"q_proj", "up_proj"}
    assert all(tensor.any() for tensor in tensors.values())


async def test_max_seconds_ends_a_stage_and_its_schedule_follows_the_clock(train, monkeypatch):
    class TenSecondsAStep:
        monotonic = itertools.count(0, 10).__next__

    monkeypatch.setattr(inner_loop, "time", TenSecondsAStep)
    metrics = tw.read_json_lines((await train(f"{SFT}steps = 20\nmax_seconds = 50")).metrics)
    assert [line["learning_rate"] for line in metrics] == pytest.approx([0.008, 0.006, 0.004, 0.002])


async def test_a_stage_that_has_collapsed_is_stopped_if_the_job_asks_for_that(train, monkeypatch):
    async def learn_and_then_forget(steps, step, learning_rate):
        return 0.8 if step < 10 else 0.0

    monkeypatch.setattr(Steps, "sft", learn_and_then_forget)
    await train(f"{SFT}steps = 30")
    with pytest.raises(tw.JobFault, match="collapsed at step 14"):
        await train(f"{SFT}steps = 30\nstop_on_collapse = true")


@pytest.mark.parametrize("rewards", [[0.01] * 30, [0.1] * 10 + [0.0] * 10, [0.9] * 12 + [0.0, 0.0, 0.9]])
def test_a_slow_start_or_a_bad_batch_is_no_collapse(rewards):
    assert describe_collapse(rewards) is None


async def test_a_restricted_reply_is_always_one_of_the_choices(toy):
    sampler = Sampler(Learner(tw.Model(name=toy, dialect="compact"), Runtime()))
    choices = ("card", "card lost", "card lost or stolen", "top up")
    given = set()
    for seed in range(40):
        policy = SampledPolicy(sampler, temperature=5.0, max_tokens=1, context_tokens=99, seed=seed)
        given.add((await policy.choose([{"role": "user", "content": "Hi"}], choices)).text)
    assert given == set(choices)


@pytest.mark.slow
def test_a_job_whose_runner_is_killed_resumes_and_a_longer_job_starts_from_its_weights(lab, toy):
    write_task(repr(toy))
    # Every process imports this plugin, so that the runner saves a checkpoint after each step.
    (lab.site / "eager.py").write_text(
        "from trainwright.jobs import checkpoints\ncheckpoints.SECONDS_BETWEEN_CHECKPOINTS = 0"
    )
    install(lab.site, "eager", "eager")
    real = ("--set", "inner.type=torch", "--set", "evaluator.type=torch")
    lab.json("init", "job", "--starter")
    job = f"base_model = {toy!r}\n{SFT}steps = 60\n"
    Path("job/job.toml").write_text(job)

    command = lab.spawn("submit", "job", *real)
    wait_until(lambda: list(lab.home.glob("unfinished/*/checkpoint.tar")))
    (reported,) = [path for path in lab.home.rglob("progress.json") if "training" in path.read_text()]
    progress = tw.Progress.model_validate_json(reported.read_text())
    assert progress.loss == pytest.approx(-math.log(progress.reward))
    for runner in psutil.Process(command.pid).children():
        os.kill(runner.pid, signal.SIGKILL)
    episode = json.loads(command.communicate()[0])
    assert episode["status"] == "completed"
    assert "resuming after" in Path(episode["path"], "job.log").read_text()
    assert [line["step"] for line in tw.read_json_lines(Path(episode["path"], "metrics.jsonl"))] == list(range(1, 61))
    assert not list(lab.home.glob("unfinished/*"))

    Path("job/job.toml").write_text(f"{job}{GRPO}steps = 1")
    assert "resuming after 60 steps" in Path(lab.json("submit", "job", *real)["path"], "job.log").read_text()
