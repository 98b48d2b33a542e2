"""Reading a home: the tables of `Archive`, `runs --csv` and `status`."""

import io
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest

import trainwright as tw
from stand_ins import SUBMIT, Script
from trainwright.store import database

FAST_MOCK = "provider={type='mock', speed=100000}"


async def test_tables_for_pandas_agree_with_the_records(lab):
    # The error holds a spreadsheet formula and a terminal's control sequence, and the CSV must escape both.
    failed = await lab.episode(Script(tw.InfrastructureFault("=1+1\n\x1b[2J")), "provider.type=simulator")
    async with lab.engine(FAST_MOCK, "outer.type=repeater", "outer.steps=2") as engine:
        run = await engine.train()

    with tw.Archive(lab.home) as archive:
        episodes = pd.DataFrame(archive.episodes(run=run["id"]))
        steps = pd.DataFrame(archive.steps("latest"))
        mean_rewards = [step["mean_reward"] for step in run["steps"]]
        assert list(episodes.groupby("step").reward.mean()) == pytest.approx(mean_rewards)
        assert list(steps.mean_reward) == mean_rewards

        for name in ("latest", run["id"][-8:]):
            assert [row["id"] for row in archive.episodes(run=name)] == list(episodes.id)
            assert sum(row["episodes"] for row in archive.counts(run=name)) == len(episodes)
        assert archive.episodes(run="no such run") == []

        best_first = [row["reward"] for row in archive.episodes(sort="-reward")]
        assert best_first == [*sorted(episodes.reward, reverse=True), None]
        assert [row["id"] for row in archive.episodes(status="infra_failed")] == [failed.id]
        assert len(archive.episodes(min_reward=best_first[0])) == best_first.count(best_first[0])

        spans = pd.DataFrame(archive.pod_spans())
        assert spans.usd.sum() == pytest.approx(sum(row["usd"] for row in archive.costs()))
        assert set(spans[spans.state == "job"].episode.dropna()) == set(episodes[~episodes.cached].id)

        for invalid_arguments in ({"sort": "reward; DROP TABLE jobs"}, {"colour": "red"}):
            with pytest.raises(tw.ConfigError):
                archive.episodes(**invalid_arguments)

    table = pd.read_csv(io.StringIO(lab.cli("runs", "--csv")[1]))
    assert list(table.reward[1:]) == pytest.approx(list(episodes.reward))
    assert "reward/job_quality" in table
    assert table.error[0] == "'=1+1\n\\x1b[2J"


async def test_an_episodes_real_and_simulated_costs_are_separate_rows(lab):
    await lab.episode(Script(SUBMIT, usd=0.5), FAST_MOCK)
    episode = await lab.episode(Script(SUBMIT, usd=0.25), FAST_MOCK, seed=1)
    with tw.Archive(lab.home) as archive:
        usd = pd.DataFrame(archive.costs(episode="latest")).groupby("simulated").usd.sum()
    assert usd[False] == 0.25
    assert 0 < usd[True] == pytest.approx(episode.cost_usd - 0.25)


async def test_a_run_is_running_only_while_a_process_holds_its_lock(lab):
    def state(_=None):
        with tw.Archive(lab.home) as archive:
            return archive.run("latest")["state"]

    async with lab.engine("provider.type=simulator", "outer.type=repeater", "outer.steps=1") as engine:
        run, runs = (await engine.train())["id"], engine.home.runs
        assert state() == "finished"
        settings = runs.settings(run)
        settings["outer"]["steps"] = 2
        runs.save(run, settings, "", None)
        with runs.lock(run):
            assert state() == "running"
            with pytest.raises(tw.TrainwrightError, match="trained by another process"), runs.lock(run):
                pass
        with ThreadPoolExecutor(4) as readers:  # Readers must not take each other for the training process.
            assert set(readers.map(state, range(100))) == {"stopped"}


def test_an_archive_cannot_write_and_reads_an_older_home_without_changing_it(lab, monkeypatch):
    with pytest.raises(tw.TrainwrightError, match="not a home"):
        tw.Archive(lab.home)
    lab.json("run", "--provider", "simulator")
    with tw.Archive(lab.home) as archive, pytest.raises(sqlite3.OperationalError, match="readonly"):
        archive._db.execute("DELETE FROM episodes")
    with monkeypatch.context() as later_release:
        later_release.setattr(database, "MIGRATIONS", (*database.MIGRATIONS, "CREATE TABLE later (x)"))
        with tw.Archive(lab.home) as archive:
            assert len(archive.episodes()) == 1
    # If the later release had migrated the home, this release would refuse to open it.
    assert len(lab.json("runs")) == 1


def test_status_follows_a_run_and_ctrl_c_ends_a_watch_without_an_error(lab, monkeypatch):
    assert lab.cli("status")[1] == "Nothing has run yet.\n"
    assert not lab.home.exists()
    run = lab.json("train", "--outer", "repeater", "--steps", 1, "--set", "budget.total_usd=9", "--set", FAST_MOCK)
    assert lab.json("status")["episodes"] == {"completed": 2}

    # During the watch's first pause the run takes another step, and during its second the user presses Ctrl-C.
    pauses = iter([lambda: lab.json("train", "--resume", "--steps", 2), lambda: signal.raise_signal(signal.SIGINT)])
    monkeypatch.setattr("trainwright.cli.status.sleep", lambda _: next(pauses)())
    exit_code, printed, _ = lab.cli("status", "--watch")
    assert exit_code == 0
    assert f"{run['id']}, step 2 of 2 (simulated)" in printed
    assert "$0.00 of $9.00" in printed
