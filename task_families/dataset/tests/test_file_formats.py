"""The same rows are read from every format, and nothing is dropped or cut without a word."""

import datetime
import decimal
import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

import trainwright as tw
from trainwright_dataset import ReadOptions, json_source, rows

RECORDS = [{"prompt": f"Où est {n}?\nSay.", "answer": ["007", "NA", "été"][n % 3]} for n in range(60)]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
SAVED = {
    "flat.json": json.dumps(RECORDS),
    "indented.json": json.dumps(RECORDS, indent=2, ensure_ascii=False),
    "windows.json": json.dumps(RECORDS, indent=2, ensure_ascii=False).replace("\n", "\r\n").encode("utf-16"),
    "wrapped.json": json.dumps({"description": "Mine", "authors": [{"name": "Ann"}], "data": RECORDS}, indent=1),
    "columns.json": json.dumps({key: {n: row[key] for n, row in enumerate(RECORDS)} for key in RECORDS[0]}),
    "lists.json": json.dumps({key: [row[key] for row in RECORDS] for key in RECORDS[0]}),
    "jq.json": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "lines.json": LINES,
    "lines.ndjson": LINES,
    "array.jsonl": json.dumps(RECORDS, indent=2),
}


def open_reader(content, name="data.jsonl", needs_answers=True, **options):
    if isinstance(content, pyarrow.Table):
        pyarrow.parquet.write_table(content, name)
    elif isinstance(content, list):
        Path(name).write_text("".join(json.dumps(record) + "\n" for record in content))
    else:
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return rows.RowReader(name, ReadOptions(file=name, **options), needs_answers=needs_answers)


def read(*arguments, **options):
    return list(open_reader(*arguments, **options))


def turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


@pytest.mark.parametrize("name", [*SAVED, "data.parquet"])
def test_every_format_gives_the_same_rows_and_needs_no_task_file(name):
    assert [row.cells for row in read(SAVED.get(name) or pyarrow.Table.from_pylist(RECORDS), name)] == RECORDS
    assert tw.Engine().task(name).family == "dataset"


def test_a_json_task_file_is_not_taken_for_data():
    Path("task.json").write_text(json.dumps({"famly": "calc_chain", "limits": {"max_steps": 2}}))
    with pytest.raises(tw.ConfigError, match="family"):
        tw.Engine().task("task.json")


def test_parquet_values_are_spelled_as_a_person_would_write_them():
    columns = {
        "whole": pyarrow.array([72.0, float("nan")]),
        "single": pyarrow.array([0.1, None], pyarrow.float32()),
        "money": pyarrow.array([decimal.Decimal("1.50"), None]),
        "day": pyarrow.array([datetime.date(2024, 2, 1), None]),
        "category": pyarrow.array(["a", None]).dictionary_encode(),
        "raw": pyarrow.array(["é".encode(), None]),
        "nested": pyarrow.array([{"n": 2.0, "ok": True}, None]),
    }
    table = pyarrow.table({"prompt": ["a", "b"], "answer": [1, 2], "image": [b"\xff", b"\xfe"], **columns})
    full, empty = read(table, "data.parquet", keep=list(columns))
    expected = ["72", "0.1", "1.50", "2024-02-01", "a", "é", '{"n": 2, "ok": true}']
    assert [full.cells[name] for name in columns] == expected
    assert not any(empty.cells[name] for name in columns)


@pytest.mark.parametrize(
    "path, value, answers",
    [
        ("label.text", {"Text": "a", "by": "Ann"}, ("a",)),
        ("label[1]", ["a", "b"], ("b",)),
        ("label.-1.text", [{"text": "a"}, {"text": "b"}], ("b",)),
        ("label.text", [{"text": "a"}, {"text": "b"}], ("a", "b")),
        ("label.text", '{"text": "a"}', ("a",)),
        ("label", ["72", 72, None, "six dozen"], ("72", "six dozen")),
        ("label", {"n": 1.5, "code": "007", "é": None}, ('{"n": 1.5, "code": "007", "é": null}',)),
        ("label", [{"n": 1}], ('[{"n": 1}]',)),
        ("label", '="a"', ('="a"',)),
    ],
)
def test_nested_fields_are_found_and_a_list_gives_several_answers(path, value, answers):
    assert read([{"prompt": "q", "label": value}], answer=path)[0].answers == answers


def test_a_key_with_a_dot_is_preferred_to_a_nested_field():
    assert read([{"prompt": "q", "a.b": "flat", "a": {"b": "nested"}}], answer="a.b")[0].answers == ("flat",)


def test_a_list_is_one_answer_under_the_json_grader():
    records = [{"prompt": "q", "answer": ["a", 1]}, {"prompt": "r", "answer": []}]
    assert [row.answers for row in read(records, grader="json")] == [('["a", 1]',), ("[]",)]


SYSTEM = {"role": "system", "content": "Be brief."}
CHAT = turns("Hi", "Hello", "2+2?", "4")
SHAREGPT = [{"from": ("human", "gpt")[n % 2], "value": turn["content"]} for n, turn in enumerate(CHAT)]
PARTS = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in CHAT]


