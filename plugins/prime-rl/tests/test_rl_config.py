"""Checks that prime-rl can run every job.toml that passes validation."""

import functools
import importlib.util
import json
import os
import random
import sys
import tomllib
from dataclasses import replace
from pathlib import Path

import jsonschema
import pytest
import tomlkit

import trainwright as tw
from installing import ROOT, run
from recipes import recipe_of
from trainwright.inputs.tables import flatten
from trainwright.jobs.released_options import released_options
from trainwright.jobs.trainer import with_options_of
from trainwright.jobs.validation.job_file import JobFile
from trainwright_prime_rl import PrimeRlTrainer, installation
from trainwright_prime_rl.rl_config import build_rl_config
from trainwright_prime_rl.sft_config import build_sft_config
from trainwright_prime_rl.sft_data import Sample, write_dataset

SCHEMA = Path(os.environ.get("PRIME_RL_SCHEMA", ROOT.parent / "shared/data/prime-rl-v0.8.0.schema.json"))
TARGET_MODULES = "trainer.model.lora.target_modules"
WIDE_LIMITS = {"max_temperature": 10, "max_lora_rank": 1024, "max_learning_rate": 1}


def random_job_toml(rng, task):
    """Return a job.toml with values at, within and beyond each bound. Most such jobs fail validation."""
    steps = rng.choice([1, 2, 10, task.limits.max_steps])
    group_size = rng.choice([1, 2, 2, 3, 8, 8])
    top_level = {
        "base_model": rng.choice(task.models).name,
        "steps": steps,
        "group_size": group_size,
        "batch_size": group_size * rng.randint(1, 6) + (1 if rng.random() < 0.05 else 0),
        "temperature": rng.choice([0, 0.01, 0.7, 1, 1, 2, 2.5]),
    }
    lines = [f"{key} = {json.dumps(value)}" for key, value in top_level.items()]
    lines.append("[prime_rl]")
    for key, option in PrimeRlTrainer().job_options(task.limits).items():
        if rng.random() < (0.7 if key.endswith(".type") else 0.2):
            lines.append(f'"{key}" = {json.dumps(random_value(rng, key, option, steps))}')
    return "\n".join(lines) + "\n"


