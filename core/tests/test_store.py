"""A home's queue, with its leases, its large files, and the opening and migration of its database."""

import contextlib
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import pytest

import trainwright as tw
from stand_ins import SUBMIT, Script, edit
from trainwright import Home, Payer
from trainwright.store import database, queue

TASK = tw.Engine().task()
BUNDLE = tw.Bundle(task=TASK, model=TASK.models[0], items=({"prompt": "p"},), evaluator={})
RESULT = tw.Result(scores=(1.0,), cost_usd=0.5)
DATA = "a row of data, café\r\n" * 50_000
LARGE_BUNDLE = BUNDLE.model_copy(
    update={
        "job": tw.Job.freeze({"data.txt": DATA, "environment.py": ""}, tw.JobSettings(base_model="model")),
        "items": tuple({"prompt": f"question {number}"} for number in range(5000)),
    }
)


@pytest.fixture
def home():
    """Open a home in which "waiter" waits for the request "job" on the provider "local"."""
    with contextlib.closing(Home("runs")) as home:
        home.queue.join("job", "waiter", "local", BUNDLE, Payer())
        yield home


@pytest.fixture
def expire_leases(monkeypatch):
    """Return a function that moves the clock past the end of every lease that has been given so far."""
    later = time.time() + queue.LEASE_SECONDS + 1
    return lambda: monkeypatch.setattr(time, "time", lambda: later)


def claim(home, worker, only_wanted=False):
    return home.queue.claim(worker, "local", only_wanted=only_wanted)


def test_a_job_passes_to_another_worker_only_when_its_lease_expires_and_is_recorded_once(home, expire_leases):
    first = claim(home, "a")
    assert claim(home, "b") is None
    expire_leases()
    second = claim(home, "b")
    assert second.provider_key == first.provider_key
    assert [home.queue.finish(attempt, RESULT, 1) for attempt in (first, second, second)] == [False, True, False]
    assert (home.queue.status("job"), home.ledger.total_usd()) == (RESULT, 0.5)


def test_a_worker_that_renews_its_lease_keeps_its_job(home, expire_leases):
    claim(home, "a")
    expire_leases()
    home.queue.renew_worker("a", "local", standby=False)
    assert claim(home, "b") is None


def test_an_embedded_worker_stands_by_while_another_worker_serves_its_provider(home, expire_leases):
    assert home.queue.renew_worker("a", "local", standby=False)
    assert not home.queue.renew_worker("b", "local", standby=True)
    assert home.queue.renew_worker("c", "elsewhere", standby=True)
    expire_leases()
    assert home.queue.renew_worker("b", "local", standby=True)


def test_a_job_whose_waiter_died_is_claimed_only_by_a_worker_that_takes_unwanted_jobs(home, expire_leases):
    expire_leases()
    assert claim(home, "a", only_wanted=True) is None
    assert claim(home, "a").bundle == BUNDLE


def test_a_job_is_cancelled_when_its_last_waiter_leaves(home):
    home.queue.join("job", "second", "local", BUNDLE, Payer())
    home.queue.leave("waiter", "job")
    assert home.queue.counts() == {"queued": 1}
    home.queue.leave("second", "job")
    assert home.queue.counts() == {"cancelled": 1}


def test_a_job_whose_provider_has_no_worker_moves_to_the_provider_of_a_new_waiter(home):
    home.queue.join("job", "second", "elsewhere", BUNDLE, Payer())
    assert home.queue.claim("a", "elsewhere", only_wanted=True).key == "job"


def bytes_in(folder):
    return sum({path.stat().st_ino: path.stat().st_size for path in folder.rglob("*") if path.is_file()}.values())


