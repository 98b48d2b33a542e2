"""What `improve` reports about its model, and what it does when its time runs out."""

import asyncio
from pathlib import Path
from types import SimpleNamespace

import pytest

import trainwright as tw
from stand_ins import Script, edit
from trainwright.episodes import chat
from trainwright_improve.explanation import Confusion, collapsed_answer, explain

LABELS = ["card_lost"] * 3 + ["top_up", "refund"]


def write_rows(name, numbers):
    Path(name).write_text("text,category\n" + "".join(f"message {n},{LABELS[n % 5]}\n" for n in numbers))


def graded(expected, given):
    item = {"prompt": "?", "answer": expected}
    return tw.GradedAnswer(item=item, answer=given, stop_reason="answer", score=given.replace(" ", "_") == expected)


def test_the_explanation_has_the_commonest_answers_score_and_the_most_confused_labels(lab):
    write_rows("train.csv", range(200))
    engine = lab.engine()
    family = engine.family(engine.task("train.csv", options={"prompt": "text", "answer": "category"}))
    answers = [graded("card_lost", "card lost"), graded("top_up", "refund"), *[graded("refund", "top up")] * 2]
    explanation = explain(family, "test", answers)
    assert (explanation.commonest_answer, explanation.commonest_answer_score) == ("card_lost", 0.25)
    assert explanation.confusions == [Confusion("refund", "top_up", 2), Confusion("top_up", "refund", 1)]


@pytest.mark.parametrize(
    ("pairs", "collapse"),
    [
        ([("a", "a")] * 95 + [("b", "a")] * 5, ("a", 1.0)),
        ([("a", "a")] * 40 + [("b", "a")] * 45 + [("b", "b")] * 15, ("a", 0.85)),
        ([("a", "a")] * 95 + [("b", "b")] * 5, None),
        ([("a", "b")] * 50 + [("b", "a")] * 50, None),
    ],
)
def test_a_model_has_collapsed_if_it_gives_one_answer_far_too_often(pairs, collapse):
    assert collapsed_answer([graded(*pair) for pair in pairs]) == collapse


@pytest.mark.parametrize("minutes", ["0", "-1", "nan", "inf"])
def test_minutes_must_be_a_usable_number(lab, minutes):
    assert "minutes must be above 0" in lab.json("improve", "--minutes", minutes, code=2)["error"]


def test_improve_stops_when_its_minutes_are_over_and_leaves_a_usable_home(lab):
    lab.hold("baseline")
    assert "minutes ran out" in lab.json("improve", "--minutes", 0.01, code=1)["error"]
    lab.release("baseline")
    assert lab.json("improve", "--max-jobs", 1)["improved"]


async def test_an_episode_that_runs_out_of_time_submits_the_best_finished_experiment(lab):
    class HoldsItsSecondJob(Script):
        async def act(self, messages, tools):
            if len(self.turns) == 3:
                lab.hold("train")
            if len(self.turns) == 1:
                time_limit.reschedule(0)
            return await super().act(messages, tools)

    lab.allow(max_jobs=3)
    experiment = [("run_experiment", {}), ("get_results", {})]
    agent = HoldsItsSecondJob(*experiment, edit("steps = 8", "steps = 9"), *experiment)
    time_limit = asyncio.timeout(None)
    with pytest.MonkeyPatch.context() as patch:
        # The limit expires at a known point of the episode, and not after a number of seconds.
        patch.setattr(chat, "asyncio", SimpleNamespace(timeout=lambda seconds: time_limit))
        episode = await lab.episode(agent, "episode.max_seconds=1000", "episode.submit_best=true")
    assert (episode.status, episode.stop_reason, episode.chosen) == ("completed", "time_limit", 1)


@pytest.mark.slow
def test_the_chosen_model_is_scored_once_on_every_row_of_the_test_file(lab, toy):
    write_rows("train.csv", range(100))
    write_rows("test.csv", range(100, 140))
    data = ("--task", "train.csv", "--test", "test.csv", "--prompt", "text", "--answer", "category")
    real = ("--base-model", toy, "--set", "inner.type=torch", "--set", "evaluator.type=torch")
    command = ("improve", *data, *real, "--max-jobs", 1)
    result = lab.json(*command)
    test = result["test"]
    assert (test["items"], test["untrained_items"]) == (40, 40)
    assert test["interval"][0] < test["score"] < test["interval"][1]
    assert result["explanation"]["commonest_answer_score"] == 0.6

    jobs = set(lab.home.glob("jobs/*"))
    assert f"{test['score']:.3f}, 95% interval" in lab.cli(*command)[1]
    assert set(lab.home.glob("jobs/*")) == jobs

    lab.json("export", "model", "latest", "model")
    assert lab.json("predict", "model", "--file", "test.csv", "--set", "evaluator.type=torch")["score"] == test["score"]
