"""Whatever users stored with any release still opens. Each fixture was written by the code of its own format.

- `home-N` has a home of format N, an exported model, and what `runs` and `costs` printed for that home. From format 3
  on, its interrupted job has a file that is large enough to be stored apart.
- `checkpoints-N` has a toy agent, and a run of it under each outer trainer that was stopped after step 1. The Tinker
  run also has the episodes of step 2, whose update failed. These formats are numbered apart from the home's.
- `jobs-1` has a home of format 1 with three jobs: the starter, scored on the hidden split; an experiment of 3 steps,
  scored on the dev split; and the reference job, which finished on the local provider after its controller was killed.
- `models-N` has exported models of manifest format N, for data sets of labels and of numbers. Each folder also has
  questions, and in `seen.json` what `predict` returned for them and what it showed to a model that echoed them.
"""

import contextlib
import json
import shutil
import tarfile
from pathlib import Path
from typing import get_args

import pytest
import torch
from safetensors.torch import load_file

from echo_model import echo_questions
from fake_tinker import FakeTinker
from stand_ins import SUBMIT, Script, edit
from trainwright.store.home import Home
from trainwright.store.migrations import MIGRATIONS
from trainwright_improve import predict
from trainwright_improve.model_folder import Manifest, read_manifest

FIXTURES = Path(__file__).parent / "fixtures"

each_home_format = pytest.mark.parametrize("version", range(1, len(MIGRATIONS) + 1))
each_checkpoint_format = pytest.mark.parametrize("version", [1])
each_model_format = pytest.mark.parametrize("version", get_args(Manifest.model_fields["format"].annotation))


def unpack(name, *, keep_config=False):
    with tarfile.open(FIXTURES / f"{name}.tar.gz") as archive:
        archive.extractall(filter="data")
    if not keep_config:
        Path("trainwright.toml").unlink()


def covers(now, then):
    """Return whether a JSON value has everything that an older one had. Later releases may add fields."""
    if isinstance(then, dict):
        return all(key in now and covers(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(covers, now, then))
    return now == (pytest.approx(then) if isinstance(then, float) else then)


@each_home_format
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
        assert home.queue.counts().keys() == {"done"}
        with_jobs = [episode for episode in home.episodes.matching() if episode.passed]
        assert [home.episodes.recipe(episode).job.hash for episode in with_jobs] == [e.job_hash for e in with_jobs]


@each_model_format
async def test_an_exported_model_of_each_format_is_prompted_and_answers_as_it_did(lab, monkeypatch, version):
    unpack(f"models-{version}", keep_config=True)
    folders = list(Path("models").iterdir())
    assert [read_manifest(folder).format for folder in folders] == [version, version]
    for folder in folders:
        then = json.loads((folder / "seen.json").read_text())
        shown = echo_questions(monkeypatch)
        async with lab.engine() as engine:
            assert covers(await predict(engine, folder, folder / "questions.jsonl"), then["predict"]), folder
        assert shown == then["shown"], folder


@each_checkpoint_format
def test_a_local_run_of_each_format_goes_on_from_its_weights_and_its_optimizer(lab, version):
    unpack(f"checkpoints-{version}")
    run = lab.json("train", "--resume", Path("seen/local").read_text(), "--steps", 2)
    folders = [Path(run["path"], step["checkpoint"]) for step in run["steps"]]
    before, after = (load_file(folder / "adapter_model.safetensors") for folder in folders)
    # Adam moves no weight by much more than the learning rate, which is 0.0002.
    assert 0 < max((after[name] - before[name]).abs().max() for name in before) < 0.00021
    assert {int(state["step"]) for state in torch.load(folders[1] / "optimizer.pt")["state"].values()} == {2}


@each_checkpoint_format
def test_a_tinker_run_of_each_format_goes_on_with_the_tokens_that_were_paid_for(lab, monkeypatch, version):
    unpack(f"checkpoints-{version}")
    tinker = FakeTinker(monkeypatch, "agent")
    run = lab.json("train", "--resume", Path("seen/tinker").read_text(), "--steps", 2)
    assert (len(run["steps"]), tinker.loaded) == (2, [("tinker://paper/step-0001", "weights and optimizer")])
    (update,) = tinker.updates
    sent = sorted(datum.loss_fn_inputs["target_tokens"].tolist() for datum in update.data)
    assert not tinker.sampled and sent == json.loads(Path("seen/tokens.json").read_text())


async def test_a_job_that_finished_in_format_1_is_not_trained_again_for_any_split(lab):
    unpack("jobs-1", keep_config=True)
    hidden = await lab.episode(Script(SUBMIT))
    assert (hidden.post, hidden.cached, hidden.result.trained.overlap) == (0.5625, True, 0)
    assert Path(hidden.path, "hidden_eval.jsonl").is_file()
    assert lab.arrivals("baseline") == lab.arrivals("evaluate") == []

    test = await lab.episode(Script(SUBMIT), "eval.split=test")
    assert test.status == "completed"
    assert test.result.trained.overlap is None, "format 1 did not store the items that this job trained on"
    experiment = await lab.episode(Script(edit("steps = 8", "steps = 3"), SUBMIT))
    assert (experiment.status, experiment.result.trained.overlap) == ("completed", 0)
    assert (len(lab.arrivals("train")), len(lab.arrivals("evaluate"))) == (0, 2)


async def test_a_job_of_format_1_is_trained_again_only_if_its_weights_are_gone_and_needed(lab):
    unpack("jobs-1", keep_config=True)
    for adapter in list(lab.home.glob("jobs/*/adapter")):
        shutil.rmtree(adapter)
    assert (await lab.episode(Script(SUBMIT))).post == 0.5625
    assert lab.arrivals("train") == []
    assert (await lab.episode(Script(SUBMIT), "eval.split=test")).status == "completed"
    assert len(lab.arrivals("train")) == 1


@pytest.mark.parametrize("worker_comes_first", [False, True])
def test_an_episode_that_was_interrupted_in_format_1_is_finished_with_its_job(lab, worker_comes_first):
    unpack("jobs-1", keep_config=True)
    if worker_comes_first:
        assert lab.json("worker", "--once") == {"finished": 1}
    assert lab.json("run", "--resume")["status"] == "completed"
    assert lab.arrivals("train") == lab.arrivals("evaluate") == []
