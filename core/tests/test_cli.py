"""The command line: what commands print, their exit codes, and what they leave on disk."""

import asyncio
import contextlib
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import hypothesis
import pytest
from hypothesis import strategies
from rich.cells import cell_len

import paid_agent
import trainwright as tw
from lab import wait_until
from trainwright import testing
from trainwright.cli.reports import episode_report
from trainwright.cli.terminal import printable
from trainwright.commands import format_table, format_usd
from trainwright.sandbox import launch

EPISODE_FIELDS = "id status reward terms attempts pre post best_pre uplift uplift_ci cost_usd cached simulated path"
TRAIN = ("train", "--outer", "repeater", "--provider", "simulator")


def test_run_prints_the_documented_fields_and_other_commands_find_the_episode(lab):
    episode = lab.json("run")
    assert episode.keys() >= set(EPISODE_FIELDS.split())
    assert (episode["status"], episode["agent"], episode["scripted"]) == ("completed", "reference", True)
    assert lab.json("show", episode["id"][-8:]) == lab.json("show", "latest") == episode
    assert "no training run yet" in lab.json("evaluate", "latest", code=1)["error"]
    assert [row["id"] for row in lab.json("runs")] == [episode["id"]]
    assert [kind["kind"] for kind in lab.json("costs")["kinds"]] == ["baseline", "evaluation", "job"]
    assert lab.json("baselines")[0]["score"] == episode["pre"]
    events = [json.loads(line)["event"] for line in (lab.home / "trainwright.log").read_text().splitlines()]
    assert events[-1] == "episode_ended"


def test_without_json_run_prints_progress_and_a_summary(lab):
    code, out, err = lab.cli("run")
    assert code == 0
    assert "agent turn 1" in err
    for part in ("reference (scripted)", "→", "95% interval", "job_quality", "tokens", "$0.00", str(lab.home)):
        assert part in out


def test_a_workspace_can_be_written_validated_and_submitted_by_hand(lab):
    assert lab.cli("init", "blank")[0] == lab.cli("init", "my job", "--starter")[0] == 0
    problems = lab.json("validate", "blank", code=1)["problems"]
    assert problems and all(problem.keys() == {"code", "message", "file", "line"} for problem in problems)
    refused = lab.json("submit", "blank", code=1)
    assert (refused["status"], refused["post"], lab.arrivals("baseline")) == ("invalid", None, [])
    assert lab.json("validate", "my job") == {"ok": True, "problems": []}
    assert lab.json("submit", "my job")["status"] == "completed"
    # The same job in another encoding and with other line ends is not trained again.
    for path in (lab.folder / "my job/job.toml", lab.folder / "my job/environment.py"):
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-16"))
    assert lab.json("submit", "my job")["cached"]


def test_init_overwrites_nothing(lab):
    (lab.folder / "mine").mkdir()
    (lab.folder / "mine/job.toml").write_text("precious")
    assert "already has job.toml" in lab.json("init", "mine", code=1)["error"]
    assert [path.read_text() for path in (lab.folder / "mine").iterdir()] == ["precious"]


def test_a_home_secrets_and_links_in_a_workspace_never_reach_the_job(lab):
    home_in_workspace = ("--home", "job/runs", "--provider", "simulator")
    lab.cli("init", "job", "--starter")
    (lab.folder / "job/.env").write_text("KEY=secret")
    lab.json("submit", "job", *home_in_workspace)
    episode = lab.json("submit", "job", *home_in_workspace)
    submitted = Path(episode["path"], "workspace")
    assert sorted(path.name for path in submitted.iterdir()) == ["environment.py", "job.toml"]
    (lab.folder / "job/link").symlink_to(lab.folder / "task.toml")
    problems = lab.json("validate", "job", code=1)["problems"]
    assert [(problem["code"], problem["file"]) for problem in problems] == [("bad_file", "link")]


def test_control_sequences_and_markup_from_agent_code_are_printed_as_text(lab):
    lab.cli("init", "job", "--starter")
    (lab.folder / "job/environment.py").write_text("raise ValueError('\\x1b[2J[bold]x')")
    assert "\\x1b[2J[bold]x" in lab.cli("validate", "job")[1]


@pytest.mark.parametrize(
    "arguments, code",
    [
        (["run", "--nonsense"], 2),
        (["nonsense"], 2),
        (["run", "--set", "budget"], 2),
        (["run", "--task", "nonsense"], 2),
        (["run", "--agent", "openai"], 2),
        (["run", "--agent", "search", "--model", "m"], 2),
        (["--config", "absent.toml", "run"], 2),
        (["validate", "absent"], 2),
        (["train", "--steps", "0"], 2),
        (["show", "nonsense"], 1),
        (["train", "--resume"], 1),
        (["--home", "task.toml", "run"], 1),
    ],
)
def test_an_error_is_a_message_and_an_exit_code(lab, arguments, code):
    exit_code, out, err = lab.cli(*arguments, "--json")
    assert (exit_code, list(json.loads(out))) == (code, ["error"])
    assert "Traceback" not in err and "--debug" not in err


