"""The rollout loop, and the compact and native formats of tool calls."""

import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import trainwright as tw
from stand_ins import Script
from trainwright import DIALECTS, Call, Example, Rules, Tool, ToolCall, ToolError, Turn
from trainwright.rollout.loop import roll_out


def lookup(task, name: str, field: str):
    """Look a person up."""


def calc(task, expression: str):
    """Calculate."""


def scale(task, count: int, factor: float, exact: bool = False):
    """Scale."""


TOOLS = tuple(map(Tool.of, (lookup, calc, scale)))
COMPACT = DIALECTS["compact"]
NATIVE = DIALECTS["native"]


async def echo_tool(name, arguments):
    """Stand in for every tool by returning its arguments. The expression "boom" fails."""
    if arguments.get("expression") == "boom":
        raise ToolError("it broke")
    return json.dumps(arguments)


async def play(*turns, dialect="compact", max_turns=4, example=None):
    """Roll out a policy that plays these turns, and return the rollout and the policy."""
    policy = Script(*(Turn(turn) if isinstance(turn, str) else turn for turn in turns))
    rules = Rules("Be brief.", TOOLS, dialect, max_turns, example)
    return await roll_out(policy, "Go.", echo_tool, rules), policy


@pytest.mark.parametrize(
    "text, arguments",
    [
        ("calc((1+2)*3)", {"expression": "(1+2)*3"}),
        ("calc(max(1, 2))", {"expression": "max(1, 2)"}),
        (' calc("1+2").\nand then', {"expression": "1+2"}),
        ("lookup(Ada, boss)", {"name": "Ada", "field": "boss"}),
        ('lookup("Lovelace, \\"Ada\\"", boss)', {"name": 'Lovelace, "Ada"', "field": "boss"}),
        ("lookup(007, 1.10)", {"name": "007", "field": "1.10"}),
        ("scale(3, 1.5, TRUE)", {"count": 3, "factor": 1.5, "exact": True}),
        ("scale(3, 2)", {"count": 3, "factor": 2.0}),
    ],
)
async def test_compact_arguments_are_converted_by_their_annotations(text, arguments):
    rollout, _ = await play(text, "answer(42)")
    assert [(call.arguments, call.error) for call in rollout.calls] == [(arguments, None)]
    assert (rollout.answer, rollout.stop_reason) == ("42", "answer")


@pytest.mark.parametrize(
    "text, cause",
    [
        ("scale(3.5, 1)", "count must be of type int"),
        ("scale(3, nan)", "factor must be of type float"),
        ("lookup(Ada)", "needs field"),
        ("lookup(a, b, c)", "takes 2 arguments, not 3"),
        ("search(x)", "no tool search"),
        ("calc(boom)", "it broke"),
    ],
)
async def test_a_bad_call_is_an_error_reply_and_the_rollout_goes_on(text, cause):
    rollout, policy = await play(text, "answer(1)")
    assert cause in rollout.calls[0].error
    assert policy.messages[-1]["content"] == f"error: {rollout.calls[0].error}"
    assert rollout.answer == "1"


@given(st.text(), st.text())
def test_the_compact_dialect_reads_back_any_arguments_that_it_writes(first, second):
    for call in (ToolCall("lookup", {"name": first, "field": second}), ToolCall("calc", {"expression": first})):
        written = Turn(COMPACT.write(call, TOOLS))
        assert COMPACT.read(written, TOOLS, 0).calls == (call,)


@pytest.mark.parametrize(
    "turns, dialect, reason",
    [
        (["It is 42."], "compact", "no_answer"),
        (["calc(1)"] * 4, "compact", "max_turns"),
        ([Turn("answer((4)", stop_reason="length")], "compact", "max_tokens"),
        ([Turn("4", stop_reason="length")], "native", "max_tokens"),
        ([Turn(stop_reason="context")], "native", "context"),
        ([" "], "native", "no_answer"),
    ],
)
async def test_an_unfinished_rollout_has_no_answer(turns, dialect, reason):
    rollout, _ = await play(*turns, dialect=dialect)
    assert (rollout.answer, rollout.stop_reason) == (None, reason)


async def test_the_model_sees_the_tools_and_the_example_but_the_rubric_does_not_see_the_example():
    example = Example("One and one.", (Call("calc", {"expression": "1+1"}, "2"),), "2")
    rollout, policy = await play("answer(3)", example=example)
    assert "lookup(name, field): Look a person up." in policy.messages[0]["content"]
    shown_to_the_model = [message["content"] for message in policy.messages[1:]]
    assert shown_to_the_model == ["One and one.", "calc(1+1)", "2", "answer(2)", "Go."]
    assert [message["content"] for message in rollout.messages[1:]] == ["Go.", "answer(3)"]


async def test_the_native_answer_is_the_first_reply_without_a_call():
    good = NATIVE.write(ToolCall("calc", {"expression": "1+1"}), TOOLS)
    unknown = NATIVE.write(ToolCall("guess"), TOOLS)
    calls = f"{good}<tool_call>{{oops</tool_call>{unknown}"
    rollout, policy = await play(calls, "<think>3?</think> 2 <tool_call>{oops</tool_call> 4", dialect="native")
    assert [(call.name, call.error is None) for call in rollout.calls] == [("calc", True), ("guess", False)]
    answered_ids = [message["tool_call_id"] for message in policy.messages[3:]]
    assert answered_ids == [call["id"] for call in policy.messages[2]["tool_calls"]]
    assert rollout.answer == "2"


def test_the_loop_and_the_sandbox_run_with_only_the_standard_library(folder):
    source = "def make_task(rng): return dict(prompt='hi', answer=1)"
    job = tw.Job.freeze({"environment.py": source}, tw.JobSettings(base_model="m"))
    model = tw.Model(name="m", dialect="compact")
    rules = Rules("", (), "compact", 1)
    tw.Recipe(job=job, model=model, limits=tw.Limits(), seed=0, rules=rules).carry(folder)
    code = (
        "import pathlib; from portable.carried import CarriedJob\n"
        "job = CarriedJob(pathlib.Path()); print(job.task(0)['prompt']); job.close()"
    )
    # With -S, Python cannot import any installed package.
    process = subprocess.run([sys.executable, "-S", "-c", code], capture_output=True, text=True)
    assert process.stdout == "hi\n", process.stderr
