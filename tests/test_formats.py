"""What users stored with any release still opens. Each archive has a home, a model, and what was printed then."""

import contextlib
import json
import tarfile
from pathlib import Path

import pytest

from trainwright.store.database import MIGRATIONS
from trainwright.store.home import Home

FIXTURES = Path(__file__).parent / "fixtures"


def covers(now, then):
    """Later releases may add fields."""
    if isinstance(then, dict):
        return all(key in now and covers(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(covers, now, then))
    return now == (pytest.approx(then) if isinstance(then, float) else then)


@pytest.mark.parametrize("version", range(1, len(MIGRATIONS) + 1))
def test_a_home_of_each_format_opens_whole_and_goes_on(lab, version):
    with tarfile.open(FIXTURES / f"home-{version}.tar.gz") as archive:
        archive.extractall(lab.folder, filter="data")
    Path("trainwright.toml").unlink()
    for command in ("runs", "costs"):
        then = json.loads(Path(f"seen/{command}.json").read_text().replace("HOME", json.dumps(str(lab.home))[1:-1]))
        assert covers(lab.json(command), then), command
    real = next(entry for entry in lab.json("runs") if entry.get("status") == "completed" and not entry["simulated"])
    assert Path(real["path"], "adapter").is_dir()
    assert Path(lab.json("export", "job", real["id"], "exported")["path"], "rl.toml").is_file()
    questions = ("--file", Path(real["path"], "hidden_eval.jsonl"), "--set", "evaluator.type=stand_in")
    assert lab.json("predict", "model", *questions)["score"] == real["post"]
    assert lab.json("report", "latest")["left_out"] == 0
    assert lab.json("pods", "down") == []
    assert lab.json("worker", "--once", "--provider", "mock") == {"finished": 1}
    assert len(lab.json("train", "--resume", "--steps", 2)["steps"]) == 2
    with contextlib.closing(Home(lab.home)) as home:
        assert home.format == len(MIGRATIONS)
