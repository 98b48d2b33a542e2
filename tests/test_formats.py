"""What users stored with any release still opens.

`home-N` has a home, a model, and what was printed then. `checkpoints-N` has a toy agent, and a run of it under each
outer trainer, stopped after step 1. Tinker's has the episodes of step 2 too, whose update failed.
"""

import contextlib
import json
import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fake_tinker import FakeTinker as PaperTinker
from trainwright.store.home import Home
from trainwright.store.migrations import MIGRATIONS

FIXTURES = Path(__file__).parent / "fixtures"

pytestmark = pytest.mark.parametrize("version", range(1, len(MIGRATIONS) + 1))


def unpack(name):
    with tarfile.open(FIXTURES / f"{name}.tar.gz") as archive:
        archive.extractall(filter="data")
    Path("trainwright.toml").unlink()


def covers(now, then):
    """Later releases may add fields."""
    if isinstance(then, dict):
        return all(key in now and covers(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(covers, now, then))
    return now == (pytest.approx(then) if isinstance(then, float) else then)


def test_a_home_of_each_format_opens_whole_and_goes_on(lab, version):
    unpack(f"home-{version}")
    for command in ("runs", "costs"):
        then = json.loads(Path(f"seen/{command}.json").read_text().replace("HOME", json.dumps(str(lab.home))[1:-1]))
        assert covers(lab.json(command), then), command
    real = next(entry for entry in lab.json("runs") if entry.get("status") == "completed" and not entry["simulated"])
    assert Path(real["path"], "adapter").is_dir()
    assert Path(lab.json("export", "job", real["id"], "exported")["path"], "rl.toml").is_file()
    questions = ("--file", Path(real["path"], "hidden_eval.jsonl"), "--set", "evaluator.type=stand_in")
    assert lab.json("predict", "model", *questions)["score"] == real["post"]
    assert lab.json("report", "latest")["left_out"] == 0
    assert lab.json("pods", "down") == []
    assert lab.json("worker", "--once", "--provider", "mock") == {"finished": 1}
    assert len(lab.json("train", "--resume", "--steps", 2)["steps"]) == 2
    with contextlib.closing(Home(lab.home)) as home:
        assert home.format == len(MIGRATIONS)


def test_a_local_run_of_each_format_goes_on_from_its_weights_and_its_optimizer(lab, version):
    unpack(f"checkpoints-{version}")
    run = lab.json("train", "--resume", Path("seen/local").read_text(), "--steps", 2)
    folders = [Path(run["path"], step["checkpoint"]) for step in run["steps"]]
    before, after = (load_file(folder / "adapter_model.safetensors") for folder in folders)
    # Adam moves no weight by much more than the learning rate, which is 0.0002.
    assert 0 < max((after[name] - before[name]).abs().max() for name in before) < 0.00021
    assert {int(state["step"]) for state in torch.load(folders[1] / "optimizer.pt")["state"].values()} == {2}


def test_a_tinker_run_of_each_format_goes_on_with_the_tokens_that_were_paid_for(lab, monkeypatch, version):
    unpack(f"checkpoints-{version}")
    paper = PaperTinker(monkeypatch, "agent")
    run = lab.json("train", "--resume", Path("seen/tinker").read_text(), "--steps", 2)
    assert (len(run["steps"]), paper.loaded) == (2, [("tinker://paper/step-0001", "weights and optimizer")])
    (update,) = paper.updates
    sent = sorted(datum.loss_fn_inputs["target_tokens"].tolist() for datum in update.data)
    assert not paper.sampled and sent == json.loads(Path("seen/tokens.json").read_text())