def test_debug_shows_the_traceback(lab):
    assert "Traceback" in lab.cli("--debug", "show", "nonsense")[2]


def test_commands_that_only_read_create_no_home(lab):
    for command in ("plugins", "tasks", "runs", "costs", "doctor", "config show"):
        assert lab.json(*command.split()) is not None
    assert not lab.home.exists()


def test_config_show_gives_each_values_source(lab, monkeypatch):
    monkeypatch.setenv("TRAINWRIGHT_HOME", "elsewhere")
    rows = {row["key"]: (row["value"], row["source"]) for row in lab.json("--set", "seed=3", "config", "show")}
    assert rows["home"] == ("elsewhere", "TRAINWRIGHT_HOME")
    assert rows["seed"] == (3, "--set")
    assert rows["inner.type"] == ("stand_in", "trainwright.toml")
    assert rows["provider.cpu_jobs"] == (1, "default")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has Landlock")
def test_without_a_sandbox_nothing_runs_unless_the_user_insists(lab, monkeypatch):
    disable_landlock = "from _box.sandbox import confine; confine._landlock = lambda *_: False"
    monkeypatch.setattr(launch, "_BOOT", f"{launch._BOOT}{disable_landlock}; ")
    assert "--unsafe-no-sandbox" in lab.json("run", code=1)["error"]
    assert not lab.arrivals("baseline")
    assert lab.json("run", "--unsafe-no-sandbox")["status"] == "completed"


def test_train_resumes_with_its_own_settings(lab):
    first = lab.json(*TRAIN, "--steps", "1", "--seed", "5")
    resumed = lab.json("train", "--resume", "--steps", "3")
    assert (resumed["id"], resumed["steps"][0], resumed["simulated"]) == (first["id"], first["steps"][0], True)
    assert [(step["step"], step["episodes"]) for step in resumed["steps"]] == [(1, 2), (2, 2), (3, 2)]
    rewards = [lab.json("show", episode)["reward"] for episode in resumed["steps"][2]["episode_ids"]]
    assert resumed["steps"][2]["mean_reward"] == sum(rewards) / 2
    assert lab.json("show", first["id"]) == lab.json("show", "latest") == resumed


@pytest.mark.parametrize(
    "change, cause",
    [("reward.no_submission=-1", "reward.no_submission"), ("seed=1", "seed"), ("provider.type=local", "baselines")],
)
def test_a_resumed_run_cannot_change_what_it_measures(lab, change, cause):
    lab.json(*TRAIN, "--steps", "1")
    assert cause in lab.json("train", "--resume", "--steps", "2", "--set", change, code=2)["error"]


def test_a_held_out_task_cannot_be_trained_on(lab):
    assert "held out" in lab.json(*TRAIN, "--set", "outer.held_out=['task.toml']", code=2)["error"]


