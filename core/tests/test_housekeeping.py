"""Pruning a home, weights that are gone, and processes that are suspended."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import trainwright as tw
from lab import wait_until
from stand_ins import SUBMIT, Script, edit
from trainwright.store import database

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux names the holder of a lock")


def adapters(lab):
    return {path.relative_to(lab.home).as_posix() for path in lab.home.rglob("adapter")}


def without_weights(rows):
    return [{name: value for name, value in row.items() if name != "weights"} for row in rows]


def test_prune_keeps_the_users_models_and_a_runs_best_and_every_record(lab):
    own = lab.json("run")
    lab.json("train", "--outer", "repeater", "--steps", 2)
    runs, costs, before = lab.json("runs"), lab.json("costs"), adapters(lab)

    planned = lab.json("prune", "--dry-run")
    assert adapters(lab) == before
    assert lab.json("prune") == planned | {"dry_run": False}
    assert len(planned["removed"]) == 3 and lab.json("prune")["removed"] == []
    assert (without_weights(lab.json("runs")), lab.json("costs")) == (without_weights(runs), costs)
    with contextlib.closing(tw.Home(lab.home)) as home:
        in_run = [episode for episode in home.episodes.matching() if episode.run]
        (best,) = [episode for episode in in_run if episode.weights == "stored"]
        assert best.post == max(episode.post for episode in in_run) and len(in_run) == 4
        assert home.episodes.get(own["id"]).weights_folder().is_dir()

    assert lab.json("prune", "--keep-best", 0)["freed_bytes"] > 0
    assert adapters(lab) == set()
    assert lab.json("show", own["id"])["post"] == own["post"]


@pytest.mark.slow
async def test_prune_keeps_the_chosen_experiment_and_the_training_of_an_episode_that_can_resume(lab):
    lab.allow(max_jobs=3)
    run, results = ("run_experiment", {}), ("get_results", {})
    chooser = await lab.episode(
        Script(run, edit("steps = 8", "steps = 2"), run, results, ("submit_job", {"experiment": 1}))
    )
    lab.fail("evaluate", "infra", "infra")
    stopped = await lab.episode(Script(edit("steps = 8", "steps = 3"), SUBMIT))

    removed = [Path(removal["path"]) for removal in lab.json("prune")["removed"]]
    assert len(removed) == 2 and Path(chooser.path, "experiments/2/adapter") in removed
    async with lab.engine() as engine:
        assert (await engine.resume_episode(stopped.id)).status == "completed"
    assert len(lab.arrivals("train")) == 3


def test_prune_removes_a_checkpoint_only_when_asked_and_creates_no_home(lab):
    assert lab.json("prune")["removed"] == [] and not lab.home.exists()
    lab.json("baselines")
    checkpoint = lab.home / "unfinished" / ("a" * 32) / "checkpoint.tar"
    tw.write_atomically(checkpoint, "12345")
    assert lab.json("prune")["freed_bytes"] == 0 and checkpoint.exists()
    assert lab.json("prune", "--unfinished")["freed_bytes"] == 5 and not checkpoint.exists()


@pytest.mark.parametrize("damage", ["deleted", "changed"])
@pytest.mark.slow
def test_weights_that_are_not_the_scored_ones_are_never_offered_and_can_be_trained_again(lab, damage):
    first = lab.json("improve", "--max-jobs", 1)
    assert first["weights"] == "stored"
    for folder in list(lab.home.rglob("adapter")):
        shutil.rmtree(folder) if damage == "deleted" else (folder / "skill").write_text("0")

    for command in (("improve", "--max-jobs", 1), ("export", "model", "latest", "out")):
        assert f"trainwright retry {first['id']}" in lab.json(*command, code=1)["error"]
    if damage == "deleted":
        assert lab.json("show", first["id"])["weights"] == "missing"
        assert "deleted" in lab.cli("show", first["id"])[1]
    assert lab.json("retry", first["id"])["post"] == first["post"]
    lab.json("export", "model", "latest", "out")


@needs_linux
def test_a_suspended_writer_is_named_and_the_wait_for_it_ends(lab, monkeypatch):
    monkeypatch.setattr(database, "_SILENT_SECONDS", 0.1)
    monkeypatch.setattr(database, "_SUSPENDED_SECONDS", 0.5)
    lab.json("baselines")
    code = "import os, signal, trainwright as tw\nwith tw.Home('runs').database.transaction(): os.kill(os.getpid(), 19)"
    with subprocess.Popen([sys.executable, "-c", code]) as writer:
        os.waitpid(writer.pid, os.WUNTRACED)
        try:
            exit_code, _, said = lab.cli("run")
        finally:
            writer.send_signal(signal.SIGCONT)
    assert exit_code == 1
    assert f"waiting: process {writer.pid} was suspended" in said and f"kill -CONT {writer.pid}" in said
    assert lab.json("run")["status"] == "completed"


def test_a_suspended_job_is_named_while_the_command_waits(lab):
    lab.hold("train")
    command = lab.spawn("run")
    (runner,) = wait_until(lambda: lab.arrivals("train"))
    os.kill(runner, signal.SIGSTOP)
    try:
        assert any(f"kill -CONT {runner}" in line for line in command.stderr)
    finally:
        os.kill(runner, signal.SIGCONT)
    lab.release("train")
    assert command.wait() == 0
