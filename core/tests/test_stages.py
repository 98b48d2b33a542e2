"""A job is a list of stages, and a trainer can add methods and options without a change to the core."""

import json
from pathlib import Path

import pytest

import extensions
import trainwright as tw

GRPO = "[[stage]]\nmethod = 'grpo'\n"
DPO = "[[stage]]\nmethod = 'dpo'\n"


@pytest.fixture
async def engine(lab):
    lab.allow(methods='["dpo", "grpo"]')
    async with lab.engine("inner.type=staged", registry=tw.Registry([extensions])) as engine:
        yield engine


async def validate(engine, job_toml, task=None, change_code=lambda code: code):
    task = task or engine.task()
    code = change_code(engine.family(task).starter(task)["environment.py"])
    files = {"environment.py": code, "job.toml": f"base_model = {json.dumps(task.models[0].name)}\n{job_toml}"}
    return await engine.validate_files(task, files)


async def test_one_grpo_stage_is_the_same_job_as_top_level_keys(engine):
    keys = "steps = 5\nlearning_rate = 0.002\n"
    top_level, staged = await validate(engine, keys), await validate(engine, GRPO + keys)
    assert staged.job == top_level.job
    assert [(stage.method, stage.steps) for stage in staged.job.settings.stages] == [("grpo", 5)]


async def test_stages_are_trained_in_order_with_their_own_keys_and_items(engine):
    job_toml = f"batch_size = 4\nprime_rl.trainer.dropout = 0.25\n{DPO}steps = 2\nbeta = 0.3\n"
    job_toml += f"{GRPO}steps = 3\ngroup_size = 2\nlearning_rate = 0.002\n"
    job = (await validate(engine, job_toml)).job
    episode = await engine.run_job(engine.task(), job, 0, author="test")

    dpo, grpo = json.loads(Path(episode.path, "adapter/asked.json").read_text())
    assert (dpo["method"], dpo["beta"], dpo["learning_rate"], len(dpo["prompts"])) == ("dpo", 0.3, 0.0001, 2 * 4)
    assert (grpo["method"], grpo["learning_rate"], len(grpo["prompts"])) == ("grpo", 0.002, 3 * 2)
    assert dpo["dropout"] == grpo["dropout"] == 0.25
    assert dpo["prompts"][0] != grpo["prompts"][0]
    metrics = tw.read_json_lines(Path(episode.path, "metrics.jsonl"))
    assert [(line["step"], line["stage"]) for line in metrics] == [(1, 1), (2, 1), (3, 2), (4, 2), (5, 2)]
    assert (episode.status, episode.settings.steps, episode.result.trained.tokens) == ("completed", 5, 50)
    assert engine.episode(episode.id).settings == job.settings


async def test_a_frozen_job_with_stages_is_valid_as_it_is(engine):
    job = (await validate(engine, f"{DPO}steps = 2\n{GRPO}steps = 3\n[stage.rubric]\nprogress = 0.5\n")).job
    assert (await engine.validate_files(engine.task(), job.files)).job == job
    assert job.settings.stages[1].rubric == {"progress": 0.5}


async def test_a_job_whose_stages_score_nothing_needs_no_rubric(engine):
    def without_rubric(code):
        return code.replace("RUBRIC = [correct, progress]", "")

    assert (await validate(engine, DPO, change_code=without_rubric)).ok
    (problem,) = (await validate(engine, DPO + GRPO, change_code=without_rubric)).problems
    assert problem.code == "rubric"


@pytest.mark.parametrize(
    ("job_toml", "code", "line", "message"),
    [
        ("[[stage]]\nsteps = 2", "bad_value", 2, "stage.1.method: is required; choose from dpo, grpo"),
        (f"{GRPO}[[stage]]\nmethod = 'sft'", "outside_limits", 5, "does not allow the method sft"),
        ("[stage]\nmethod = 'grpo'", "bad_value", 2, "its own [[stage]] header"),
        ("stage = []", "bad_value", 2, "one or more tables"),
        (f"{GRPO}steps = 2\n{GRPO}stepz = 2", "unknown_key", 7, "stage.2.stepz: unknown key; did you mean steps?"),
        (f"{DPO}group_size = 2", "unknown_key", 4, "stage.1.group_size: unknown key"),
        (f"{DPO}beta = 0", "cannot_learn", 4, "stage.1.beta: must be above 0"),
        (f"{GRPO}group_size = 1", "cannot_learn", 4, "a group of 1"),
        (f"{GRPO}learning_rate = 0.5", "outside_limits", 4, "above this task's limit"),
        (f"{GRPO}steps = 20\n{GRPO}steps = 20", "outside_limits", 2, "40 steps in all"),
        (f"steps = 2\n{GRPO * 4}", "unsupported", 3, "runs at most 3"),
        (f"{DPO}{GRPO}[stage.rubric]\ncorect = 1", "unknown_key", 7, "did you mean correct?"),
        ("prime_rl.trainer.dropout = 0.9", "outside_limits", 2, "a number from 0 to 0.5"),
    ],
)
async def test_a_mistake_in_a_stage_is_reported_at_its_line(engine, job_toml, code, line, message):
    (problem,) = (await validate(engine, job_toml)).problems
    assert (problem.code, problem.file, problem.line) == (code, "job.toml", line)
    assert message in problem.message


async def test_a_task_allows_only_grpo_unless_it_lists_more(engine):
    (problem,) = (await validate(engine, DPO, engine.task("calc_chain:tiny"))).problems
    assert "does not allow the method dpo" in problem.message


async def test_a_trainer_of_the_first_release_is_given_only_a_single_grpo_stage(lab):
    lab.allow(methods='["dpo", "grpo"]')
    async with lab.engine() as engine:
        assert (await validate(engine, GRPO)).ok
        for job_toml in (GRPO * 2, DPO):
            assert [problem.code for problem in (await validate(engine, job_toml)).problems] == ["unsupported"]


async def test_the_instructions_list_the_methods_and_options(engine, folder):
    engine.init(engine.task(), folder / "job")
    instructions = (folder / "job/INSTRUCTIONS.md").read_text()
    assert "- `dpo`: method, steps, batch_size, learning_rate, beta" in instructions
    assert "- `trainer.dropout`: a number from 0 to 0.5; default 0.0" in instructions
