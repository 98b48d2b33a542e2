"""The family's starter and reference job, its conformance, and tasks that an earlier version stored."""

import hashlib
import json
import random
import tomllib
from pathlib import Path

import pytest

import trainwright as tw
from dataset_tasks import grade, load_rows, numbered, train_items, write_rows
from trainwright import testing
from trainwright_dataset import Dataset

LABELS = [f"label_{letter}" for letter in "abcdefghijklmnopqrstuvwxyz"]
SFT_AND_GRPO = 'methods = ["sft", "grpo"]'
ANSWERS = {
    "choice": LABELS,
    "numeric": [n * 17 for n in range(100, 400)],
    "exact": [f"word{n}" for n in range(300)],
    "json": [json.dumps({"id": n}) for n in range(300)],
}


class TestConformance(testing.FamilySuite):
    plugin = Dataset
    fewest_calls = 0

    @pytest.fixture(autouse=True)
    def _write_the_files(self, folder):
        self.config = {"file": write_rows("train.jsonl", numbered(LABELS, 600))}


class TestConformanceWithATestFile(testing.FamilySuite):
    plugin = Dataset
    fewest_calls = 0

    @pytest.fixture(autouse=True)
    def _write_the_files(self, folder):
        rows = numbered([f"word{n}" for n in range(600)], 600)
        self.config = {"file": write_rows("train.jsonl", rows[50:]), "test_file": write_rows("test.jsonl", rows[:50])}


def run_environment(family, task):
    """Write the job's data into the current folder, run its environment.py, and return the global names."""
    Path("data").mkdir()
    for name, text in family.data().items():
        Path(name).write_text(text)
    names = {}
    exec(family.reference(task)["environment.py"], names)
    return names


@pytest.mark.parametrize("grader", ANSWERS)
def test_a_job_demonstrates_every_train_row_once_and_grades_as_the_evaluation_does(grader):
    family, task = load_rows(numbered(ANSWERS[grader], 300))
    assert task.options["grader"] == grader
    environment = run_environment(family, task)
    items = list(environment["demonstrations"](random.Random(0)))
    assert sorted(items, key=str) == sorted(train_items(family), key=str)
    for item in items:
        _, reply = environment["solve"](item)
        assert environment["graded"](item, tw.Rollout(reply, "answer")) == grade(family, item, reply) == 1
        assert environment["graded"](item, tw.Rollout("wrong", "answer")) == 0


def test_the_reference_job_is_one_epoch_of_sft_and_is_valid(lab):
    family, task = load_rows(numbered(LABELS, 800), f"{SFT_AND_GRPO}\nmodels = [{{name='weak', dialect='compact'}}]")
    files = family.reference(task)
    (stage,) = tomllib.loads(files["job.toml"])["stage"]
    assert stage["method"] == "sft"
    assert 0 <= stage["steps"] * stage["batch_size"] - len(train_items(family)) < stage["batch_size"]
    Path("job").mkdir()
    for name, text in files.items():
        Path("job", name).write_text(text)
    assert lab.json("validate", "job", "--set", "inner.type=torch")["ok"]


@pytest.mark.parametrize("grader", ANSWERS)
def test_a_written_environment_can_be_read_back(grader):
    family, task = load_rows(numbered(ANSWERS[grader], 300))
    source = family.starter(task)["environment.py"]
    Path("environment.py").write_text(source, "utf-8")
    with tw.open_text(Path("environment.py")) as file:
        assert file.read() == source


def test_without_sft_the_reference_job_is_grpo_and_the_prompt_lists_the_labels():
    family, task = load_rows(numbered(LABELS, 100), 'methods = ["grpo"]')
    assert "stage" not in tomllib.loads(family.reference(task)["job.toml"])
    assert "label z" in family.system_prompt


def test_tools_without_a_solver_rule_out_sft():
    Path("mine.py").write_text('def look(task) -> str:\n    """Look."""\n    return ""\n')
    family, task = load_rows(numbered(LABELS), code="mine.py", tools=["look"])
    assert task.methods == ("grpo",)
    assert "Jobs cannot use sft" in family.remark(task)


def test_the_users_code_may_use_the_names_of_the_built_in_graders():
    Path("mine.py").write_text("def plain(text):\n    return 0.25\n\ndef mine(task, rollout):\n    return plain('')\n")
    environment = run_environment(*load_rows(numbered(LABELS), code="mine.py", grader="mine"))
    rollout = tw.Rollout("anything", "answer")
    assert (environment["graded"]({}, rollout), environment["well_formed"]({}, rollout)) == (0.25, 1)


def family_of_version_1(text, **options):
    """Return the family of a task whose options are as version 1 stored them."""
    Path("old.csv").write_text(text)
    found = {"sha256": hashlib.sha256(text.encode()).hexdigest(), "example": {"prompt": "p", "answer": "a"}}
    found |= options.pop("found", {})
    return Dataset(Dataset.Config(file="old.csv", found=found, **options))


def items_digest(family):
    return tw.digest([dict(family.data()), {name: family.split(name, 999) for name in ("dev", "hidden", "test")}])


def test_a_stored_task_of_version_1_keeps_its_items_prompt_and_identity():
    rows = "".join(f"ticket {n},{['card_lost', 'top_up', 'Top_Up'][n % 3]}\n" for n in range(60))
    family = family_of_version_1(f"prompt,answer\n{rows}", grader="choice", found={"choices": ["card_lost", "top_up"]})
    assert family.system_prompt == "Answer with one of: card_lost, top_up."
    assert not family.plain_replies and not family.choices
    assert family.identity()["version"] == 1
    assert family.read_answer("no label") == "no label"
    assert items_digest(family).startswith("2a3191e26888")  # Version 1 gave this digest.


def test_a_stored_task_of_version_1_keeps_its_splits_and_its_numeric_scores_are_not_reused():
    rows = "".join(f"q {n},{n}\n" for n in range(60))
    family = family_of_version_1(f"prompt,answer\n{rows}Total,1770\n", grader="numeric")
    assert family.identity()["version"] == 2
    assert items_digest(family).startswith("01d5c04b1760")  # Version 1 gave this digest, without the last row.


@pytest.mark.parametrize("body", ["place == 'shelf'", "STOCK[place]", "STOCK.get(place)", "place.lower()"])
def test_a_first_parameter_that_is_not_used_as_the_item_must_be_annotated(folder, body):
    (folder / "mine.py").write_text(f"STOCK = {{}}\ndef lookup(place):\n    return {body}\n")
    with pytest.raises(tw.ConfigError, match="annotate it, as in place: str"):
        load_rows(numbered(["7", "8"]), code="mine.py", tools=["lookup"])


@pytest.mark.parametrize("body", ["row['prompt']", "row.get('prompt')", "'fixed'", "str(row)", "f'{row}'"])
def test_the_item_may_have_any_name(folder, body):
    (folder / "mine.py").write_text(f"def lookup(row):\n    return {body}\n")
    family, _ = load_rows(numbered(["7", "8"]), code="mine.py", tools=["lookup"])
    assert tw.Tool.of(family.tools[0]).parameters == ()
