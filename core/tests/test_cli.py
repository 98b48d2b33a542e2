import json
import subprocess
import sys

import pytest

from trainwright.sandbox import host as sandbox

CONTRACT = "id status reward terms attempts pre post best_pre uplift uplift_ci cost_usd cached simulated path"
TRAIN = ("train", "--outer", "repeater", "--provider", "simulator")


def test_run_prints_the_contracts_fields_and_can_be_looked_up_again(lab):
    episode = lab.json("run")
    assert episode.keys() >= set(CONTRACT.split())
    assert (episode["status"], episode["agent"], episode["scripted"]) == ("completed", "reference", True)
    assert lab.json("show", episode["id"][-8:]) == lab.json("show", "latest") == episode
    assert "no training run yet" in lab.json("evaluate", "latest", code=1)["error"]
    assert [row["id"] for row in lab.json("runs")] == [episode["id"]]
    assert [kind["kind"] for kind in lab.json("costs")["kinds"]] == ["baseline", "job"]
    assert lab.json("baselines")[0]["score"] == episode["pre"]
    events = [json.loads(line)["event"] for line in (lab.home / "trainwright.log").read_text().splitlines()]
    assert events[-1] == "episode_ended"


def test_a_person_gets_progress_and_a_summary(lab):
    code, out, err = lab.cli("run")
    assert code == 0
    assert "agent turn 1" in err
    for part in ("reference (scripted)", "→", "95% interval", "job_quality", "tokens", "$0.00", str(lab.home)):
        assert part in out


def test_the_same_steps_by_hand(lab):
    assert lab.cli("init", "blank")[0] == lab.cli("init", "my job", "--starter")[0] == 0
    problems = lab.json("validate", "blank", code=1)["problems"]
    assert problems and all(problem.keys() == {"code", "message", "file", "line"} for problem in problems)
    refused = lab.json("submit", "blank", code=1)
    assert (refused["status"], refused["post"], lab.arrivals("baseline")) == ("invalid", None, [])
    assert lab.json("validate", "my job") == {"ok": True, "problems": []}
    assert lab.json("submit", "my job")["status"] == "completed"
    job = lab.folder / "my job/job.toml"
    for path in (job, lab.folder / "my job/environment.py"):
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-16"))
    assert lab.json("submit", "my job")["cached"]


def test_init_overwrites_nothing(lab):
    (lab.folder / "mine").mkdir()
    (lab.folder / "mine/job.toml").write_text("precious")
    assert "already has job.toml" in lab.json("init", "mine", code=1)["error"]
    assert [path.read_text() for path in (lab.folder / "mine").iterdir()] == ["precious"]


def test_a_home_secrets_and_links_in_a_workspace_never_reach_the_job(lab):
    inside = ("--home", "job/runs", "--provider", "simulator")
    lab.cli("init", "job", "--starter")
    (lab.folder / "job/.env").write_text("KEY=secret")
    lab.json("submit", "job", *inside)
    episode = lab.json("submit", "job", *inside)
    assert sorted(path.name for path in (lab.folder / episode["path"] / "workspace").iterdir()) == [
        "environment.py",
        "job.toml",
    ]
    (lab.folder / "job/link").symlink_to(lab.folder / "task.toml")
    assert [(p["code"], p["file"]) for p in lab.json("validate", "job", code=1)["problems"]] == [("bad_file", "link")]


def test_agent_text_stays_text_in_the_terminal(lab):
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
    found, out, err = lab.cli(*arguments, "--json")
    assert (found, list(json.loads(out))) == (code, ["error"])
    assert "Traceback" not in err and "--debug" not in err


def test_debug_shows_the_traceback(lab):
    assert "Traceback" in lab.cli("--debug", "show", "nonsense")[2]


def test_looking_around_makes_no_home(lab):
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


@pytest.mark.skipif(sys.platform != "linux", reason="the layer is Linux's")
def test_without_a_sandbox_nothing_runs_unless_the_user_insists(lab, monkeypatch):
    off = "import _box.confine as c; c._landlock = lambda *_: False; from _box.worker"
    monkeypatch.setattr(sandbox, "_BOOT", sandbox._BOOT.replace("from _box.worker", off))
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
def test_looking_around_imports_nothing_heavy(command):
    run = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "trainwright", *command.split()], capture_output=True
    )
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.decode().splitlines()}
    assert run.returncode == 0 and "trainwright_torch.config" in imported
    assert not imported & {"torch", "transformers", "peft", "numpy", "openai", "huggingface_hub"}


def test_the_test_split_is_for_reports_and_never_for_training(lab):
    hidden, test = lab.json("run"), lab.json("run", "--set", "eval.split=test")
    assert (hidden["split"], test["split"], test["cached"]) == ("hidden", "test", False)
    prompts = [
        {
            json.loads(line)["item"]["prompt"]
            for line in (lab.folder / e["path"] / "hidden_eval.jsonl").read_text().splitlines()
        }
        for e in (hidden, test)
    ]
    assert not prompts[0] & prompts[1]
    assert "test split" in lab.json(*TRAIN, "--set", "eval.split=test", code=2)["error"]


@pytest.mark.parametrize(
    "name, code", [("calc_chain", 2), ("core", 2), ("../out", 2), ("My Family", 2), ("none", 2), ("taken", 1)]
)
def test_new_refuses_a_name_that_would_not_work(lab, name, code):
    (lab.folder / "trainwright-taken").mkdir()
    before = sorted(lab.folder.rglob("*"))
    assert lab.json("new", "family", name, code=code)["error"]
    assert sorted(lab.folder.rglob("*")) == before
