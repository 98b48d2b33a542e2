"""A task may name its own test file and dev file."""

from pathlib import Path

import pytest

import trainwright as tw
from dataset_tasks import grade, load_rows, numbered, train_items, write_rows

LABELS = ["card_lost", "top_up", "refund"]
TEST_ROWS = numbered(LABELS, 30, "test question")


def pairs(items):
    return [(item["prompt"], item["answer"]) for item in items]


def load_with_test_file(rows, test_rows=TEST_ROWS, task_keys="", **options):
    return load_rows(rows, task_keys, test_file=write_rows("test.jsonl", test_rows), **options)


def test_the_test_split_is_every_row_of_the_test_file_in_its_order():
    test_rows = [*numbered(LABELS, 300, "test question"), TEST_ROWS[0], (TEST_ROWS[1][0], "refund")]
    family, task = load_with_test_file(numbered(LABELS), test_rows)
    assert family.has_official_test
    assert pairs(family.split("test", task.eval_items)) == test_rows


@pytest.mark.parametrize("count", [27, 28, 33, 50, 100, 1000])
def test_at_least_85_percent_of_the_other_rows_are_trained_on(count):
    rows = numbered(LABELS, count)
    family, _ = load_with_test_file(rows)
    train = train_items(family)
    assert len(train) >= 0.85 * count
    assert sorted(pairs(train + family.split("dev", count) + family.split("hidden", count))) == sorted(rows)


def test_a_file_that_is_too_small_to_train_on_85_percent_is_refused():
    with pytest.raises(tw.ConfigError, match="26 distinct, complete rows do not fill three splits"):
        load_with_test_file(numbered(LABELS, 26))


def test_eval_items_enlarges_the_held_out_splits_only_to_15_percent():
    family, task = load_with_test_file(numbered(LABELS, 400), task_keys="eval_items = 30")
    assert (task.eval_items, len(train_items(family))) == (30, 340)
    with pytest.raises(tw.ConfigError, match="at most 30"):
        load_with_test_file(numbered(LABELS, 400), task_keys="eval_items = 31")


@pytest.mark.parametrize("groups, trained", [(25, 276), (5, 180)])
def test_groups_stay_whole_and_are_reported_if_they_hold_out_too_much(groups, trained):
    def with_shops(rows):
        return [{"prompt": prompt, "answer": answer, "shop": n % groups} for n, (prompt, answer) in enumerate(rows)]

    family, task = load_with_test_file(with_shops(numbered(LABELS, 300)), with_shops(TEST_ROWS), group_by="shop")
    assert len(train_items(family)) == trained
    assert ("40% of the rows are held out" in family.remark(task)) == (groups == 5)


def test_a_test_file_needs_no_group_by_column():
    rows = [{"prompt": prompt, "answer": answer, "shop": prompt} for prompt, answer in numbered(LABELS)]
    family, task = load_with_test_file(rows, group_by="shop")
    assert pairs(family.split("test", task.eval_items)) == TEST_ROWS


def test_rows_in_both_files_are_reported_and_only_tested_on():
    shared = [(prompt.upper(), answer) for prompt, answer in TEST_ROWS[:3]]
    family, task = load_with_test_file(numbered(LABELS) + shared)
    assert "3 rows that also occur in the test file" in family.remark(task)
    others = train_items(family) + family.split("dev", 99) + family.split("hidden", 99)
    assert sorted(pairs(others)) == sorted(numbered(LABELS))
    assert pairs(family.split("test", 2)) == TEST_ROWS


def test_a_dev_file_is_the_dev_split_without_the_test_files_rows():
    dev_rows = numbered(LABELS, 12, "dev question")
    dev_file = write_rows("dev.jsonl", dev_rows + TEST_ROWS[:1])
    family, task = load_with_test_file(numbered(LABELS, 100) + dev_rows[:2], dev_file=dev_file)
    assert sorted(pairs(family.split("dev", 99))) == sorted(dev_rows)
    assert len(train_items(family)) == 95
    assert "2 rows that also occur in the dev file" in family.remark(task)
    assert "Left out of dev.jsonl: 1 rows that also occur in the test file." in family.remark(task)


def test_choices_never_come_from_the_test_file():
    family, task = load_with_test_file(numbered(LABELS), [*TEST_ROWS, ("a new question", "unseen")])
    assert sorted(family.choices) == ["card lost", "refund", "top up"]
    assert "unseen" not in family.system_prompt + str(family.data()) + str(family.reference(task))
    assert "1 of its rows have a label that is none of the choices" in family.remark(task)
    item = family.split("test", 2)[-1]
    assert not any(grade(family, item, choice) for choice in family.choices)


def test_incomplete_test_rows_are_reported():
    family, task = load_with_test_file(numbered(LABELS), [*TEST_ROWS, ("no answer", "")])
    assert "Left out of test.jsonl: 1 without a prompt or an answer, from line 31." in family.remark(task)


def test_a_changed_test_file_changes_the_identity_and_is_noticed_by_a_stored_task():
    before, task = load_with_test_file(numbered(LABELS))
    after, _ = load_with_test_file(numbered(LABELS), TEST_ROWS[1:])
    assert before.identity() != after.identity()
    Path("test.jsonl").rename("moved.jsonl")
    moved = task.model_copy(update={"options": task.options | {"test_file": "moved.jsonl"}})
    with pytest.raises(tw.ConfigError, match="has changed since its task was loaded"):
        tw.Engine().family(moved).split("test", 2)
