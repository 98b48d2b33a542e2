"""Tests the plugin against the real wandb client, in its offline mode."""

import json
import sys
from pathlib import Path

import pytest

TRAIN = ("train", "--outer", "repeater", "--provider", "simulator", "--steps", 2, "--set", "outer.wandb_project=tests")


@pytest.fixture
def wandb(lab, monkeypatch):
    """Return the wandb module, set up to send nothing and to write only inside the test's folder."""
    for kind in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{kind}_DIR", str(lab.folder / "wandb"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    import wandb

    return wandb


def read_logged_rows(path):
    """Return the rows of metrics in an offline run's file.

    The file is a LevelDB log. It has a header of 7 bytes, and so does each record: a checksum, a length and a type.
    """
    from wandb.proto.wandb_internal_pb2 import Record

    data, rows = path.read_bytes()[7:], []
    while data:
        end = 7 + int.from_bytes(data[4:6], "little")
        items = Record.FromString(data[7:end]).history.item
        if items:
            rows.append({item.key or item.nested_key[0]: json.loads(item.value_json) for item in items})
        data = data[end:]
    return rows


def test_the_metrics_of_each_step_are_logged(lab, wandb):
    run = lab.json(*TRAIN)
    wandb.teardown()
    (log,) = Path(run["path"]).glob("wandb/offline-*/*.wandb")
    for row, step in zip(read_logged_rows(log), run["steps"], strict=True):
        expected = {"outer_step": step["step"], "mean_reward": step["mean_reward"], **step["metrics"]}
        assert row.items() >= expected.items()


def test_a_failure_of_wandb_only_causes_a_warning(lab, wandb, monkeypatch):
    def fail(**_):
        raise RuntimeError("the service is down")

    monkeypatch.setattr(wandb, "init", fail)
    code, _, warnings = lab.cli(*TRAIN)
    assert code == 0
    assert "metrics are not reaching Weights & Biases" in warnings


def test_a_run_is_refused_if_the_wandb_package_is_missing(lab, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "pip install wandb" in lab.json(*TRAIN, code=2)["error"]
