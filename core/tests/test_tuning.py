import json
import shutil
from pathlib import Path


def test_improve_ends_with_a_model_that_repeats_its_score_away_from_its_home(lab):
    Path("strong/tokenizer_config.json").write_text('{"chat_template": "plain"}')
    found = lab.json("improve", "--base-model", "strong", "--budget", 0, "--max-jobs", 2)
    assert found["improved"] and found["post_ci"][0] < found["post"] < found["post_ci"][1] and found["uplift_ci"][0] > 0
    assert Path(found["adapter"], "skill").read_text() == "93"
    assert lab.json("validate", found["job"], "--base-model", "strong")["ok"]
    assert lab.json("improve", "--base-model", "strong", "--budget", 0, "--max-jobs", 2) == found
    assert len(lab.arrivals("evaluate")) == 3

    lab.json("export", "model", found["id"][-8:], "my model")
    assert "already exists" in lab.json("export", "model", "latest", "my model", code=1)["error"]
    shutil.copy(Path(found["path"], "hidden_eval.jsonl"), "questions.jsonl")
    shutil.rmtree(lab.home)
    assert lab.json("predict", "my model", "--file", "questions.jsonl")["score"] == found["post"]
    assert lab.cli("predict", "my model", "Start with 2. Add 3.", "Start with 4. Add 4.")[:2] == (0, "5\n8\n")
    assert not lab.home.exists()

    Path("strong/config.json").write_text("{}")
    assert "is gone or has changed" in lab.json("predict", "my model", "?", code=1)["error"]
    manifest = Path("my model/trainwright.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 2}))
    assert "newer format" in lab.json("predict", "my model", "?", code=2)["error"]
    assert "export model" in lab.json("predict", "weak", "?", code=2)["error"]


def test_improve_says_when_nothing_beat_the_base_model(lab):
    Path("weak/config.json").write_text('{"skill": 100}')
    code, printed, _ = lab.cli("improve", "--max-jobs", 1)
    assert code == 0 and "Nothing beat the base model" in printed and "adapter" not in printed


def test_improve_spends_no_more_than_its_budget(lab):
    mock = (
        "--set",
        "provider={type='mock', speed=100000, max_pods=1, job_minutes=[25, 25], ladder=[{gpu='NVIDIA A40'}]}",
    )
    assert "does not cover" in lab.json("improve", "--budget", 0.01, *mock, code=1)["error"]
    found = lab.json("improve", "--budget", 2.4, "--max-jobs", 4, *mock)
    assert found["status"] == "completed" and found["adapter"] is None
    assert any("budget" in (experiment["error"] or "") for experiment in found["experiments"])
    assert 0.3 < lab.json("costs")["simulated_usd"] <= 2.4


def test_a_simulated_job_has_no_model_to_export(lab):
    lab.json("run", "--provider", "simulator")
    assert "was simulated" in lab.json("export", "model", "latest", "model", code=1)["error"]
