"""How settings and task files are read, layered, and refused when they have a mistake."""

import os
from pathlib import Path

import pytest

import trainwright as tw
from trainwright.effective_settings import effective_settings

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


def save(path, text, encoding="utf-8"):
    """Write a file with Windows line ends."""
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_bytes(text.replace("\n", "\r\n").encode(encoding))


def test_later_sources_win_and_each_value_knows_its_source(monkeypatch):
    save("trainwright.toml", "[episode]\nmax_turns = 1\nmax_nudges = 1\nmax_attempts = 1\ndev_examples = 1\n")
    save(".env", "".join(f"TRAINWRIGHT_EPISODE__{key}=2\n" for key in ("MAX_NUDGES", "MAX_ATTEMPTS", "DEV_EXAMPLES")))
    monkeypatch.setenv("TRAINWRIGHT_EPISODE__MAX_ATTEMPTS", "3")
    monkeypatch.setenv("TRAINWRIGHT_EPISODE__DEV_EXAMPLES", "3")
    settings = tw.load_settings(overrides=["episode.dev_examples=4"])
    assert {key: (value, settings.source(("episode", key))) for key, value in settings.episode} == {
        "workspace": ("auto", "default"),
        "max_turns": (1, "trainwright.toml"),
        "max_nudges": (2, ".env: TRAINWRIGHT_EPISODE__MAX_NUDGES"),
        "max_attempts": (3, "TRAINWRIGHT_EPISODE__MAX_ATTEMPTS"),
        "dev_examples": (4, "--set"),
        "submit_best": (False, "default"),
        "max_seconds": (None, "default"),
    }


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_files_read_the_same_however_they_were_saved(encoding):
    save("my set-up/réglages.toml", 'task = "tâche 1.json"\n[agent]\nmodel = "é"\n', encoding)
    save("my set-up/tâche 1.json", '{"family": "calc_chain",\n"description": "Déjà vu"}', encoding)
    save(".env", "# clé\nexport SOME_API_KEY='sécret'\n", encoding)
    engine = tw.Engine(tw.load_settings("my set-up/réglages.toml"))
    loaded = (engine.settings.agent.model, engine.task().description, os.environ["SOME_API_KEY"])
    assert loaded == ("é", "Déjà vu", "sécret")


@pytest.mark.parametrize(
    "text, message",
    [
        ("[budgte]\ntotal_usd = 1", "trainwright.toml: budgte: unknown key; did you mean budget?"),
        ("[budget]\ntotal_uds = 1", "budget.total_uds: unknown key; did you mean total_usd?"),
        (
            "[budget]\ntotal_usd = -1",
            "trainwright.toml: budget.total_usd: should be greater than or equal to 0, not -1",
        ),
        ("[budget]\ntotal_usd = nan", "should be a finite number"),
        ("budget = 5", "budget: should be a table"),
        ("[reward]\ndisclose = 'all'", "should be 'summary' or 'full'"),
        (
            "[reward.weights]\nvalidaton = 1",
            "trainwright.toml: reward.weights.validaton: unknown reward 'validaton'; did",
        ),
        ("[reward.weights]\nvalidation = true", "should be a number"),
        ("[reward.weights]", "at least 1 item"),
        ("[reward.terms.validation]\ndecay = 2", "reward.terms.validation.decay: should be less than or equal to 1"),
        ("[provider]\ntype = 'locl'", "provider.type: unknown provider 'locl'; did you mean local?"),
        ("[provider]\ncpu_job = 2", "trainwright.toml: provider.cpu_job: unknown key; did you mean cpu_jobs?"),
        ("[outer]\nstep = 2", "outer.step: unknown key; did you mean steps?"),
        ("[outer]\ntasks = 'calc_chain'", "outer.tasks: should be a list"),
        ("[budget\n", "not valid TOML"),
        ("x = " + "[" * 5000, "nesting"),
        ("# " + "x" * (1 << 20), "larger than 1024 KiB"),
        ("a\0b\0\0\0\0", "not text"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_names_the_file_the_key_and_the_fix(text, message):
    save("trainwright.toml", text)
    with pytest.raises(tw.ConfigError) as caught:
        effective_settings(tw.load_settings(), tw.Registry())
    assert message in str(caught.value)


def test_a_mistyped_variable_is_refused_and_an_unrelated_one_is_ignored(monkeypatch):
    monkeypatch.setenv("TRAINWRIGHT_CHECKOUT", "/somewhere")
    tw.load_settings()
    monkeypatch.setenv("TRAINWRIGHT_BUDGET_TOTAL_USD", "5")
    with pytest.raises(tw.ConfigError, match="TRAINWRIGHT_BUDGET_TOTAL_USD"):
        tw.load_settings()


def test_a_bad_line_in_dotenv_is_not_quoted_because_it_may_hold_a_secret():
    save(".env", "A=1\n\nMY_KEY sk-secret\n")
    with pytest.raises(tw.ConfigError, match=r"^\.env: line 3 is not NAME=value$"):
        tw.load_settings()


def test_weights_in_a_file_replace_the_default_table():
    save("trainwright.toml", "[reward.weights]\njob_quality = 2")
    assert tw.load_settings().reward.weights == {"job_quality": 2}


def test_set_replaces_a_whole_table_and_an_empty_table_is_not_a_source():
    save("trainwright.toml", "[budget]\n[reward.weights]\njob_quality = 2")
    settings = tw.load_settings(overrides=["reward.weights={validation = 1}"])
    assert settings.reward.weights == {"validation": 1}
    assert settings.source(("reward", "weights", "validation")) == "--set"
    assert settings.source(("budget", "episode_usd")) == "default"


def test_text_that_looks_like_a_number_stays_text():
    assert tw.load_settings(overrides=["eval.seed=007"]).eval.seed == "007"


def test_choosing_another_plugin_drops_the_earlier_plugins_keys():
    save("trainwright.toml", "[agent]\nmodel = 'm'\n[outer]\ntype = 'tinker'\nloss = 'ppo'\nsteps = 3")
    assert tw.load_settings().agent.type == "openai"
    settings = tw.load_settings(overrides=["agent.type=search", "outer.type=local"])
    assert (settings.agent.model_extra, settings.outer.model_extra, settings.outer.steps) == ({}, {}, 3)


def test_a_task_file_changes_only_what_it_names():
    save("task.toml", "family = 'calc_chain'\nlevel = 'small'\n[limits]\nmax_steps = 5")
    engine = tw.Engine()
    default_task = engine.task("calc_chain:small")
    limits = default_task.limits.model_copy(update={"max_steps": 5})
    assert engine.task("task.toml") == default_task.model_copy(update={"limits": limits})


@pytest.mark.parametrize(
    "spec, text, message",
    [
        ("calc_chian", None, "did you mean calc_chain?"),
        ("calc_chain:tinny", None, "did you mean tiny?"),
        ("absent.toml", None, "absent.toml: No such file"),
        (
            "t.toml",
            "family = 'calc_chain'\n[limits]\nmax_step = 5",
            "t.toml: limits.max_step: unknown key; did you mean",
        ),
        ("t.toml", "family = 'calc_chain'\nmodels = []", "t.toml: models"),
        ("t.toml", "family = 'calc_chain'\nmodels = ['./absent']", "not a folder with a config.json"),
        ("t.json", '{"family": "calc_chain", "family": "x"}', "appears twice"),
        ("t.json", "[]", "one JSON object"),
    ],
)
def test_a_bad_task_is_explained(spec, text, message):
    if text:
        save(spec, text)
    with pytest.raises(tw.ConfigError) as caught:
        tw.Engine().task(spec)
    assert message in str(caught.value)
