"""Signals sent to real `trainwright` processes."""

import json
import os
import signal
import sqlite3

import psutil
import pytest

from lab import alive, wait_until


def reach(lab, stage, *arguments):
    lab.hold(stage)
    process = lab.spawn(*arguments or ["run"])
    wait_until(lambda: lab.arrivals(stage))
    return process


def outcome(process):
    out, err = process.communicate(timeout=120)
    assert process.returncode == 0, err
    return json.loads(out)


def count(lab, table):
    with sqlite3.connect(lab.home / "trainwright.db") as connection:
        return connection.execute(f"SELECT COUNT(*) FROM {table}").fetchone()[0]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
@pytest.mark.slow
def test_ctrl_c_leaves_no_process_and_keeps_the_baseline_and_the_workspace(lab, number):
    process = reach(lab, "train")
    children = psutil.Process(process.pid).children(recursive=True)
    assert len(children) == 2  # The runner and its sandbox.
    os.killpg(process.pid, number)
    _, err = process.communicate(timeout=60)
    assert (process.returncode, "Traceback" in err) == (128 + number, False)
    assert not any(map(alive, children))
    lab.release("train")
    (episode,) = lab.json("runs")
    assert (episode["status"], episode["error"], episode["reward"]) == ("unfinished", "interrupted", None)
    assert lab.json("submit", f"{episode['path']}/workspace")["status"] == "completed"
    assert len(lab.arrivals("baseline")) == 1


def test_ctrl_c_during_the_evaluation_keeps_the_training(lab):
    process = reach(lab, "evaluate")
    os.killpg(process.pid, signal.SIGINT)
    process.communicate(timeout=60)
    lab.release("evaluate")
    assert lab.json("run")["status"] == "completed"
    assert (len(lab.arrivals("train")), len(lab.arrivals("evaluate"))) == (1, 2)
    assert not [path for path in (lab.home / "providers/local").iterdir() if path.is_dir()]


@pytest.mark.parametrize("command", [("run",), ("worker", "--once")])
@pytest.mark.slow
def test_a_job_outlives_a_killed_controller_and_is_not_paid_for_twice(lab, command):
    process = reach(lab, "train")
    process.kill()
    process.wait()
    lab.release("train")
    outcome(lab.spawn(*command))
    assert lab.json("run")["status"] == "completed"
    assert len(lab.arrivals("train")) == len(lab.arrivals("evaluate")) == 1
    assert [kind["entries"] for kind in lab.json("costs")["kinds"]] == [1, 1]


def test_a_running_worker_takes_the_jobs(lab):
    worker = lab.spawn("worker")
    wait_until(lambda: (lab.home / "trainwright.db").exists() and lab.json("runs") == [] and count(lab, "workers"))
    process = reach(lab, "train")
    assert psutil.Process(lab.arrivals("train")[0]).ppid() == worker.pid
    lab.release("train")
    assert outcome(process)["status"] == "completed"


def test_a_shared_job_survives_ctrl_c_of_the_process_that_started_it(lab):
    first = reach(lab, "train")
    second = lab.spawn("run")
    wait_until(lambda: count(lab, "waiters") == 2)
    os.killpg(first.pid, signal.SIGINT)
    first.communicate(timeout=60)
    lab.release("train")
    assert outcome(second)["status"] == "completed"
    assert len(lab.arrivals("train")) == 1


def test_a_run_is_trained_by_one_process_at_a_time(lab):
    reach(lab, "train", "train", "--outer", "repeater")
    assert "another process" in lab.json("train", "--resume", code=1)["error"]