async def test_a_data_set_is_stored_once_for_all_episodes_and_experiments(lab, monkeypatch):
    monkeypatch.setattr(tw.Family, "data", lambda family: {"data.txt": DATA})
    lab.allow(max_jobs=3)
    run, simulated = ("run_experiment", {}), "provider.type=simulator"
    for seed in range(2):
        turns = (run, edit("steps = 8", "steps = 3"), run, ("get_results", {}), edit("steps = 3", "steps = 2"), SUBMIT)
        episode = await lab.episode(Script(*turns), simulated, seed=seed)
        assert (episode.status, len(episode.experiments)) == ("completed", 2)
    assert len(DATA) < bytes_in(lab.home) < 2 * len(DATA)

    lab.home.rename("moved")
    async with lab.engine(simulated, "home=moved") as engine:
        job = engine.recipe(episode).job
    assert (job.files["data.txt"], job.hash) == (DATA, episode.job_hash)


def test_a_worker_gets_the_whole_of_a_large_bundle_whose_files_and_items_are_stored_once():
    with contextlib.closing(Home("runs")) as home:
        for key in ("first", "second"):
            home.queue.join(key, "waiter", "local", LARGE_BUNDLE, Payer())
        assert home.database.value("SELECT MAX(LENGTH(bundle)) FROM bundles") < 5000
        assert len(list(Path("runs/files").iterdir())) == 2
        first, second = claim(home, "a").bundle, claim(home, "a").bundle
    assert first.model_dump_json() == LARGE_BUNDLE.model_dump_json()
    assert first.job.files["data.txt"] is second.job.files["data.txt"], "the data was read again for the second claim"


@pytest.mark.parametrize(
    ("spoil", "problem"), [(Path.unlink, "cannot be read"), (lambda path: path.write_text("other data"), "is damaged")]
)
def test_a_lost_file_fails_only_its_request_and_is_stored_again_by_the_next_submission(spoil, problem):
    with contextlib.closing(Home("runs")) as home:
        home.queue.join("large", "waiter", "local", LARGE_BUNDLE, Payer())
        home.queue.join("small", "waiter", "local", BUNDLE, Payer())
        path = max(Path("runs/files").iterdir(), key=lambda path: path.stat().st_size)
        spoil(path)
        assert [claim(home, "a"), claim(home, "a"), claim(home, "a").key] == [None, None, "small"]
        fault = home.queue.status("large").fault
        assert fault.kind == "infrastructure"
        assert path.name in fault.message and problem in fault.message

        home.queue.join("large", "second", "local", LARGE_BUNDLE, Payer())
        assert claim(home, "a").bundle == LARGE_BUNDLE


def test_processes_that_create_a_home_at_the_same_time_agree_on_its_eval_seed():
    code = "from trainwright.store.home import Home; print(Home('runs').eval_seed())"
    processes = [subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) for _ in range(4)]
    seeds = {process.communicate()[0].strip().decode() for process in processes}
    assert seeds == {Home("runs").eval_seed()} != {Home("other").eval_seed()}


def test_a_home_of_a_newer_format_is_refused_and_left_unchanged(folder):
    Home("runs").close()
    with contextlib.closing(sqlite3.connect("runs/trainwright.db")) as connection:
        connection.execute("PRAGMA user_version = 99")
    before = (folder / "runs/trainwright.db").read_bytes()
    with pytest.raises(tw.TrainwrightError, match=r"format 99.*upgrade"):
        Home("runs")
    assert (folder / "runs/trainwright.db").read_bytes() == before


def test_a_migration_applies_whole_or_not_at_all(home, monkeypatch):
    released = database.MIGRATIONS
    monkeypatch.setattr(database, "MIGRATIONS", (*released, "CREATE TABLE more (x); nonsense"))
    with pytest.raises(tw.TrainwrightError):
        Home("runs")
    monkeypatch.setattr(database, "MIGRATIONS", (*released, "CREATE TABLE more (x)"))
    assert (Home("runs").format, home.queue.counts()) == (len(released) + 1, {"queued": 1})


def test_the_error_for_a_corrupt_database_names_the_file(folder):
    (folder / "trainwright.db").write_text("not a database, but long enough to be read as one" * 9)
    with pytest.raises(tw.TrainwrightError, match=r"cannot open .*trainwright\.db"):
        Home(folder)
