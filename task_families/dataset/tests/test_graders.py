"""The built-in graders, and how one of them is inferred from the answers."""

import json

import pytest

import trainwright as tw
from dataset_tasks import grade, load_rows, numbered, train_items
from trainwright_dataset.graders import Grader

WORKING = "There are 48 in front and 48/2 = <<48/2=24>>24 behind.\n48+24 = 72\n#### "


def numeric_score(reply, answer):
    return Grader("numeric", 0, False, {}).score({"answer": answer}, reply)


@pytest.mark.parametrize(
    "reply, answer",
    [
        ("\\boxed{72}", "72"),
        ("**72**", "72"),
        ("The answer is 72.", "72"),
        ("$1,200", "1200"),
        ("**Answer:** 72 clips", "72"),
        ("48 + 24 = 72", "72"),
        ("48/2 = 24. 48 + 24 = 72. She sold 72 clips.", "72"),
        ("Half of 48 is 24.\n#### 72", "72"),
        ("So the cost is $\\boxed{1{,}200}$.", "1200"),
        ("\\boxed{\\frac{1}{2}}", "0.5"),
        ("-$5", "-5"),
        ("\u2212€5", "-5"),
        ("50%", "0.5"),
        ("1.2 million", "1200000"),
    ],
)
def test_numeric_accepts_a_number_as_people_write_it(reply, answer):
    assert numeric_score(reply, answer) == 1
    assert numeric_score(reply, "13") == 0


@pytest.mark.parametrize(
    "reply",
    [
        "70, 71 or 72",
        "70, 71, 72",
        "70,71,72",
        "72 71",
        "70\n71\n72",
        "71-72",
        "\\boxed{71} \\boxed{72}",
        "\\boxed{71, 72}",
        "\\boxed{72} or 71",
        "**71** **72**",
        "#### 71\n#### 72",
        "The answer is 72 or 71.",
        "The answer is 72. Or 71.",
        "The answer is 71. The answer is 72.",
        "1 + 1 = 2. It could be 71, 72.",
        "It is not 72.",
        "more than 72",
        "≥ 72",
        "-72",
        "172",
        "72/0",
        "",
    ],
)
def test_numeric_gives_0_to_a_list_of_guesses_or_another_number(reply):
    assert numeric_score(reply, "72") == numeric_score(reply, "71") == 0


@pytest.mark.parametrize(
    "answers, grader",
    [
        (["yes", "no"], "choice"),
        ([0, 1, 2], "choice"),
        ([n * 17 for n in range(60)], "numeric"),
        ([f"${n},200" for n in range(1, 61)], "numeric"),
        ([f"{n:04}" for n in range(60)], "exact"),
        ([f"word {n}" for n in range(60)], "exact"),
        ([json.dumps({"id": n}) for n in range(60)], "json"),
    ],
)
def test_the_grader_is_inferred_and_reported_and_every_right_answer_scores_1(answers, grader):
    family, task = load_rows(numbered(answers))
    assert task.options["grader"] == grader
    assert f"The grader is {grader}, because" in family.remark(task)
    assert all(grade(family, item, family.solve(item)[1]) == 1 for item in train_items(family))


def test_a_named_grader_is_kept():
    family, task = load_rows(numbered(["yes", "no"]), grader="exact")
    assert not family.choices
    assert "The grader is" not in family.remark(task)


def test_a_thousand_labels_are_allowed_and_are_not_listed_in_the_prompt():
    family, _ = load_rows(numbered([f"label_{n}" for n in range(1200)], 3600))
    assert len(family.choices) == 1200
    assert "label 7" not in family.system_prompt


def test_a_label_is_right_in_either_spelling_and_a_near_one_is_wrong():
    family, _ = load_rows(numbered(["card_lost", "card_lots", "top_up"]))
    item = {"prompt": "Where is my card?", "answer": "card_lost"}
    assert [grade(family, item, reply) for reply in ("card lost", "Card_Lost.")] == [1, 1]
    assert family.read_answer("card lost") == "card_lost"
    for reply in ("card los", "card", "card lost or top up", "lost card"):
        assert (grade(family, item, reply), family.read_answer(reply)) == (0, None)
    assert grade(family, item, "card lots") == 0


def test_labels_that_differ_only_in_an_underscore_stay_distinct():
    family, _ = load_rows(numbered(["a_b", "a b", "c_d"]))
    assert sorted(family.choices) == ["a b", "a_b", "c d"]
    assert grade(family, {"answer": "a_b"}, "a b") == 0


@pytest.mark.parametrize("options", [{}, {"grader": "numeric"}, {"grader": "exact"}])
def test_a_worked_answer_is_trained_on_whole_and_graded_by_its_end(options):
    family, task = load_rows(numbered([f"{WORKING}72"]), **options)
    item = train_items(family)[0]
    reply = family.solve(item)[1]
    assert reply == "There are 48 in front and 48/2 = 24 behind.\n48+24 = 72\n#### 72"
    assert [grade(family, item, text) for text in (reply, "72", f"{WORKING}73")] == [1, 1, 0]
    assert task.limits.max_tokens >= 256


def test_json_is_graded_field_by_field():
    right = {"name": "Ada", "address": {"city": "Paris", "floor": 3}, "tags": ["new"]}
    family, _ = load_rows(numbered([json.dumps(right)]))
    item = train_items(family)[0]
    assert grade(family, item, f"```json\n{json.dumps(dict(reversed(right.items())), indent=2)}\n```") == 1
    assert grade(family, item, json.dumps(right | {"name": "Bob"})) == 3 / 4
    assert grade(family, item, json.dumps(right | {"age": 36})) == 4 / 5
    assert grade(family, item, json.dumps(right) * 2) == grade(family, item, "Ada") == 0


def test_an_answer_that_is_not_json_is_refused_with_its_line():
    with pytest.raises(tw.ConfigError, match=r"train.jsonl:2: 'none' is not a JSON object"):
        load_rows(numbered(['{"a": 1}', "none"]), grader="json")


def test_a_question_that_is_just_the_word_total_is_kept():
    rows = numbered([4, 5, 6])
    rows[30:30] = [("total", 5), ("sum", 3)]
    family, _ = load_rows(rows)
    items = train_items(family) + [item for name in ("dev", "hidden", "test") for item in family.split(name, 99)]
    assert len(items) == 62
