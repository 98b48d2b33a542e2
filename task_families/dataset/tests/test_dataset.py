import asyncio
import csv
import io
import json
import random
from pathlib import Path

import pytest

import trainwright as tw
from stand_ins import SUBMIT, Script, edit

SPLITS = ("dev", "hidden", "test")
ROWS = [(f'Café "{n}"; code,\nplease?', ["007", "3,5", "NA", "été"][n % 4], f"shop {n % 25}") for n in range(300)]
HEADER = ("Question", "Answer", "Shop")
OWN_CODE = '''from __future__ import annotations


def shop(task) -> str:
    """Say which shop it is."""
    return task["row"]["Shop"]


def solve(task):
    return [("shop", {})], task["answer"]


def same_length(task, rollout):
    return len(rollout.answer or "") == len(task["answer"])
'''


def table(rows=ROWS, header=HEADER, **dialect):
    csv.writer(text := io.StringIO(), **{"lineterminator": "\n", **dialect}).writerows([header, *rows])
    return text.getvalue()


def load(content, name="data.csv", keys="", **options):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    options = {"file": name, "prompt": "Question", "answer": "Answer", **options}
    written = "".join(f"{key} = {json.dumps(value)}\n" for key, value in options.items())
    Path("task.toml").write_text(f'family = "dataset"\n{keys}\n[options]\n{written}')
    engine = tw.Engine()
    return engine.family(task := engine.task("task.toml")), task


def splits(family):
    train = list(map(json.loads, family.data()["data/train.jsonl"].splitlines()))
    return {"train": [family.example("tiny"), *train], **{name: family.split(name, 1000) for name in SPLITS}}


def places(family):
    return {item["prompt"]: name for name, items in splits(family).items() for item in items}


