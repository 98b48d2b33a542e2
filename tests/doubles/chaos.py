"""Workers on a faulty mock cloud, killed at random, and an audit of what is left."""

import collections
import contextlib
import json
import random
import subprocess
import sys
import time
from pathlib import Path

from clouds import enqueue, mock_cloud
from trainwright.store.home import Home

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


def storm(path, jobs, kills, seed):
    """Two workers share the queue. Each kill comes once a random number of jobs is done, and takes one or both."""
    enqueue(path, jobs, episode_usd=10)
    settings = {"speed": SPEED, "seed": seed, **{f"faults.{name}": chance for name, chance in FAULTS.items()}}
    command = [sys.executable, WORKER, "worker", "--once", "--home", path, "--provider", "mock"]
    command += [f"--set=provider.{name}={value}" for name, value in settings.items()]
    rng, workers = random.Random(seed), []
    with contextlib.closing(Home(path)) as home, (path / "workers.log").open("w") as log:
        try:
            workers += [subprocess.Popen(command, stdout=log, stderr=log) for _ in range(2)]
            for done in sorted(rng.sample(range(1, jobs * 3 // 4), kills)):
                while home.queue.counts().get("done", 0) < done and any(w.poll() is None for w in workers):
                    time.sleep(0.01)
                time.sleep(rng.uniform(0, 0.5))
                for index in rng.choice([[0], [1], [0, 1], [0, 1]]):
                    workers[index].kill()
                    workers[index].wait()
                    workers[index] = subprocess.Popen(command, stdout=log, stderr=log)
            assert [worker.wait(900) for worker in workers] == [0, 0]
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
        return audit(home)


def audit(home):
    cloud = mock_cloud(home.path, SPEED)
    paid = collections.Counter(e["episode"] for e in home.ledger.entries() if e["kind"] == "job" and e["input_tokens"])
    pods = [json.loads(row[0]) for row in home.database.rows("SELECT record FROM pods")]
    return {
        "states": home.queue.counts(),
        "times_recorded": sorted(set(paid.values())),
        "recorded": len(paid),
        "held": home.database.value("SELECT (SELECT COUNT(*) FROM holds) + (SELECT COUNT(*) FROM pod_jobs)"),
        "ledger_usd": home.ledger.total_usd(simulated=True),
        "reasons": collections.Counter(pod["reason"].partition(":")[0] for pod in pods),
        **cloud.statement(),
    }


def assert_sound(report, jobs):
    assert (report["states"], report["recorded"], report["times_recorded"]) == ({"done": jobs}, jobs, [1]), report
    assert (report["running"], report["held"]) == (0, 0), report
    assert abs(report["ledger_usd"] / report["usd"] - 1) < 0.01, report
    # A job starts again only where its pod was lost.
    assert 0 < report["jobs"] - jobs <= report["reasons"]["it was lost"], report
