"""Helpers that write small data files and load them as tasks of the `dataset` family."""

import json
from pathlib import Path

import trainwright as tw


def write_rows(name, rows):
    """Write pairs of a prompt and an answer, or whole objects, as JSON Lines. Return the file's name."""
    objects = (row if isinstance(row, dict) else {"prompt": row[0], "answer": row[1]} for row in rows)
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in objects))
    return name


def numbered(answers, count=60, prefix="question"):
    """Return `count` different questions, which take their answers in turn."""
    return [(f"{prefix} {n}", answers[n % len(answers)]) for n in range(count)]


def load_rows(rows, task_keys="", **options):
    """Write the rows and task.toml, and return the family and the task."""
    options = {"file": write_rows("train.jsonl", rows), **options}
    option_lines = "".join(f"{key} = {json.dumps(value)}\n" for key, value in options.items())
    Path("task.toml").write_text(f'family = "dataset"\n{task_keys}\n[options]\n{option_lines}')
    engine = tw.Engine()
    task = engine.task("task.toml")
    return engine.family(task), task


def train_items(family):
    """Return the items that a job gets."""
    return [json.loads(line) for line in family.data()["data/train.jsonl"].splitlines()]


def grade(family, item, reply):
    """Return the score of a reply that is given without any tool call."""
    return family.grade(item, tw.Rollout(reply, "answer"))
