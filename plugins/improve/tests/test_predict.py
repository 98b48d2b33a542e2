"""Tests what `predict` prints for each kind of reply, with a model that echoes its questions."""

import asyncio
import io
import json
from pathlib import Path

import pytest

from echo_model import LABELS, echo_questions, write_task
from stand_ins import SUBMIT, Script


@pytest.fixture
def export(lab, monkeypatch):
    """Return a function that exports a model for a kind of data set into the folder "model"."""

    def export(kind):
        write_task(kind)
        asyncio.run(lab.episode(Script(SUBMIT)))
        lab.json("export", "model", "latest", "model")
        return echo_questions(monkeypatch)

    return export


def test_under_choice_every_answer_is_a_label_in_the_users_spelling(lab, export):
    export("labels")
    replies = ["Card Lost", "parcel late.", "cafe refund", "my card is lo...", "42"]
    code, printed, _ = lab.cli("predict", "model", *replies)
    assert code == 0
    assert printed.splitlines()[:4] == [*LABELS, "Card_Lost"]
    assert printed.splitlines()[4] in LABELS


def test_a_question_without_an_answer_has_an_error_on_its_line(lab, export):
    export("worked number")
    replies = ["2 + 2\n#### $1,200", "no idea", "1 and 1 make...", " ", "<think>7</think>", "The answer is 72."]
    code, printed, notes = lab.cli("predict", "model", *replies)
    assert code == 1
    assert printed.splitlines() == [
        "1200",
        "error: the model's reply has no answer in it",
        "error: the reply was cut off at the limit of 256 tokens (max_tokens)",
        "error: the question is blank",
        "error: the model's reply has no answer in it",
        "72",
    ]
    assert "error: question 3: the reply was cut off" in notes
    answers = lab.json("predict", "model", *replies, code=1)["answers"]
    assert [answer["reply"] for answer in answers[:3]] == replies[:3]
    assert [answer["answer"] is None for answer in answers] == [answer["error"] is not None for answer in answers]


def test_blank_lines_of_input_are_not_questions(lab, export, monkeypatch):
    export("text")
    Path("questions.txt").write_text("one\n\ntwo\n\n")
    assert lab.cli("predict", "model", "--file", "questions.txt")[:2] == (0, "one\ntwo\n")
    monkeypatch.setattr("sys.stdin", io.StringIO("one\n\ntwo\n\n"))
    assert lab.cli("predict", "model")[:2] == (0, "one\ntwo\n")
    assert "no question" in lab.json("predict", "model", " ", code=2)["error"]


def test_a_file_with_answers_is_graded_and_a_failed_question_scores_zero(lab, export):
    export("number")
    Path("new.csv").write_text("prompt,answer\n7,7\n8,9\nno idea,1\n5,\n")
    result = lab.json("predict", "model", "--file", "new.csv", code=1)
    assert [answer["score"] for answer in result["answers"]] == [1, 0, 0, None]
    assert result["score"] == pytest.approx(1 / 3)


def test_a_model_that_calls_tools_keeps_format_1_and_its_card_does_not_promise_its_answers(lab):
    lab.json("run")
    lab.json("export", "model", "latest", "model")
    manifest = json.loads(Path("model/trainwright.json").read_text())
    assert (manifest["format"], manifest.keys()) == (1, {"format", "episode", "task", "model", "rules"})
    assert "does not give the answers of `predict`" in Path("model/README.md").read_text()
