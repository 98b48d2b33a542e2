"""A home's queue, with its leases, and the opening and migration of its database."""

import contextlib
import sqlite3
import subprocess
import sys
import time

import pytest

import trainwright as tw
from trainwright import Home, Payer
from trainwright.store import database, queue

TASK = tw.Engine().task()
BUNDLE = tw.Bundle(task=TASK, model=TASK.models[0], items=({"prompt": "p"},), evaluator={})
RESULT = tw.Result(scores=(1.0,), cost_usd=0.5)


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
