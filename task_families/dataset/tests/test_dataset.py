import asyncio
import csv
import io
import json
import random
from pathlib import Path

import pytest

import trainwright as tw
from stand_ins import SUBMIT, Script, edit

EVAL_SPLITS = ("dev", "hidden", "test")
ROWS = [(f'Café "{n}"; code,\nplease?', ["007", "3,5", "NA", "été"][n % 4], f"shop {n % 25}") for n in range(300)]
HEADER = ("Question", "Answer", "Shop")
USER_CODE = '''from __future__ import annotations


def shop(task) -> str:
    """Say which shop it is."""
    return task["row"]["Shop"]


def solve(task):
    return [("shop", {})], task["answer"]


def same_length(task, rollout):
    return len(rollout.answer or "") == len(task["answer"])
'''


def csv_text(rows=ROWS, header=HEADER, **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows([header, *rows])
    return text.getvalue()


def load(content, name="data.csv", task_keys="", **options):
    """Write a data file and a task file for it, and return the family and the task."""
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    options = {"file": name, "prompt": "Question", "answer": "Answer", **options}
    option_lines = "".join(f"{key} = {json.dumps(value)}\n" for key, value in options.items())
    Path("task.toml").write_text(f'family = "dataset"\n{task_keys}\n[options]\n{option_lines}')
    engine = tw.Engine()
    task = engine.task("task.toml")
    return engine.family(task), task


def load_family(content, name="data.csv", **options):
    family, _ = load(content, name, **options)
    return family


def items_by_split(family):
    """Return every split's items. The worked example counts as a train item."""
    train = [json.loads(line) for line in family.data()["data/train.jsonl"].splitlines()]
    return {"train": [family.example("tiny"), *train], **{name: family.split(name, 1000) for name in EVAL_SPLITS}}


def split_by_prompt(family):
    return {item["prompt"]: name for name, items in items_by_split(family).items() for item in items}


SAVED_VARIANTS = {
    "semicolons.csv": csv_text(delimiter=";"),
    "tabs.tsv": csv_text(delimiter="\t"),
    "excel.csv": ("sep=;\n" + csv_text(delimiter=";")).replace("\n", "\r\n").encode("utf-8-sig"),
    "windows.csv": csv_text().encode("cp1252"),
    "unicode.txt": csv_text(delimiter="\t").encode("utf-16"),
    "mac.csv": csv_text().replace("é", "e\u0301").replace("\n", "\r"),
    "title.csv": 'Questions, "final; v2\n\n,,\n' + csv_text(),
    "gaps.csv": csv_text([(), *ROWS[:9], ("", "", ""), HEADER, *ROWS[9:], ("", " ", "")]),
    "header_case.csv": csv_text(header=(" QUESTION", "answer ", "shop")),
    "pasted.csv": csv_text([*ROWS, ("Total", "12", "")]).replace("Café ", "Café\u00a0"),
    "index.csv": csv_text([(n, *row, "") for n, row in enumerate(ROWS)], ("", *HEADER, "")),
    "formulas.csv": csv_text([(q, f'="{a}"', s) for q, a, s in ROWS]),
    "shuffled.csv": csv_text(random.Random(0).sample(ROWS * 2, 600)),
    "lines.jsonl": "\n\n".join(json.dumps({"question": q, "ANSWER": a}) for q, a, _ in ROWS).encode("utf-8-sig"),
}


@pytest.mark.parametrize("name", SAVED_VARIANTS)
def test_every_way_of_saving_a_file_gives_the_same_items(name):
    clean = items_by_split(load_family(csv_text()))
    assert {(item["prompt"], item["answer"]) for items in clean.values() for item in items} == {row[:2] for row in ROWS}
    assert items_by_split(load_family(SAVED_VARIANTS[name], name)) == clean


@pytest.mark.parametrize(
    "content, options, message",
    [
        ("", {}, "it is empty"),
        (b"PK\3\4\0\0", {"name": "data.xlsx"}, "save it as CSV"),
        (b"\x89PNG\0\0", {}, "it is not text"),
        (csv_text().encode() + b"Who\x92s there?,me,\n", {}, "or it mixes two of them"),
        ("Title\nQuestion;Reply\na;b", {}, "data.csv:2: there is no column 'Answer', only 'Question', 'Reply'"),
        ("Question,Answer,answer\n", {}, "two columns are named 'Answer'"),
        ("Question,Answer\na,1\nHalf of 7?,3,5\n", {}, "data.csv:3: it has 3 cells, and the header has 2"),
        ('Question,Answer\na,1\n"b,2\nc,3\n', {}, "data.csv:3: a quotation mark is not closed"),
        ("Question,Answer\na,\nb,\n", {}, "2 rows have no prompt or no answer"),
        (csv_text(ROWS[:12]), {}, "12 distinct, complete rows do not fill four splits"),
        (csv_text(), {"group_by": "Answer", "task_keys": "eval_items = 99"}, "this file allows at most 75"),
        (csv_text(), {"grader": "numeric"}, "data.csv:6: 'NA' is not a plain number"),
        ('Question,Answer\na,"1,234"\n', {"grader": "numeric"}, "'1,234' can be read in two ways"),
        ("Question;Answer\na;1.5\nb;2,5\n", {"grader": "numeric"}, "different decimal marks"),
        (csv_text(), {"grader": "choice", "choices": ["007"]}, "'3,5' is none of the choices"),
        (csv_text(), {"grader": "mine"}, 'needs code = "FILE.py"'),
        (csv_text(), {"file": "absent.csv"}, "No such file"),
        (csv_text(), {"promt": "x"}, "did you mean prompt"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_an_unreadable_file_is_refused_with_the_cause(content, options, message):
    with pytest.raises(tw.ConfigError) as refusal:
        load(content, **options)
    assert message in str(refusal.value)


def test_a_windows_1252_file_is_reported_and_another_encoding_can_be_named():
    family, task = load(csv_text().encode("cp1252"))
    assert "It was read as Windows-1252." in family.remark(task)
    assert items_by_split(load_family(csv_text().encode("mac_roman"), encoding="mac_roman")) == items_by_split(family)


def test_a_file_with_the_usual_columns_needs_no_task_file():
    _, task = load(csv_text(header=("Prompt", "Answer", "Shop")), prompt="prompt", answer="answer")
    assert tw.Engine().task("data.csv").model_dump(exclude={"options"}) == task.model_dump(exclude={"options"})
    with pytest.raises(tw.ConfigError, match=r"^[^:]*absent.csv: No such file"):
        tw.Engine().task("absent.csv")


def test_numbers_have_one_spelling_whichever_way_the_file_writes_them():
    def items_for(spellings, **dialect):
        family = load_family(csv_text([(n, spellings[n % 4], "") for n in range(40)], **dialect), grader="numeric")
        return items_by_split(family)

    clean = items_for(["3.5", "7", "1234", "-0.25"])
    assert {item["answer"] for items in clean.values() for item in items} == {"3.5", "7", "1234", "-0.25"}
    assert items_for(["3,50", "007", "1.234", "\u22120,25"], delimiter=";") == clean
    assert items_for(["3.5", "+7.0", "1,234", "-2.5E-1"]) == clean


@pytest.mark.parametrize(
    "options, answer, right, wrong",
    [
        ({}, "007", ["007", " 007."], ["7", "007 or 8", "", None]),
        ({"grader": "numeric"}, "1234.5", ["1,234.50", "1234,5", "1234.5."], ["1234", "1234.5 2", "nan", None]),
        ({"grader": "numeric", "tolerance": 0.1}, "0.3", ["0.4", ".2"], ["0.41"]),
        ({"grader": "choice", "choices": ["A", "B"]}, "B", ["b", "(B)", "B)."], ["A", "A B", "Both", None]),
    ],
)
def test_graders_ignore_formatting_and_reject_hedged_answers(options, answer, right, wrong):
    family = load_family(csv_text([(n, answer, "") for n in range(40)]), **options)
    scores = [family.grade(family.example("tiny"), tw.Rollout(reply, "answer")) for reply in (*right, *wrong)]
    assert scores == [1] * len(right) + [0] * len(wrong)


def test_no_question_or_group_is_in_two_splits_and_rows_keep_theirs_as_the_file_grows():
    before = split_by_prompt(load_family(csv_text()))
    extra = [(ROWS[0][0].upper(), *ROWS[0][1:]), (ROWS[1][0], "other", ""), ("Total", "", "")]
    family, task = load(csv_text([*ROWS, *extra, *((n, "x", "") for n in range(100))]))
    after = split_by_prompt(family)
    assert len(after) == 399
    assert all(after[question] == before[question] for question, _, _ in ROWS[2:])
    remark = family.remark(task)
    assert "1 repeats; 2 rows that give one question different answers; 1 without a prompt or an answer" in remark
    assert f"On {task.eval_items} items, a score's 95% interval is up to ±0.1" in remark
    grouped = split_by_prompt(load_family(csv_text(), group_by="shop"))
    assert len({(shop, grouped[question]) for question, _, shop in ROWS}) == 25


def test_a_changed_file_has_new_baselines_and_a_moved_one_keeps_them(lab):
    def count_baselines_after_loading(*arguments):
        load(*arguments)
        lab.json("baselines", "--provider", "simulator")
        return lab.json("costs")["kinds"][0]["entries"]

    assert count_baselines_after_loading(csv_text()) == 1
    assert count_baselines_after_loading(csv_text(), "moved.csv") == 1
    assert count_baselines_after_loading(csv_text() + "\n") == 2


def test_a_job_sees_only_the_train_split_and_needs_none_of_the_users_files(lab):
    Path("mine.py").write_text(USER_CODE)
    options = {"code": "mine.py", "grader": "same_length", "tools": ["shop"], "keep": "Shop"}
    family = load_family(csv_text(), task_keys="models = [{name='weak', dialect='compact'}]", **options)
    lab.json("init", "job", "--starter")
    assert lab.json("validate", "job")["ok"]
    Path("job/data/train.jsonl").write_text('{"prompt": "mine", "answer": "1"}')
    assert "the task supplies this file" in lab.json("validate", "job", code=1)["problems"][0]["message"]

    read = ("read_file", {"path": "data/train.jsonl"})
    overwrite = ("write_file", {"path": "data/train.jsonl", "content": ""})
    agent = Script(read, edit("{", "[", "data/train.jsonl"), overwrite, SUBMIT)
    episode = asyncio.run(lab.episode(agent))
    assert episode.status == "completed"
    assert episode.result.trained.overlap == 0
    assert agent.replies[0].startswith('{"prompt"')
    assert "read-only" in agent.replies[2]
    visible = json.dumps(agent.messages) + Path(episode.path, "recipe.json").read_text()

    def is_visible(item):
        # The quotation marks in a prompt have been escaped for JSON once or twice.
        number = item["prompt"].split('"')[1]
        return any(f"{quote}{number}{quote}; code" in visible for quote in ('\\"', '\\\\\\"'))

    assert all(map(is_visible, items_by_split(family)["train"]))
    assert not any(map(is_visible, family.split("hidden", 1000) + family.split("test", 1000)))

    lab.json("export", "model", episode.id, "model")
    Path("data.csv").rename("new.csv")
    Path("mine.py").unlink()
    assert len(lab.json("predict", "model", "--file", "new.csv")["answers"]) == 300
    manifest = Path("model/trainwright.json").read_text()
    assert "data.csv" in manifest
    assert "/data.csv" not in manifest


@pytest.mark.parametrize(
    "source, message",
    [
        ("def other(): ...", "it has no function mine"),
        ("def mine(:", "SyntaxError"),
        ("import pytest\ndef mine(task, rollout): ...", "it imports pytest, but jobs have only the standard library"),
        ("def mine(task, rollout): ...\ndef graded(): ...", "uses the name graded"),
    ],
)
def test_code_that_a_job_could_not_run_is_refused(source, message):
    Path("mine.py").write_text(source)
    with pytest.raises(tw.ConfigError, match=message):
        load(csv_text(), code="mine.py", grader="mine")
