"""What a run records and refuses, whichever trainer fills it."""

import asyncio
import json
import sys
from pathlib import Path

import pytest

import trainwright as tw
from stand_ins import SUBMIT, Repeater, Script, edit
from trainwright import testing
from trainwright.outer.metrics import step_metrics

TRAIN = ("train", "--outer", "repeater", "--provider", "simulator")


def test_a_steps_metrics_leave_out_what_has_no_reward():
    def episode(post, **changes):
        return testing.record(post).model_copy(
            update={"reward": 0.0, "job_hash": "a", "terms": {"t": post or 0}, **changes}
        )

    other = tw.JobSettings(base_model="large", prime_rl={"trainer.optim.type": "sgd"})
    episodes = [
        episode(0.9),
        episode(0.5, cached=True),
        episode(None, job_hash="b", settings=other),
        episode(None, status="invalid", settings=None, result=None),
        episode(None, status="infra_failed", reward=None, job_hash="c"),
    ]
    groups = [tw.Group(episode_ids=(), staleness=n, cut=n % 2, trained=n < 3) for n in range(1, 4)]
    assert step_metrics(episodes, groups) == pytest.approx(
        {
            "reward/t": 0.35,
            "validation_rate": 3 / 4,
            "job_success_rate": 2 / 3,
            "post": 0.7,
            "uplift": 0.3,
            "base_model/toy": 2 / 3,
            "base_model/large": 1 / 3,
            "prime_rl_share": 1 / 3,
            "distinct_jobs": 2,
            "cached_share": 1 / 3,
            "left_out": 3,
            "staleness_mean": 1.5,
            "staleness_max": 2,
        }
    )


async def test_an_episode_with_a_key_is_paid_for_once(lab):
    async with lab.engine() as engine:
        task = engine.task()
        with pytest.raises(KeyError):
            await engine.run_episode(task, Script(KeyError()), 0, key="k")
        lab.hold("evaluate")
        cancelled = asyncio.create_task(engine.run_episode(task, Script(edit("1e-05", "0.001"), SUBMIT), 0, key="k"))
        while not lab.arrivals("evaluate"):
            await asyncio.sleep(0.02)
        cancelled.cancel()
    lab.release("evaluate")
    async with lab.engine() as engine:
        finished = await engine.run_episode(task, Script(KeyError()), 0, key="k")
        assert await engine.run_episode(task, Script(KeyError()), 0, key="k") == finished
    assert (finished.status, finished.error, finished.settings.learning_rate) == ("completed", None, 0.001)
    assert len(lab.arrivals("train")) == 1


@pytest.fixture
def saving(monkeypatch):
    """The repeater, with checkpoints."""
    record = tw.Run.record_step

    def saved(run, episodes):
        with run.saving(step := len(run.steps) + 1) as folder:
            (folder / "weights").touch()
        return record(run, episodes, checkpoint=run.checkpoint(step).path)

    monkeypatch.setattr(tw.Run, "record_step", saved)
    monkeypatch.setattr(Repeater, "fixed_on_warm_start", ())


def test_warm_starts_are_one_arc_that_later_steps_of_an_earlier_run_do_not_change(lab, saving):
    first = lab.json(*TRAIN, "--steps", 2)["id"]
    second = lab.json(*TRAIN, "--steps", 1, "--warm-start", "latest")["id"]
    lab.json("train", "--resume", first, "--steps", 3)
    assert lab.json("train", "--resume", second, "--steps", 2)["start"] == f"{first}:2"
    third = lab.json(*TRAIN, "--steps", 1, "--warm-start", f"{second}:1")
    steps = [(first, 1), (first, 2), (second, 1), (third["id"], 1)]
    assert [(step["run"], step["step"]) for step in third["arc"]] == steps
    rows = [line.split() for line in lab.cli("show", third["id"])[1].splitlines()[2:-1]]
    assert [(row[0], row[-1]) for row in rows] == [(str(n), f"{run}:{step}") for n, (run, step) in enumerate(steps, 1)]


@pytest.mark.parametrize(
    "name, message",
    [
        ("latest:2", "steps 0 to 1"),
        ("latest:-1", "steps 0 to 1"),
        ("latest:0", "no checkpoint of step 0"),
        ("other", "0 runs match"),
        ("./weak", "is not a checkpoint"),
    ],
)
def test_a_checkpoint_that_is_not_there_is_refused(lab, saving, name, message):
    lab.json(*TRAIN, "--steps", 1)
    assert message in lab.json("export", "agent", name, "out", code=1)["error"]
    assert not Path("out").exists()


def test_a_trainer_that_would_ignore_a_warm_start_is_refused(lab, saving, monkeypatch):
    lab.json(*TRAIN, "--steps", 1)
    monkeypatch.setattr(Repeater, "fixed_on_warm_start", None)
    assert "cannot start from a checkpoint" in lab.json(*TRAIN, "--warm-start", "latest", code=2)["error"]


def test_weights_and_biases_is_sent_each_step_and_cannot_end_a_run(lab, monkeypatch):
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    private = {f"WANDB_{kind}_DIR": str(lab.folder / "wandb") for kind in ("CACHE", "CONFIG", "DATA")}
    quiet = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_BASE_URL": "http://127.0.0.1:9"}
    for name, value in (private | quiet).items():
        monkeypatch.setenv(name, value)
    tracked = (*TRAIN, "--steps", 2, "--set", "outer.wandb_project=tests")
    run = lab.json(*tracked)
    wandb.teardown()

    # A LevelDB log: after the file's own header, each record has a checksum, a length and a type.
    (log,) = Path(run["path"]).glob("wandb/offline-*/*.wandb")
    data, rows = log.read_bytes()[7:], []
    while data:
        size = 7 + int.from_bytes(data[4:6], "little")
        items = Record.FromString(data[7:size]).history.item
        rows += [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}] if items else []
        data = data[size:]
    for row, step in zip(rows, run["steps"], strict=True):
        assert (
            row.items() >= {"outer_step": step["step"], "mean_reward": step["mean_reward"], **step["metrics"]}.items()
        )

    monkeypatch.setattr(wandb, "init", lambda **_: 1 / 0)
    code, _, warnings = lab.cli(*tracked)
    assert code == 0 and "metrics are not reaching Weights & Biases" in warnings
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "pip install wandb" in lab.json(*tracked, code=2)["error"]
