"""What survives when a real `trainwright` process is interrupted or killed, or when several share a home."""

import contextlib
import json
import os
import signal
import sqlite3
from pathlib import Path

import psutil
import pytest

from lab import alive, install, wait_until


def start_and_hold(lab, stage, command=("run",)):
    """Start a command, and return its process once its job is waiting at this stage."""
    lab.hold(stage)
    process = lab.spawn(*command)
    wait_until(lambda: lab.arrivals(stage))
    return process


def final_output(process):
    """Wait for a command to succeed, and return its parsed JSON output."""
    out, err = process.communicate(timeout=120)
    assert process.returncode == 0, err
    return json.loads(out)


def count_rows(lab, table):
    with contextlib.closing(sqlite3.connect(lab.home / "trainwright.db")) as connection:
        return connection.execute(f"SELECT COUNT(*) FROM {table}").fetchone()[0]


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
@pytest.mark.slow
def test_a_stop_signal_leaves_no_process_and_keeps_the_baseline_and_the_workspace(lab, signal_number):
    process = start_and_hold(lab, "train")
    children = psutil.Process(process.pid).children(recursive=True)
    assert len(children) == 2  # These are the runner and its sandbox's guest.
    os.killpg(process.pid, signal_number)
    _, err = process.communicate(timeout=60)
    assert process.returncode == 128 + signal_number
    assert "Traceback" not in err
    assert "its baseline is kept; the agent's" in err and "had no checkpoint yet, and will start again" in err
    assert "trainwright run --resume ep-" in err
    assert not any(map(alive, children))
    lab.release("train")
    (episode,) = lab.json("runs")
    assert (episode["status"], episode["error"], episode["reward"]) == ("unfinished", "interrupted", None)
    assert lab.json("submit", f"{episode['path']}/workspace")["status"] == "completed"
    assert len(lab.arrivals("baseline")) == 1


def test_ctrl_c_names_the_step_from_which_training_will_resume(lab):
    install(lab.site, "long-jobs", "long_jobs")
    command = ("run", "--set", "inner.type=interruptible")
    process = lab.spawn(*command)
    wait_until(lambda: list(lab.home.glob("**/checkpoint.tar")))
    os.killpg(process.pid, signal.SIGINT)
    assert "its training is kept up to step 1. To continue" in process.communicate(timeout=60)[1]
    episode = lab.json(*command, "--resume")
    assert "resuming after 1 steps" in Path(episode["path"], "job.log").read_text()


def test_ctrl_c_during_the_evaluation_keeps_the_training(lab):
    process = start_and_hold(lab, "evaluate")
    os.killpg(process.pid, signal.SIGINT)
    assert "its training has finished, and is kept" in process.communicate(timeout=60)[1]
    lab.release("evaluate")
    assert lab.json("run")["status"] == "completed"
    assert (len(lab.arrivals("train")), len(lab.arrivals("evaluate"))) == (1, 2)
    assert not [path for path in (lab.home / "providers/local").iterdir() if path.is_dir()]


@pytest.mark.parametrize("command", [("run",), ("worker", "--once")])
@pytest.mark.slow
def test_a_job_outlives_the_killed_command_that_started_it_and_is_not_paid_for_twice(lab, command):
    process = start_and_hold(lab, "train")
    process.kill()
    process.wait()
    lab.release("train")
    final_output(lab.spawn(*command))
    assert lab.json("run")["status"] == "completed"
    assert len(lab.arrivals("train")) == len(lab.arrivals("evaluate")) == 1
    entries = {row["kind"]: row["entries"] for row in lab.json("costs")["kinds"]}
    assert entries == {"baseline": 1, "job": 1, "evaluation": 1}


def test_a_separate_worker_runs_the_jobs_of_other_commands(lab):
    worker = lab.spawn("worker")
    wait_until((lab.home / "trainwright.db").exists)
    assert lab.json("runs") == []  # This command also waits until the worker has created the tables.
    wait_until(lambda: count_rows(lab, "workers"))
    process = start_and_hold(lab, "train")
    assert psutil.Process(lab.arrivals("train")[0]).ppid() == worker.pid
    lab.release("train")
    assert final_output(process)["status"] == "completed"


def test_a_shared_job_survives_ctrl_c_of_the_process_that_started_it(lab):
    first = start_and_hold(lab, "train")
    second = lab.spawn("run")
    wait_until(lambda: count_rows(lab, "waiters") == 2)
    os.killpg(first.pid, signal.SIGINT)
    first.communicate(timeout=60)
    lab.release("train")
    assert final_output(second)["status"] == "completed"
    assert len(lab.arrivals("train")) == 1


def test_a_run_is_trained_by_one_process_at_a_time(lab):
    start_and_hold(lab, "train", command=("train", "--outer", "repeater"))
    assert "another process" in lab.json("train", "--resume", code=1)["error"]
