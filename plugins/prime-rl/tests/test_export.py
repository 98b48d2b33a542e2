"""Tests `trainwright export job`."""

import asyncio
import json
import tomllib
from pathlib import Path

import pytest

from lab import TASK
from stand_ins import SUBMIT, Script, edit


@pytest.fixture
async def episode(lab):
    notes = ("write_file", {"path": "data/notes.txt", "content": "café"})
    return await lab.episode(Script(notes, SUBMIT))


def test_an_export_holds_the_job_as_submitted_and_no_hidden_item(lab, episode):
    (Path(episode.path) / "workspace/environment.py").write_text("edited afterwards")
    folder = Path(lab.json("export", "job", episode.id[-8:], "new/my job")["path"])
    config = tomllib.loads((folder / "rl.toml").read_text())
    package = folder / config["orchestrator"]["train"]["source"][0]["env"]["taskset"]["id"]
    assert (config["max_steps"], config["model"]["name"]) == (episode.settings.steps, episode.settings.base_model)
    assert "def make_task" in (package / "workspace/environment.py").read_text()
    assert (package / "workspace/data/notes.txt").read_text("utf-8") == "café"
    texts = [path.read_text("utf-8") for path in folder.rglob("*") if path.is_file()]
    transcripts = Path(episode.path, "hidden_eval.jsonl").read_text().splitlines()
    hidden_items = [json.loads(line)["item"] for line in transcripts]
    assert not any(item["prompt"] in text for item in hidden_items for text in texts)
    assert not any("import trainwright" in text or "from trainwright" in text for text in texts)


def test_an_export_fills_an_empty_folder_and_never_overwrites_files(lab, episode):
    Path("mine").mkdir()
    lab.json("export", "job", episode.id, "mine")
    Path("mine/rl.toml").write_text("my changes")
    assert "not an empty folder" in lab.json("export", "job", episode.id, "mine", code=1)["error"]
    assert Path("mine/rl.toml").read_text() == "my changes"


def test_a_failed_export_says_why_and_writes_nothing(lab):
    (lab.folder / "task.toml").write_text(TASK + "[limits]\nmax_temperature = 5\n")
    agent = Script(edit("temperature = 1.0", "temperature = 3.0"), SUBMIT)
    above_temperature_limit = asyncio.run(lab.episode(agent, "provider.type=simulator"))
    never_submitted = asyncio.run(lab.episode(Script(), "provider.type=simulator"))
    causes = {
        above_temperature_limit.id: "temperature",
        never_submitted.id: "has no job",
        "ep-": "several episodes",
        "zzz": "no episode",
    }
    for episode_id, cause in causes.items():
        assert cause in lab.json("export", "job", episode_id, "out", code=1)["error"]
    assert not Path("out").exists()