def random_value(rng, key, option, steps):
    """Return a value for one `[prime_rl]` option. One value in 50 is out of bounds."""
    if option.several:
        return rng.sample(option.choices, rng.randint(1, 3))
    within_bounds = round(rng.uniform(option.low, option.high), None if option.whole else 6)
    values = [option.low, option.high, within_bounds]
    if key.endswith("steps"):
        values += [0, 1, steps // 2, steps]
    if key.endswith("_lr"):
        values.append(1e-5)
    if rng.random() < 0.98:
        return rng.choice(option.choices or values)
    return option.high + 1


@functools.cache
def recipes():
    """Return the recipes of 250 random jobs that pass validation."""
    rng = random.Random(0)
    accepted = []
    refused = 0
    bases = [(tw.Engine().task(spec), recipe_of(spec)) for spec in ("calc_chain:small", "persona_hops:standard")]
    while len(accepted) < 250:
        task, recipe = rng.choice(bases)
        task = task.model_copy(update={"limits": task.limits.model_copy(update=rng.choice([{}, WIDE_LIMITS]))})
        job_file = JobFile(random_job_toml(rng, task), task, PrimeRlTrainer())
        if job_file.problems:
            refused += 1
            continue
        job = recipe.job.model_copy(update={"settings": job_file.settings})
        recipe = recipe.model_copy(update={"job": job, "limits": task.limits, "seed": rng.getrandbits(52)})
        accepted.append(with_options_of(PrimeRlTrainer(), recipe))
    assert refused > 250
    return accepted


@functools.cache
def samples():
    """Return the settings of each random job, and the text of its rl.toml."""
    return [
        (recipe.settings, tomlkit.dumps(build_rl_config(recipe, "a_job", recipe.settings.base_model, 10_000)))
        for recipe in recipes()
    ]


@pytest.mark.slow
def test_the_samples_set_every_key_and_the_trainer_supports_every_key():
    allowed = released_options(tw.Limits())
    assert PrimeRlTrainer().job_options(tw.Limits()).keys() == {*allowed, TARGET_MODULES}
    given = {pair for settings, _ in samples() for pair in settings.prime_rl.items() if pair[0] != TARGET_MODULES}
    assert any(TARGET_MODULES in settings.prime_rl for settings, _ in samples())
    assert {key for key, _ in given} == {key for key, option in allowed.items() if not option.same_as}
    assert {(key, choice) for key, option in allowed.items() for choice in option.choices} <= given


@pytest.mark.slow
def test_every_accepted_job_meets_prime_rls_cross_field_rules_and_avoids_its_known_crashes():
    for settings, text in samples():
        config = tomllib.loads(text)
        trainer = config["trainer"]
        orchestrator = config["orchestrator"]
        steps = config["max_steps"]
        sampling = orchestrator["train"]["sampling"]
        lora = trainer.get("model", {}).get("lora")
        assert steps == settings.steps >= 1
        assert orchestrator["group_size"] > 1 and orchestrator["batch_size"] % orchestrator["group_size"] == 0
        assert 0 < sampling["temperature"] <= 2
        assert sampling["max_completion_tokens"] < config["seq_len"] == config["inference"]["model"]["max_model_len"]
        assert orchestrator["renderer"]["name"] != "auto" and orchestrator["renderer"]["enable_thinking"] is False
        assert f":{config['inference']['server']['port']}/" in orchestrator["model"]["client"]["base_url"][0]
        assert "ckpt" in config and trainer["ckpt"]["weights"]["save_adapter_separately"] == bool(lora)
        assert not lora or (lora["rank"] <= 512 and config["weight_broadcast"]["type"] == "filesystem")
        optimizer, scheduler = trainer["optim"], trainer["scheduler"]
        assert optimizer["lr"] > 0 and optimizer["max_norm"] > 0 and scheduler.get("min_lr", 0) <= optimizer["lr"]
        assert optimizer["type"] != "sgd" or optimizer["momentum"] > 0 or not optimizer["nesterov"]
        assert scheduler["type"] != "linear" or 0 < scheduler["warmup_steps"] + scheduler["decay_steps"] <= steps
        assert scheduler["type"] != "cosine" or scheduler["warmup_steps"] < steps
        assert scheduler.get("decay_steps") != 1


def test_every_key_that_a_job_sets_reaches_the_config():
    for settings, text in samples():
        config = {".".join(key): value for key, value in flatten(tomllib.loads(text))}
        rewritable = ("trainer.scheduler.", "trainer.optim.nesterov")
        for key, value in settings.prime_rl.items():
            if value == "None":
                assert not any(name.startswith(key) for name in config)
            else:
                assert config.get(key) == value or (key.startswith(rewritable) and may_need_rewriting(settings)), key
        assert config["trainer.optim.lr"] == settings.learning_rate
        assert config["orchestrator.train.sampling.temperature"] == settings.temperature


def may_need_rewriting(settings):
    """Return whether the job may have a schedule or momentum that prime-rl accepts and then crashes on."""
    warmup = settings.prime_rl.get("trainer.scheduler.warmup_steps", 0)
    decay = settings.prime_rl.get("trainer.scheduler.decay_steps", 0)
    momentum = settings.prime_rl.get("trainer.optim.momentum")
    return warmup == settings.steps or warmup + decay == 0 or decay == 1 or momentum == 0


def test_an_sft_stage_warms_up_and_decays_unless_the_job_chooses_a_scheduler():
    for recipe, (settings, text) in zip(recipes(), samples(), strict=True):
        config, trainer = build_sft_config(recipe, "a_model"), tomllib.loads(text)["trainer"]
        assert config["optim"] == trainer["optim"]
        assert config["model"].get("lora") == trainer.get("model", {}).get("lora")
        if "trainer.scheduler.type" in settings.prime_rl or settings.steps == 1:
            assert config["scheduler"]["type"] == trainer["scheduler"]["type"]
        else:
            assert config["scheduler"]["warmup_steps"] + config["scheduler"]["decay_steps"] == settings.steps


def test_plain_replies_are_rendered_by_the_models_own_chat_template():
    recipe = next(recipe for recipe in recipes() if recipe.model.dialect == "native")
    for plain, renderer in ((False, "qwen3"), (True, "default")):
        changed = recipe.model_copy(update={"rules": replace(recipe.rules, plain=plain)})
        assert build_rl_config(changed, "a_job", "a_model", 10_000)["orchestrator"]["renderer"]["name"] == renderer


@pytest.mark.skipif(not SCHEMA.exists(), reason="PRIME_RL_SCHEMA does not name the JSON schema of prime-rl's RLConfig")
def test_every_accepted_job_fits_the_schema():
    validator = jsonschema.Draft202012Validator(json.loads(SCHEMA.read_text()))
    for _, text in samples():
        config = tomllib.loads(text)
        del config["orchestrator"]["train"]["source"][0]["env"]  # The schema does not describe this table.
        assert config["trainer"]["model"]["compile"] == "None"  # TOML has no null, so prime-rl reads this word as one.
        config["trainer"]["model"]["compile"] = None
        validator.validate(config)
    assert not validator.is_valid(config | {"max_stepz": 1})


@pytest.fixture
def python():
    """Return a Python that has prime-rl's config package."""
    if importlib.util.find_spec("prime_rl"):
        python = Path(sys.executable)
    else:
        python = installation.install_folder() / ".venv/bin/python"
    if not python.exists():
        pytest.skip(
            f"prime-rl-configs is installed neither here nor in the folder that {installation.FOLDER_VARIABLE} names"
        )
    return python


def test_every_accepted_job_passes_prime_rls_own_config_package(folder, python):
    PrimeRlTrainer().export(recipe_of("calc_chain"), folder)
    next(folder.glob("job_*")).rename(folder / "a_job")
    for number, (_, text) in enumerate(samples()):
        (folder / f"{number}.sample.toml").write_text(text)
    code = (
        "import glob; from prime_rl.configs.rl import RLConfig; from prime_rl.utils.config import cli\n"
        "print(len([cli(RLConfig, args=['@', path]) for path in glob.glob('*.sample.toml')]))"
    )
    assert run(python, "-c", code).split()[-1] == str(len(samples()))


def test_every_sft_config_passes_prime_rls_own_config_package(folder, python):
    for number, recipe in enumerate(recipes()):
        (folder / f"{number}.sft.toml").write_text(tomlkit.dumps(build_sft_config(recipe, "a_model")))
    write_dataset([[Sample([1, 2, 3], [(2, 3)])]], folder)
    code = (
        "import glob; from prime_rl.configs.sft import SFTConfig; from prime_rl.utils.config import cli\n"
        "configs = [cli(SFTConfig, args=['@', path, '@', 'batches.toml']) for path in glob.glob('*.sft.toml')]\n"
        "print(sum((c.data.name, c.data.seq_len, c.data.shuffle) == ('data', 2, False) for c in configs))"
    )
    assert run(python, "-c", code).split()[-1] == str(len(recipes()))


@pytest.mark.parametrize(
    "text, code",
    [
        ("[prime_rl.trainer.loss]\ntype = 'custom'", "outside_limits"),
        ("[prime_rl.trainer.loss]\nimport_path = 'os.system'", "unknown_key"),
        ("[prime_rl.trainer.loss]\nipo_threshold = 0.2", "contradiction"),
        ("[prime_rl]\n'trainer.model.lora' = 'None'\n'trainer.model.lora.rank' = 4", "contradiction"),
        ("[prime_rl.trainer.model.lora]\nrank = 600", "outside_limits"),
        ("[prime_rl.trainer.model.lora]\ntarget_modules = ['.*']", "outside_limits"),
        ("[[stage]]\nmethod = 'grpo'\nkl_penalty = 0.1", "bad_value"),
        ("temperature = 3", "outside_limits"),
    ],
)
def test_unsafe_or_unsupported_options_are_refused_even_if_the_task_allows_it(text, code):
    task = tw.Engine().task()
    task = task.model_copy(update={"limits": task.limits.model_copy(update=WIDE_LIMITS)})
    problems = JobFile(f"base_model = '{task.models[0].name}'\n{text}", task, PrimeRlTrainer()).problems
    assert [problem.code for problem in problems] == [code]


def test_the_instructions_give_each_key_with_the_tasks_bounds(lab):
    lab.json("init", "job", "--task", "calc_chain:standard", "--set", "inner.type=prime-rl")
    text = Path("job/INSTRUCTIONS.md").read_text()
    assert all(f"`{key}`" in text for key, option in released_options(tw.Limits()).items() if not option.same_as)
    assert "`trainer.model.lora.rank`: a whole number from 1 to 64; default 8" in text
    assert "`trainer.loss.ipo_threshold`: a number from 0.001 to 1; default 0.1; only with type ipo" in text