@pytest.mark.parametrize(
    "record, options",
    [
        ({"messages": [SYSTEM, *CHAT]}, {}),
        ({"messages": [{"role": "developer", "content": [{"text": "Be brief."}]}, *PARTS]}, {}),
        ({"messages": json.dumps([SYSTEM, *CHAT])}, {}),
        ({"prompt": "Hi", "messages": [SYSTEM, *CHAT]}, {}),
        ({"system": "Be brief.", "conversations": SHAREGPT}, {}),
        ({"dialog": [SYSTEM, *CHAT]}, {"prompt": "dialog"}),
        ({"messages": [SYSTEM, *CHAT]}, {"prompt": "messages", "answer": "messages"}),
        ({"messages": [SYSTEM, *CHAT[:3]], "label": 4}, {"answer": "label"}),
        ({"prompt": [SYSTEM, *CHAT[:3]], "completion": CHAT[3:]}, {"answer": "completion"}),
    ],
)
def test_a_conversation_gives_earlier_turns_a_prompt_and_an_answer(record, options):
    for name, content in (("data.jsonl", [record]), ("data.parquet", pyarrow.Table.from_pylist([record]))):
        (row,) = read(content, name, **options)
        assert row.earlier == (SYSTEM, *CHAT[:2])
        assert (row.cells[options.get("prompt", "prompt")], row.answers) == ("2+2?", ("4",))


def test_what_a_conversation_loses_is_reported():
    call = [CHAT[0], {"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]}]
    image = turns([{"type": "image_url", "image_url": {}}], "a cat")
    reader = open_reader([{"messages": messages} for messages in (CHAT[:3], call, call, image)])
    assert [(row.cells["prompt"], row.answers) for row in reader] == [("Hi", ("Hello",))]
    assert reader.notes == [
        "a last turn of the user that has no reply, on line 1",
        "a conversation with tool calls, in 2 rows, from line 2",
        "a conversation with content that is not text, such as an image, on line 4",
    ]


def test_an_unanswered_turn_is_the_question_to_predict():
    (row,) = read([{"messages": CHAT[:3]}], needs_answers=False)
    assert (row.cells["prompt"], row.answers) == ("2+2?", ())


def test_the_reply_in_a_transcript_is_not_taken_for_the_right_answer():
    with pytest.raises(tw.ConfigError, match="there is no column 'prompt'"):
        read([{"item": RECORDS[0], "messages": CHAT}], needs_answers=False)


@pytest.mark.parametrize(
    "body, kept",
    [
        ("cat,3\ntotal,5\nsum,3\nhorse,5\n", 4),
        ("cat,3\nhorse,5\ntotal,5\n", 3),
        ("cat,noun\nrun,verb\ntotal,noun\n", 3),
        ("cat,3\nhorse,5\nTotal,8\n", 2),
        ('cat,"1,5"\nhorse,2\nTotal:,"3,5"\n', 2),
        ("cat,noun\nrun,verb\nTotal,2\n", 2),
    ],
)
def test_total_is_a_question_unless_it_sums_up_the_rows_above_it(body, kept):
    reader = open_reader(f"prompt,answer\n{body}", "data.csv")
    assert len(list(reader)) == kept
    assert len(reader.notes) == body.count("\n") - kept


@pytest.mark.parametrize("name", ["data.csv", "data.jsonl"])
def test_a_very_long_cell_is_read_whole(name):
    text = "word " * 250_000 + "end"
    content = f"prompt,answer\n{text},a\n" if name == "data.csv" else [{"prompt": text, "answer": "a"}]
    assert read(content, name)[0].cells["prompt"] == text


def test_a_first_row_without_an_answer_does_not_hide_the_column():
    assert [row.answers for row in read([{"prompt": "a"}, {"prompt": "b", "answer": 1}])] == [(), ("1",)]


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.csv", "text,label\na,b\n", "a.csv:1: there is no column 'prompt', only 'text', 'label'.*--prompt and --an"),
        ("a.json", '[{"prompt": "a", "label": {"text": 1}}]', "row 1: there is no column 'answer'.*'label.text'"),
        ("a.parquet", pyarrow.table({"text": ["a"]}), "there is no column 'prompt', only 'text'"),
        ("a.parquet", "version 1\noid sha256:0\n", "cannot be read as Parquet.*Git LFS"),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt": }]', "a.json:3: it is not valid JSON"),
        ("a.json", '[{"prompt": "a", "answer": 1}, 7]', "a.json: row 2: this is not one whole JSON object"),
        ("a.json", '{"train": [{"prompt": 1}], "test": [{"prompt": 2}]}', "several lists of rows .'train', 'test'"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt"\n', "a.jsonl:2: this is not one whole JSON object"),
        ("a.jsonl", '{"prompt": "\\ud83d", "answer": 1}', "a.jsonl:1: a value is not valid Unicode"),
        ("a.jsonl", [{"messages": [{"role": "tool", "content": "1"}]}], "no row can be used.*tool calls"),
        ("a.csv", "prompt,answer\nOù?,été\n".encode() + b"It\x92s,a\n", "mixes two of them"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_malformed_file_is_refused_with_its_place_and_cause(name, content, message):
    with pytest.raises(tw.ConfigError, match=message):
        read(content, name)


@pytest.mark.parametrize("module, limit", [(rows, "MAX_TEXT_FILE_BYTES"), (json_source, "MAX_DOCUMENT_BYTES")])
def test_the_refusal_of_a_large_file_names_the_limit(monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 100)
    with pytest.raises(tw.ConfigError, match=r"larger than the limit of \d GiB.*Parquet"):
        read(SAVED["flat.json"], "data.json")
