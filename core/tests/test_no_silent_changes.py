"""The task and the reward never change without a word."""

import shutil
from pathlib import Path

import pytest

from lab import TASK

SIMULATED = ("--provider", "simulator")


def test_a_workspace_is_trained_on_the_task_that_it_was_written_for(lab):
    lab.json("init", "job", "--starter", "--task", "calc_chain:small", "--base-model", "./strong")
    code, _, said = lab.cli("submit", "job", *SIMULATED)
    episode = lab.json("show", "latest")
    assert (code, episode["task"], Path(episode["base_model"]).name) == (0, "calc_chain:small", "strong")
    assert "written for" not in said


def test_a_workspace_finds_its_task_file_from_another_folder_and_after_a_move(lab, monkeypatch):
    Path("project").mkdir()
    Path("project/mine.toml").write_text("family = 'calc_chain'\nlevel = 'small'\neval_items = 7")
    lab.json("init", "project/job", "--starter", "--task", "project/mine.toml")
    shutil.move("project", "moved")
    monkeypatch.chdir("moved/job")
    assert lab.json("submit", ".", *SIMULATED)["eval_items"] == 7


def test_another_task_or_a_changed_one_is_used_with_a_warning(lab):
    lab.json("init", "job", "--starter")
    assert "written for calc_chain:tiny: it is now used for" in lab.cli("validate", "job", "--task", "triage")[2]
    Path("task.toml").write_text(TASK.replace("64", "32"))
    assert "another version of its task" in lab.cli("validate", "job")[2]


def test_a_damaged_record_of_the_task_is_named(lab):
    lab.json("init", "job", "--starter")
    Path("job/.trainwright-task.json").write_text("{")
    assert ".trainwright-task.json is damaged" in lab.json("validate", "job", code=2)["error"]


@pytest.mark.parametrize(
    "overrides, warns",
    [
        (["reward.weights.train_speed=0.1"], True),
        (["reward.weights={train_speed=0.1}"], False),
        ([f"reward.weights.{name}=0.1" for name in ("train_speed", "validation", "job_quality")], False),
    ],
)
def test_setting_one_weight_says_that_the_others_are_dropped(lab, overrides, warns):
    _, _, said = lab.cli("run", *SIMULATED, *(part for override in overrides for part in ("--set", override)))
    assert ("The reward in force is 0.1 x train_speed\n" in said) == warns
