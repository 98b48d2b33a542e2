import io
import signal
import sqlite3

import pandas as pd
import pytest

import trainwright as tw
from stand_ins import Script
from trainwright.store import database

MOCK = ("--set", "provider={type='mock', speed=100000}")


async def test_tables_for_pandas_agree_with_the_records(lab):
    silent = await lab.episode(Script(tw.InfrastructureFault("=1+1\n\x1b[2J")), "provider.type=simulator")
    async with lab.engine("provider={type='mock', speed=100000}", "outer.type=repeater", "outer.steps=2") as engine:
        run = await engine.train()
    with tw.Archive(lab.home) as archive:
        episodes, steps = pd.DataFrame(archive.episodes(run=run["id"])), pd.DataFrame(archive.steps("latest"))
        means = [step["mean_reward"] for step in run["steps"]]
        assert list(episodes.groupby("step").reward.mean()) == pytest.approx(means) and list(steps.mean_reward) == means
        ranked = [row["reward"] for row in archive.episodes(sort="-reward")]
        assert ranked == [*sorted(episodes.reward, reverse=True), None]
        assert [row["id"] for row in archive.episodes(status="infra_failed")] == [silent.id]
        assert len(archive.episodes(min_reward=ranked[0])) == ranked.count(ranked[0])
        spans = pd.DataFrame(archive.pod_spans())
        assert spans.usd.sum() == pytest.approx(sum(row["usd"] for row in archive.costs()))
        assert set(spans[spans.state == "job"].episode.dropna()) == set(episodes[~episodes.cached].id)
        for wrong in ({"sort": "reward; DROP TABLE jobs"}, {"colour": "red"}):
            with pytest.raises(tw.ConfigError):
                archive.episodes(**wrong)
    table = pd.read_csv(io.StringIO(lab.cli("runs", "--csv")[1]))
    assert list(table.reward[1:]) == pytest.approx(list(episodes.reward)) and "reward/job_quality" in table
    assert table.error[0] == "'=1+1\n\\x1b[2J"


def test_an_archive_cannot_write_and_reads_an_older_home_without_changing_it(lab, monkeypatch):
    with pytest.raises(tw.TrainwrightError, match="not a home"):
        tw.Archive(lab.home)
    lab.json("run", "--provider", "simulator")
    with tw.Archive(lab.home) as archive, pytest.raises(sqlite3.OperationalError, match="readonly"):
        archive._db.execute("DELETE FROM episodes")
    with monkeypatch.context() as later:
        later.setattr(database, "MIGRATIONS", (*database.MIGRATIONS, "CREATE TABLE later (x)"))
        with tw.Archive(lab.home) as archive:
            assert len(archive.episodes()) == 1
    assert len(lab.json("runs")) == 1


def test_status_gives_the_essentials_and_a_watch_ends_quietly(lab, monkeypatch):
    assert lab.cli("status")[1] == "Nothing has run yet.\n" and not lab.home.exists()
    run = lab.json("train", "--outer", "repeater", "--steps", 1, "--set", "budget.total_usd=9", *MOCK)
    assert lab.json("status")["episodes"] == {"completed": 2}
    events = iter([lambda: lab.json("train", "--resume", "--steps", 2), lambda: signal.raise_signal(signal.SIGINT)])
    monkeypatch.setattr("trainwright.cli.status.sleep", lambda _: next(events)())
    code, printed, _ = lab.cli("status", "--watch")
    assert code == 0 and f"{run['id']}, step 2 of 2 (simulated)" in printed and "$0.00 of $9.00" in printed