@pytest.mark.parametrize("command", ["--help", "plugins", "tasks", "config show"])
def test_commands_that_only_read_import_no_heavy_library(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "trainwright", *command.split()]
    process = subprocess.run(arguments, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert process.returncode == 0 and "trainwright_torch.config" in imported
    assert not imported & {"torch", "transformers", "peft", "numpy", "openai", "huggingface_hub"}


def scored_prompts(episode):
    lines = Path(episode["path"], "hidden_eval.jsonl").read_text().splitlines()
    return {json.loads(line)["item"]["prompt"] for line in lines}


def test_the_test_split_is_for_reports_and_never_for_training(lab):
    hidden, test = lab.json("run"), lab.json("run", "--set", "eval.split=test")
    assert (hidden["split"], test["split"], test["cached"]) == ("hidden", "test", True)
    assert (len(lab.arrivals("train")), len(lab.arrivals("evaluate"))) == (1, 2)
    assert not scored_prompts(hidden) & scored_prompts(test)
    assert "test split" in lab.json(*TRAIN, "--set", "eval.split=test", code=2)["error"]


@pytest.mark.parametrize(
    "name, code", [("calc_chain", 2), ("core", 2), ("../out", 2), ("My Family", 2), ("none", 2), ("taken", 1)]
)
def test_new_refuses_a_name_that_would_not_work(lab, name, code):
    (lab.folder / "trainwright-taken").mkdir()
    before = sorted(lab.folder.rglob("*"))
    assert lab.json("new", "family", name, code=code)["error"]
    assert sorted(lab.folder.rglob("*")) == before


def test_help_lists_each_command_under_its_purpose_with_a_whole_sentence(lab):
    printed = lab.cli("--help")[1]
    sections = dict(re.findall(r"^(\w.*):\n((?:  .*\n)+)", printed, re.MULTILINE))
    names = {heading: re.findall(r"^  (\w\S*)", text, re.MULTILINE) for heading, text in sections.items()}
    assert names["Train an agent"][:2] == ["run", "train"]
    assert {"view", "show"} <= set(names["Look at the results"])
    assert "Other commands" not in names
    assert "..." not in printed.partition("\n")[2]


def test_a_suggested_command_repeats_the_options_that_it_takes_and_works(lab):
    options = ("--home", "my home", "--provider", "simulator", "--seed", "3")
    lab.cli("init", "my job", "--starter")
    _, out, err = lab.cli("experiment", "my job", *options)
    suggested = shlex.split(err.splitlines()[-1].partition("run: ")[2])
    assert suggested == ["trainwright", "submit", "my job", *options] and "run: " not in out
    _, out, err = lab.cli(*suggested[1:])
    assert "(cached)" in out
    assert err.endswith("run: trainwright view --home 'my home'\n")


def test_nothing_is_suggested_with_json_or_if_the_command_is_not_installed(lab, monkeypatch):
    assert "run: " not in "".join(lab.cli("run", "--provider", "simulator", "--json")[1:])
    monkeypatch.setattr("trainwright.defaults.VIEW_COMMAND", "absent")
    assert "run: " not in "".join(lab.cli("run", "--provider", "simulator")[1:])


def test_one_long_cell_does_not_pad_the_other_rows(lab):
    assert format_table([("a", "x" * 400, "b"), ("a", "xx", "b"), ("a", "x", "b")]).splitlines()[1:] == [
        "a  xx  b",
        "a  x   b",
    ]
    printed = lab.cli("config", "show", "--set", "provider.type=mock")[1]
    assert max(map(len, printed.splitlines())) > 200 and " " * 60 not in printed


def test_a_report_gives_each_stage_its_own_steps_and_learning_rate():
    stages = (
        tw.StoredStage(method="sft", steps=200, batch_size=16, learning_rate=1e-3),
        tw.StoredStage(method="grpo", steps=12, batch_size=32, learning_rate=1e-4),
    )
    settings = tw.JobSettings(base_model="toy", steps=212, learning_rate=1e-3, stage=stages)
    report = episode_report(testing.record(0.9).model_copy(update={"settings": settings}))
    lines = [" ".join(line.split()) for line in report.splitlines()]
    assert {"job toy", "stage 1 sft, 200 steps at lr 0.001", "stage 2 grpo, 12 steps at lr 0.0001"} <= set(lines)
    assert "212" not in report
    assert "toy, 12 steps at lr 0.0001" in episode_report(testing.record(0.9))


def test_status_says_whether_a_request_is_a_baseline_a_training_or_an_evaluation(lab):
    kinds_by_stage = {"baseline": "baseline", "train": "training", "evaluate": "evaluation"}
    for stage in kinds_by_stage:
        lab.hold(stage)
    process = lab.spawn("run")
    for stage, kind in kinds_by_stage.items():
        wait_until(lambda stage=stage: lab.arrivals(stage))
        printed = lab.cli("status")[1]
        assert f"{kind}s: 1 running\n" in printed
        assert kind == "baseline" or f"{kind} for {lab.json('show', 'latest')['id']}: " in printed
        lab.release(stage)
    assert process.wait() == 0


def test_a_table_aligns_wide_characters_and_shows_markup_and_control_sequences_as_text():
    table = format_table([("日本語", "[bold]x[/] :smile:", 1), ("  a", "\x1b[2J\tb\nc", None)])
    assert table.splitlines() == [
        "日本語  [bold]x[/] :smile:  1",
        "  a     \\x1b[2J b c         -",
    ]


def test_a_table_is_not_wrapped_or_coloured_in_a_narrow_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "dumb")
    long_text = " ".join(["word"] * 1000)
    assert format_table([(long_text, "end")]) == f"{long_text}  end"


@hypothesis.given(strategies.lists(strategies.text(max_size=8), min_size=1, max_size=5))
def test_a_table_keeps_every_cell_whole_and_on_its_own_line(cells):
    lines = format_table([(cell, "|") for cell in cells]).split("\n")
    assert len({cell_len(line) for line in lines}) == 1
    for cell, line in zip(cells, lines, strict=True):
        assert line.split() == [*printable(cell).split(), "|"]


def test_a_paid_agents_real_dollars_are_shown_apart_from_its_simulated_jobs(lab):
    lab.allow(max_jobs=2)
    episode = asyncio.run(paid_agent.play("provider={type='mock', speed=100000}"))
    real_usd = len(paid_agent.TURNS) * paid_agent.USD_A_TURN
    summary = lab.json("show", episode.id)
    assert summary["simulated_usd"] == pytest.approx(summary["cost_usd"] - real_usd) and summary["simulated_usd"] > 0
    assert f"{format_usd(real_usd)}, and $" in lab.cli("show", episode.id)[1]


def test_status_says_how_to_resume_a_run_that_has_stopped(lab):
    settings = ("--provider", "simulator", "--set", "outer.type=repeater")
    run = lab.json("train", *settings, "--steps", 1)
    assert "--resume" not in lab.cli("status")[1]
    with contextlib.closing(tw.Home(lab.home)) as home:
        home.database.rows("DELETE FROM steps")
    assert f"trainwright train --resume {run['id']}" in lab.cli("status")[1]
