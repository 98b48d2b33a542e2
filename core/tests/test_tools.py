"""Tools as people write them: their types, their schemas, and the conversion of a model's arguments."""

import enum
from typing import Annotated, Literal, Optional

import pytest
from hypothesis import given
from hypothesis import strategies as st

import trainwright as tw
from trainwright.rollout.tools import run_tool


def tool_with(annotation):
    def find(task, where):
        """Find."""

    find.__annotations__["where"] = annotation
    return tw.Tool.of(find)


@pytest.mark.parametrize(
    "annotation, spelling, given, expected",
    [
        (Optional[int], "int | None", "3", 3),  # noqa: UP045
        ("Optional[int]", "int | None", "None", None),
        (None | str, "str | None", "None", "None"),
        (int | None, "int | None", None, None),
        (int | str, "int | str", "3", "3"),
        (Literal["top", "low"], "Literal['top', 'low']", "top", "top"),
        (Literal[1, "all"], "Literal[1, 'all']", "1", 1),
        (list[str], "list[str]", ["a", "b"], ["a", "b"]),
        ("Sequence[float]", "list[float]", "[1, 2.5]", [1.0, 2.5]),
        (list[Literal["a", "b"]], "list[Literal['a', 'b']]", "['a']", ["a"]),
        (dict[str, list[int]], "dict[str, list[int]]", '{"a": ["1"]}', {"a": [1]}),
        (list, "list", [1, "a", None], [1, "a", None]),
        (Annotated[bool, "whether"], "bool", "True", True),
    ],
)
def test_an_argument_arrives_as_its_annotated_type(annotation, spelling, given, expected):
    tool = tool_with(annotation)
    assert tool.parameters == (tw.Parameter("where", spelling),)
    assert repr(tool.bind({"where": given})) == repr({"where": expected})


@pytest.mark.parametrize(
    "annotation, given",
    [(Literal["top"], "low"), (list[int], ["x"]), (list[int], "7"), (list, "[NaN]"), (dict, "[1]"), (int | None, "x")],
)
def test_a_wrong_argument_is_explained_to_the_model(annotation, given):
    with pytest.raises(ValueError, match="where must be of type"):
        tool_with(annotation).bind({"where": given})


@pytest.mark.parametrize("annotation", [set[int], enum.Enum("Side", "top low"), "NoSuchType", dict[int, str]])
def test_an_unsupported_type_is_refused_by_name(annotation):
    with pytest.raises(TypeError, match="find: annotate where as"):
        tool_with(annotation)


def search(words: list[str], *, side: Literal["top", "low"] = "top", limit: int | None = None, note=""):
    """Search."""
    return words, side, limit, note


def test_the_schema_shows_choices_and_lists_and_leaves_optional_parameters_out_of_the_required():
    parameters = tw.Tool.of(search).schema()["function"]["parameters"]
    assert parameters["required"] == ["words"]
    assert parameters["properties"] == {
        "words": {"type": "array", "items": {"type": "string"}},
        "side": {"type": "string", "enum": ["top", "low"]},
        "limit": {"type": "integer"},
        "note": {"type": "string"},
    }


@pytest.mark.parametrize(
    "signature, names, result",
    [
        ("place: str", ["place"], {"place": "shelf"}),
        ("task, place: str", ["place"], {"task": "ITEM", "place": "shelf"}),
        ("row: dict, place: str", ["place"], {"row": "ITEM", "place": "shelf"}),
        ("world, *, place: str", ["place"], {"world": "ITEM", "place": "shelf"}),
        ("place='floor'", ["place"], {"place": "shelf"}),
        ("", [], {}),
    ],
)
def test_a_tool_gets_the_item_only_if_it_asks_for_it(signature, names, result):
    definitions = {}
    exec(f"def find({signature}): return locals()", definitions)
    assert [parameter.name for parameter in tw.Tool.of(definitions["find"]).parameters] == names
    assert run_tool(definitions["find"], "ITEM", dict.fromkeys(names, "shelf")) == result


TEXT = st.text() | st.sampled_from(["side=low", "[a", "a, b]"])


@given(st.fixed_dictionaries({"words": st.lists(TEXT)}, optional={"limit": st.integers(), "note": TEXT}))
def test_the_compact_dialect_carries_lists_and_skips_optional_arguments(arguments):
    tool, compact = tw.Tool.of(search), tw.DIALECTS["compact"]
    (call,) = compact.read(tw.Turn(compact.write(tw.ToolCall("search", arguments), [tool])), [tool], 0).calls
    assert tool.bind(call.arguments) == arguments