SAVED = {
    "semicolons.csv": table(delimiter=";"),
    "tabs.tsv": table(delimiter="\t"),
    "excel.csv": ("sep=;\n" + table(delimiter=";")).replace("\n", "\r\n").encode("utf-8-sig"),
    "windows.csv": table().encode("cp1252"),
    "unicode.txt": table(delimiter="\t").encode("utf-16"),
    "mac.csv": table().replace("é", "e\u0301").replace("\n", "\r"),
    "title.csv": 'Questions, "final; v2\n\n,,\n' + table(),
    "gaps.csv": table([(), *ROWS[:9], ("", "", ""), HEADER, *ROWS[9:], ("", " ", "")]),
    "shouted.csv": table(header=(" QUESTION", "answer ", "shop")),
    "pasted.csv": table([*ROWS, ("Total", "12", "")]).replace("Café ", "Café\u00a0"),
    "index.csv": table([(n, *row, "") for n, row in enumerate(ROWS)], ("", *HEADER, "")),
    "formulas.csv": table([(q, f'="{a}"', s) for q, a, s in ROWS]),
    "shuffled.csv": table(random.Random(0).sample(ROWS * 2, 600)),
    "lines.jsonl": "\n\n".join(json.dumps({"question": q, "ANSWER": a}) for q, a, _ in ROWS).encode("utf-8-sig"),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_files_items(name):
    clean = splits(load(table())[0])
    assert {(item["prompt"], item["answer"]) for items in clean.values() for item in items} == {row[:2] for row in ROWS}
    assert splits(load(SAVED[name], name)[0]) == clean


@pytest.mark.parametrize(
    "content, options, message",
    [
        ("", {}, "it is empty"),
        (b"PK\3\4\0\0", {"name": "data.xlsx"}, "save it as CSV"),
        (b"\x89PNG\0\0", {}, "it is not text"),
        ("Title\nQuestion;Reply\na;b", {}, "data.csv:2: there is no column 'Answer', only 'Question', 'Reply'"),
        ("Question,Answer,answer\n", {}, "two columns are named 'Answer'"),
        ("Question,Answer\na,1\nHalf of 7?,3,5\n", {}, "data.csv:3: it has 3 cells, and the header has 2"),
        ('Question,Answer\na,1\n"b,2\nc,3\n', {}, "data.csv:3: a quotation mark is not closed"),
        ('[\n{"Question": "a"}]', {"name": "data.json"}, "data.json:1: this is not one whole JSON object"),
        ('{"Question": "a", "Answer": [1]}', {}, "Answer must be text or a number"),
        ("Question,Answer\na,\nb,\n", {}, "2 rows have no prompt or no answer"),
        (table(ROWS[:12]), {}, "12 different, whole rows do not fill four splits"),
        (table(), {"group_by": "Answer", "keys": "eval_items = 99"}, "this file allows at most 75"),
        (table(), {"grader": "numeric"}, "data.csv:6: 'NA' is not a plain number"),
        ('Question,Answer\na,"1,234"\n', {"grader": "numeric"}, "'1,234' can be read in two ways"),
        ("Question;Answer\na;1.5\nb;2,5\n", {"grader": "numeric"}, "different decimal marks"),
        (table(), {"grader": "choice", "choices": ["007"]}, "'3,5' is none of the choices"),
        (table(), {"grader": "mine"}, 'needs code = "FILE.py"'),
        (table(), {"file": "absent.csv"}, "No such file"),
        (table(), {"promt": "x"}, "did you mean prompt"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_a_file_that_cannot_be_read_names_the_cause(content, options, message):
    with pytest.raises(tw.ConfigError) as refusal:
        load(content, **options)
    assert message in str(refusal.value)


def test_a_file_with_the_usual_columns_needs_no_task_file():
    _, task = load(table(header=("Prompt", "Answer", "Shop")), prompt="prompt", answer="answer")
    assert tw.Engine().task("data.csv").model_dump(exclude={"options"}) == task.model_dump(exclude={"options"})
    with pytest.raises(tw.ConfigError, match=r"^[^:]*absent.csv: No such file"):
        tw.Engine().task("absent.csv")


def test_numbers_have_one_spelling_whichever_way_the_file_writes_them():
    def answers(spellings, **dialect):
        family, _ = load(table([(n, spellings[n % 4], "") for n in range(40)], **dialect), grader="numeric")
        return splits(family)

    clean = answers(["3.5", "7", "1234", "-0.25"])
    assert {item["answer"] for items in clean.values() for item in items} == {"3.5", "7", "1234", "-0.25"}
    assert answers(["3,50", "007", "1.234", "\u22120,25"], delimiter=";") == clean
    assert answers(["3.5", "+7.0", "1,234", "-2.5E-1"]) == clean


@pytest.mark.parametrize(
    "options, answer, right, wrong",
    [
        ({}, "007", ["007", " 007."], ["7", "007 or 8", "", None]),
        ({"grader": "numeric"}, "1234.5", ["1,234.50", "1234,5", "1234.5."], ["1234", "1234.5 2", "nan", None]),
        ({"grader": "numeric", "tolerance": 0.1}, "0.3", ["0.4", ".2"], ["0.41"]),
        ({"grader": "choice", "choices": ["A", "B"]}, "B", ["b", "(B)", "B)."], ["A", "A B", "Both", None]),
    ],
)
def test_graders_forgive_form_and_refuse_hedging(options, answer, right, wrong):
    family, _ = load(table([(n, answer, "") for n in range(40)]), **options)
    scores = [family.grade(family.example("tiny"), tw.Rollout(reply, "answer")) for reply in (*right, *wrong)]
    assert scores == [1] * len(right) + [0] * len(wrong)


def test_no_question_or_group_is_in_two_splits_and_rows_keep_theirs_as_the_file_grows():
    before = places(load(table())[0])
    extra = [(ROWS[0][0].upper(), *ROWS[0][1:]), (ROWS[1][0], "other", ""), ("Total", "", "")]
    family, task = load(table([*ROWS, *extra, *((n, "x", "") for n in range(100))]))
    after = places(family)
    assert len(after) == 399 and all(after[q] == before[q] for q, _, _ in ROWS[2:])
    remark = family.remark(task)
    assert "1 repeats; 2 rows that give one question different answers; 1 without a prompt or an answer" in remark
    assert f"On {task.eval_items} items, a score's 95% interval is up to ±0.1" in remark
    grouped = places(load(table(), group_by="shop")[0])
    assert len({(shop, grouped[question]) for question, _, shop in ROWS}) == 25


def test_a_changed_file_has_new_baselines_and_a_moved_one_keeps_them(lab):
    def baselines(*arguments):
        load(*arguments)
        lab.json("baselines", "--provider", "simulator")
        return lab.json("costs")["kinds"][0]["entries"]

    assert [baselines(table()), baselines(table(), "moved.csv"), baselines(table() + "\n")] == [1, 1, 2]


def test_a_job_reads_the_train_split_alone_and_needs_none_of_the_users_files(lab):
    Path("mine.py").write_text(OWN_CODE)
    options = {"code": "mine.py", "grader": "same_length", "tools": ["shop"], "keep": "Shop"}
    family, _ = load(table(), keys="models = [{name='weak', dialect='compact'}]", **options)
    lab.json("init", "job", "--starter")
    assert lab.json("validate", "job")["ok"]
    Path("job/data/train.jsonl").write_text('{"prompt": "mine", "answer": "1"}')
    assert "the task supplies this file" in lab.json("validate", "job", code=1)["problems"][0]["message"]

    read = ("read_file", {"path": "data/train.jsonl"})
    agent = Script(read, edit("{", "[", "data/train.jsonl"), ("write_file", {**read[1], "content": ""}), SUBMIT)
    episode = asyncio.run(lab.episode(agent))
    assert episode.status == "completed" and episode.result.trained.overlap == 0
    assert agent.replies[0].startswith('{"prompt"') and "read-only" in agent.replies[2]
    visible = json.dumps(agent.messages) + Path(episode.path, "recipe.json").read_text()

    def is_visible(item):
        number = item["prompt"].split('"')[1]
        return any(f"{quote}{number}{quote}; code" in visible for quote in ('\\"', '\\\\\\"'))

    assert all(map(is_visible, splits(family)["train"]))
    assert not any(map(is_visible, family.split("hidden", 1000) + family.split("test", 1000)))

    lab.json("export", "model", episode.id, "model")
    Path("data.csv").rename("new.csv")
    Path("mine.py").unlink()
    assert len(lab.json("predict", "model", "--file", "new.csv")["answers"]) == 300
    assert "data.csv" in (manifest := Path("model/trainwright.json").read_text()) and "/data.csv" not in manifest


@pytest.mark.parametrize(
    "source, message",
    [
        ("def other(): ...", "it has no function mine"),
        ("def mine(:", "SyntaxError"),
        ("import pytest\ndef mine(task, rollout): ...", "it imports pytest, but jobs have only the standard library"),
        ("def mine(task, rollout): ...\ndef plain(): ...", "uses the name plain"),
    ],
)
def test_code_that_a_job_could_not_run_is_refused(source, message):
    Path("mine.py").write_text(source)
    with pytest.raises(tw.ConfigError, match=message):
        load(table(), code="mine.py", grader="mine")
