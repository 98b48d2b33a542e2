"""Tests improve, export model and predict through the command line."""

import json
import shutil
from pathlib import Path

import pytest

import stand_ins
import trainwright as tw
from trainwright import testing
from trainwright.commands import format_usd
from trainwright_improve.commands import COMMANDS


class TestCommands(testing.CommandSuite):
    @pytest.fixture(autouse=True, params=COMMANDS, ids=lambda command: command.name)
    def each_command(self, request):
        self.plugin = request.param


def test_an_improved_model_can_be_exported_and_repeats_its_score_without_the_home(lab):
    Path("strong/tokenizer_config.json").write_text('{"chat_template": "plain"}')
    improve = ("improve", "--base-model", "strong", "--budget", 0, "--max-jobs", 2)
    result = lab.json(*improve)
    assert result["improved"]
    assert result["post_ci"][0] < result["post"] < result["post_ci"][1]
    assert result["uplift_ci"][0] > 0
    assert Path(result["adapter"], "skill").read_text() == "93"
    assert lab.json("validate", result["job"], "--base-model", "strong")["ok"]

    # The same command gives the stored result, and runs nothing again.
    assert lab.json(*improve) == result
    assert len(lab.arrivals("train")) == 2
    # The stand-in trainer gives both experiments equal weights, so they share one dev evaluation. The other is hidden.
    assert len(lab.arrivals("evaluate")) == 2

    lab.json("export", "model", result["id"][-8:], "my model")
    assert "already exists" in lab.json("export", "model", "latest", "my model", code=1)["error"]
    shutil.copy(Path(result["path"], "hidden_eval.jsonl"), "questions.jsonl")
    shutil.rmtree(lab.home)
    assert lab.json("predict", "my model", "--file", "questions.jsonl")["score"] == result["post"]
    code, printed, _ = lab.cli("predict", "my model", "Start with 2. Add 3.", "Start with 4. Add 4.")
    assert (code, printed) == (0, "5\n8\n")
    assert not lab.home.exists()

    # A folder that can no longer give the same answers is refused.
    Path("strong/config.json").write_text("{}")
    assert "is gone or has changed" in lab.json("predict", "my model", "?", code=1)["error"]
    manifest = Path("my model/trainwright.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    assert "newer format" in lab.json("predict", "my model", "?", code=2)["error"]


def test_predict_refuses_a_folder_that_was_not_exported(lab):
    assert "export model" in lab.json("predict", "weak", "?", code=2)["error"]


@pytest.mark.parametrize("text", ["", "{", "[]", '{"format": 1}'])
def test_predict_refuses_a_damaged_manifest(lab, text):
    Path("weak/trainwright.json").write_text(text)
    assert "trainwright.json is damaged" in lab.json("predict", "weak", "?", code=2)["error"]


def test_a_merged_export_uses_the_configured_evaluator_if_it_can_merge_and_otherwise_torch(lab, monkeypatch):
    def merge(evaluator, model, adapter, folder):
        (folder / "config.json").write_text(json.dumps({"merged_by": evaluator.name}))

    def merged_by(folder):
        lab.json("export", "model", "latest", folder, "--merged")
        return json.loads(Path(folder, "config.json").read_text())["merged_by"]

    lab.json("run")
    monkeypatch.setattr(tw.Registry().get("evaluator", "torch"), "merge", merge)
    assert merged_by("first") == "torch"
    monkeypatch.setattr(stand_ins.Evaluator, "merge", merge)
    assert merged_by("second") == "stand_in"


def test_improve_says_when_nothing_beat_the_base_model(lab):
    Path("weak/config.json").write_text('{"skill": 100}')
    code, printed, _ = lab.cli("improve", "--max-jobs", 1)
    assert code == 0
    assert "Nothing beat the base model" in printed
    assert "adapter" not in printed


def test_improve_spends_no_more_than_its_budget(lab):
    provider = "provider={type='mock', speed=100000, max_pods=1, job_minutes=[25, 25], ladder=[{gpu='NVIDIA A40'}]}"
    assert "does not cover" in lab.json("improve", "--budget", 0.01, "--set", provider, code=1)["error"]
    result = lab.json("improve", "--budget", 2.4, "--max-jobs", 4, "--set", provider)
    assert result["status"] == "completed"
    assert result["adapter"] is None
    assert any("budget" in (experiment["error"] or "") for experiment in result["experiments"])
    assert 0.3 < lab.json("costs")["simulated_usd"] <= 2.4
    printed = " ".join(lab.cli("improve", "--budget", 2.4, "--max-jobs", 4, "--set", provider)[1].split())
    assert f"episode's cost {format_usd(0)} simulated cost {format_usd(result['cost_usd'])}" in printed


def test_a_simulated_job_has_no_model_to_export(lab):
    lab.json("run", "--provider", "simulator")
    assert "was simulated" in lab.json("export", "model", "latest", "model", code=1)["error"]
