"""A model that replies with its question, so that a test chooses each reply, and the data sets to export it for."""

import json
from pathlib import Path

import stand_ins
import trainwright as tw

LABELS = ("Card_Lost", "PARCEL late", "café/refund")
ANSWERS = {
    "labels": ("choice", lambda number: LABELS[number % 3]),
    "text": ("exact", lambda number: f"Box {number % 2} is full"),
    "number": ("numeric", lambda number: str(number)),
    "worked number": ("numeric", lambda number: f"Add them.\n#### {70 + number % 2}"),
    "worked text": ("exact", lambda number: f"Look it up.\n#### Box {number}"),
    "worked labels": ("choice", lambda number: f"Look it up.\n#### {LABELS[number % 3]}"),
    "json": ("json", lambda number: json.dumps({"box": number})),
}
"""The grader of each kind of data set, and the function that gives a row's answer."""


def write_task(kind, model="weak", limits=""):
    """Write task.toml and its 60 rows, whose answers are of this kind."""
    grader, answer = ANSWERS[kind]
    rows = [{"prompt": f"What is in box {number}?", "answer": answer(number)} for number in range(60)]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("task.toml").write_text(
        f'family = "dataset"\neval_items = 4\nmodels = [{{ name = {json.dumps(model)}, dialect = "compact" }}]\n'
        f'[limits]\n{limits}\n[options]\nfile = "rows.jsonl"\ngrader = "{grader}"\n'
    )


def echo_questions(monkeypatch):
    """Make the stand-in evaluator echo questions in this process, and return a list of what its model is shown.

    A question that ends with "..." is echoed as a reply that was cut off.
    """
    shown = []

    async def act(self, messages, tools):
        shown.append(list(messages))
        question = messages[-1]["content"]
        return tw.Turn(question, stop_reason="length" if question.endswith("...") else "stop")

    monkeypatch.setattr(stand_ins.StandInModel, "act", act)
    return shown
