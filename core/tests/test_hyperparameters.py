"""Tests the episodes of an agent that reads a task's facts and chooses hyperparameters."""

import itertools
import random

import pytest

import trainwright as tw
from stand_ins import Script

SIMULATED = ("provider.type=simulator", "inner.type=torch")
VALUES = {"stages": "sft+grpo", "steps_percent": 50, "learning_rate": 0.003, "rank": 4, "rubric_weight": 0.5}


def agent(*changes):
    script = Script(*[("submit_job", VALUES | change) for change in changes])
    script.profile = tw.Profile(name="script", scripted=True, interface="hyperparameters")
    return script


async def test_the_agent_reads_the_facts_and_its_five_values_become_the_job(lab):
    lab.allow(methods=["sft", "grpo"], demonstration_noise=0.3)
    script = agent({})
    episode = await lab.episode(script, *SIMULATED, "episode.workspace=blank")
    assert script.messages[1]["content"].splitlines() == [
        "Model: weak",
        "Untrained score: 0.2",
        "Rows: unlimited",
        "Reply characters: 20",
        "Labels: none",
        "Most steps: 32",
        "Methods: sft, grpo",
        "Wrong demonstrations: 30%",
    ]
    sft, grpo = episode.settings.stages
    assert (sft.method, sft.steps, sft.batch_size, sft.learning_rate) == ("sft", 8, 8, 0.003)
    assert (grpo.method, grpo.steps, grpo.batch_size, grpo.group_size, grpo.learning_rate) == ("grpo", 8, 64, 8, 0.0003)
    assert (grpo.rubric, episode.settings.prime_rl) == ({"progress": 0.5}, {"trainer.model.lora.rank": 4})


async def test_the_steps_are_a_share_of_what_the_compute_budget_allows(lab):
    lab.allow(compute_tokens=10 * 64 * 512)
    episode = await lab.episode(agent({"stages": "grpo", "steps_percent": 100}), *SIMULATED)
    assert episode.settings.steps == 10


async def test_a_wrong_value_is_explained_and_only_a_refused_job_costs_an_attempt(lab):
    script = agent({"steps_percent": 300}, {"stages": 'grpo"\nsteps = 1'}, {"stages": "sft"}, {"stages": "grpo"})
    episode = await lab.episode(script, *SIMULATED)
    too_many, not_a_method, not_allowed = script.replies
    assert too_many.startswith("error:") and "steps_percent" in too_many
    assert not_a_method.startswith("error:") and "stages" in not_a_method
    assert "does not allow the method sft" in not_allowed
    assert (episode.status, episode.attempts) == ("completed", 2)


@pytest.mark.parametrize("spec", ["family = 'unit_ladder'", "family = 'dataset'\n[options]\nfile = 'rows.csv'"])
def test_noise_gives_the_same_share_of_prompts_a_wrong_demonstration_in_every_epoch(lab, spec):
    rows = [f"question {number},{number}" for number in range(1000)]
    (lab.folder / "rows.csv").write_text("\n".join(["prompt,answer", *rows]))

    def demonstrations(noise, seed):
        (lab.folder / "task.toml").write_text(f"demonstration_noise = {noise}\n{spec}")
        engine = lab.engine()
        family = engine.family(task := engine.task())
        (lab.folder / "data").mkdir(exist_ok=True)
        for name, text in family.data().items():
            (lab.folder / name).write_text(text)
        module = {}
        exec(family.starter(task)["environment.py"], module)
        drawn = itertools.islice(module["demonstrations"](random.Random(seed)), 500)
        return {item["prompt"]: module["solve"](item) for item in drawn}

    right, noisy, again = demonstrations(1e-9, 0), demonstrations(0.3, 0), demonstrations(0.3, 1)
    assert list(noisy) == list(right)
    assert 0.24 < sum(noisy[prompt] != right[prompt] for prompt in right) / len(right) < 0.36
    if "dataset" in spec:
        shared = noisy.keys() & again.keys()
        assert len(shared) > 300 and all(noisy[prompt] == again[prompt] for prompt in shared)


def test_a_pattern_in_a_config_file_names_the_matching_tasks_in_order(tmp_path):
    folder = tmp_path / "a [folder]"
    (folder / "tasks").mkdir(parents=True)
    for name in ("b.toml", "a.toml", "notes.txt"):
        (folder / "tasks" / name).touch()
    config = folder / "run.toml"
    config.write_text("[outer]\ntasks = ['calc_chain', 'tasks/*.toml']\n")
    assert tw.load_settings(config).outer.tasks == ("calc_chain", *(str(folder / f"tasks/{n}.toml") for n in "ab"))
    config.write_text("[outer]\nheld_out = ['missing/*.toml']\n")
    with pytest.raises(tw.ConfigError, match=r"outer.held_out: no file matches missing/\*.toml"):
        tw.load_settings(config)
