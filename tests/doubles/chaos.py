"""Runs workers on a faulty mock cloud, kills them at random, and audits the home and the cloud afterwards."""

import collections
import contextlib
import json
import random
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import trainwright as tw
from clouds import enqueue, mock_cloud

SPEED = 400
FAULTS = {
    "throttled": 0.05,
    "unclear_create": 0.15,
    "ignored_delete": 0.1,
    "bad_host": 0.05,
    "stalled_pull": 0.03,
    "losses_per_pod_hour": 0.3,
}
WORKER = Path(__file__).with_name("chaos_worker.py")


def run_with_chaos(path, jobs, kills, seed, outage_hours=0):
    """Let two workers share a queue of jobs in the home at `path`, and return the audit's report.

    Each kill happens once a random number of jobs is done. It hits one worker or both, which are then restarted. With
    `outage_hours`, the middle kill hits both, and no worker runs for that much simulated time.
    """
    enqueue(path, jobs, episode_usd=10)
    settings = {"speed": SPEED, "seed": seed, **{f"faults.{name}": chance for name, chance in FAULTS.items()}}
    command = [sys.executable, WORKER, "worker", "--once", "--home", path, "--provider", "mock"]
    command += [f"--set=provider.{name}={value}" for name, value in settings.items()]
    rng = random.Random(seed)
    workers = []
    with contextlib.closing(tw.Home(path)) as home, (path / "workers.log").open("w") as log:
        try:
            workers += [subprocess.Popen(command, stdout=log, stderr=log) for _ in range(2)]
            for kill, jobs_done in enumerate(sorted(rng.sample(range(1, jobs * 3 // 4), kills))):
                wait_for_jobs(home, jobs_done, workers)
                time.sleep(rng.uniform(0, 0.5))
                is_long_outage = outage_hours and kill == kills // 2
                killed = rng.choice([[0], [1], [0, 1], [0, 1]])
                for index in [0, 1] if is_long_outage else killed:
                    workers[index].kill()
                    workers[index].wait()
                if is_long_outage:
                    skip_simulated_time(home, 3600 * outage_hours)
                for index in [0, 1] if is_long_outage else killed:
                    workers[index] = subprocess.Popen(command, stdout=log, stderr=log)
            assert [worker.wait(900) for worker in workers] == [0, 0]
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
        return audit(home)


def skip_simulated_time(home, seconds):
    (database,) = (home.path / "providers/mock").glob("*.db")
    with contextlib.closing(sqlite3.connect(database)) as connection, connection:
        connection.execute("UPDATE clock SET simulated = simulated + ?, real = ?", (seconds, time.time()))


def wait_for_jobs(home, count, workers):
    """Wait until `count` jobs are done, or until every worker has exited."""
    while home.queue.counts().get("done", 0) < count and any(worker.poll() is None for worker in workers):
        time.sleep(0.01)


def audit(home):
    """Report what the home recorded, beside the cloud's own statement."""
    trainings = [entry for entry in home.ledger.entries() if entry["kind"] == "job" and entry["input_tokens"]]
    trainings_by_episode = collections.Counter(entry["episode"] for entry in trainings)
    pods = [json.loads(row[0]) for row in home.database.rows("SELECT record FROM pods")]
    return {
        "states": home.queue.counts(),
        "times_recorded": sorted(set(trainings_by_episode.values())),
        "recorded": len(trainings_by_episode),
        "held": home.database.value("SELECT (SELECT COUNT(*) FROM holds) + (SELECT COUNT(*) FROM pod_jobs)"),
        "ledger_usd": home.ledger.total_usd(simulated=True),
        "reasons": collections.Counter(pod["reason"].partition(":")[0] for pod in pods),
        **mock_cloud(home.path, SPEED).statement(),
    }


def assert_nothing_lost_or_leaked(report, jobs):
    """Check that each job was recorded once, that no pod or held money remains, and that the ledger is the bill."""
    assert (report["states"], report["recorded"], report["times_recorded"]) == ({"done": jobs}, jobs, [1]), report
    assert (report["running"], report["held"]) == (0, 0), report
    assert abs(report["ledger_usd"] / report["usd"] - 1) < 0.01, report
    # A job is started again only if its pod was lost.
    assert 0 < report["jobs"] - jobs <= report["reasons"]["the pod was lost"], report
