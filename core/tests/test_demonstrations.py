"""An environment's items and conversations become the examples of an `sft` stage, or validation says why not."""

import contextlib
import json

import pytest

import trainwright as tw
from trainwright.jobs.environments import PlainPython
from trainwright.rollout.demonstrations import Demonstrations
from trainwright.rollout.loop import roll_out
from trainwright.rollout.plan import Plan

PLAIN = tw.Rules("Be brief.", (), "compact", 1, plain=True)
ROWS = """
def demonstrations(rng):
    for number in rng.sample(range(10), 10):
        yield {"prompt": f"Say {number}.", "answer": str(number)}
"""
CALC = """
def calc(task, expression: str) -> str:
    return str(eval(expression))
TOOLS = [calc]
"""
MAKE_TASK = """
def make_task(rng):
    number = rng.randint(0, 999)
    return {"prompt": f"Start with {number}. Add 1.", "answer": str(number + 1)}
"""
SOLVE = """
def solve(task):
    return [("calc", {"expression": f"{int(task['answer']) - 1}+1"})], task["answer"]
"""


def calc(task, expression: str) -> str:
    """Work out an expression."""


@pytest.fixture
def demonstrations_of(folder):
    """Return a function that opens an environment.py, and returns its demonstrations in batches of four."""
    with contextlib.ExitStack() as stack:

        def demonstrations_of(code, rules=PLAIN):
            environment = PlainPython().open({"environment.py": code}, unsafe_no_sandbox=False, scratch=folder)
            stack.callback(environment.close)
            return Demonstrations(environment, Plan(rules, weights={}, seed=3, steps=5, groups=4))

        yield demonstrations_of


async def test_each_row_is_read_once_in_an_epoch_and_a_resumed_stage_gets_the_same_rows(demonstrations_of):
    source = demonstrations_of(ROWS)
    batches = [await source.batch(step) for step in range(5)]
    replies = [demonstration.exchanges[0].reply for batch in batches for demonstration in batch]
    assert sorted(replies[:10]) == sorted(replies[10:]) == list("0123456789")
    assert replies[:10] != replies[10:]
    assert await demonstrations_of(ROWS).batch(3) == batches[3]


@pytest.mark.parametrize("dialect", ["compact", "native"])
async def test_a_solution_is_replayed_through_the_real_tools(demonstrations_of, dialect):
    rules = tw.Rules("Use the tool.", (tw.Tool.of(calc),), dialect, 3)
    demonstration, *_ = await demonstrations_of(CALC + MAKE_TASK + SOLVE, rules).batch(0)
    call, answer = demonstration.exchanges
    right = demonstration.item["answer"]
    assert f"{int(right) - 1}+1" in call.reply
    assert right in answer.messages[-1]["content"]
    assert answer.reply == {"compact": f"answer({right})", "native": right}[dialect]


async def test_every_assistant_message_of_a_conversation_is_demonstrated_in_the_models_dialect(demonstrations_of):
    messages = [
        {"role": "user", "content": "What is 2+2?"},
        {"role": "assistant", "tool_calls": [{"function": {"name": "calc", "arguments": '{"expression": "2+2"}'}}]},
        {"role": "tool", "content": "4"},
        {"role": "assistant", "content": "4"},
    ]
    code = f"{CALC}\ndef demonstrations(rng):\n    yield {{'messages': {messages!r}}}"
    demonstration, *_ = await demonstrations_of(code, tw.Rules("", (tw.Tool.of(calc),), "compact", 3)).batch(0)
    assert [exchange.reply for exchange in demonstration.exchanges] == ["calc(2+2)", "answer(4)"]


async def validate_sft(lab, code):
    lab.allow(methods='["sft"]')
    async with lab.engine("inner.type=torch") as engine:
        task = engine.task()
        job_toml = f"base_model = {json.dumps(task.models[0].name)}\n[[stage]]\nmethod = 'sft'"
        return await engine.validate_files(task, {"environment.py": CALC + code, "job.toml": job_toml})


@pytest.mark.parametrize("code", [MAKE_TASK + SOLVE, ROWS + SOLVE])
async def test_a_supervised_job_needs_no_rubric_and_only_one_source_of_items(lab, code):
    assert (await validate_sft(lab, code)).problems == ()


@pytest.mark.parametrize(
    ("code", "problem"),
    [
        (MAKE_TASK, "solve"),
        (MAKE_TASK + SOLVE.replace("+1", "/0"), "tool_failed"),
        (SOLVE + "def demonstrations(rng):\n    return []", "demonstrations"),
        (SOLVE + "def demonstrations():\n    yield {}", "demonstrations"),
        (SOLVE + "def demonstrations(rng):\n    yield 1 / 0", "demonstrations"),
        (SOLVE + "def demonstrations(rng):\n    yield 'text'", "task_malformed"),
        ("def demonstrations(rng):\n    yield {'messages': [{'role': 'user', 'content': 'Hi'}]}", "task_malformed"),
        (SOLVE + "def demonstrations(rng):\n    yield {'prompt': 'Same.', 'answer': '1'}", "tasks_alike"),
        (SOLVE + "import random\n" + ROWS.replace("rng.sample", "random.SystemRandom().sample"), "not_reproducible"),
        (SOLVE + ROWS.replace('{number}."', '{number}." * 900'), "task_too_long"),
    ],
)
async def test_demonstrations_that_cannot_be_trained_on_are_refused(lab, code, problem):
    assert [found.code for found in (await validate_sft(lab, code)).problems] == [problem]


class Replies:
    def __init__(self, text, stop_reason="stop"):
        self.turn = tw.Turn(text, stop_reason=stop_reason)

    async def act(self, messages, tools):
        self.shown = (messages, tools)
        return self.turn


async def test_a_plain_reply_is_the_answer_and_an_items_own_system_prompt_replaces_the_tasks():
    earlier = [{"role": "system", "content": "Mine."}, {"role": "user", "content": "Hi"}]
    policy = Replies(" Paris\n")
    assert (await roll_out(policy, "Capital?", None, PLAIN, earlier)).answer == "Paris"
    assert policy.shown == ([*earlier, {"role": "user", "content": "Capital?"}], ())


async def test_a_plain_reply_that_was_cut_off_is_no_answer():
    rollout = await roll_out(Replies("12", stop_reason="length"), "?", None, PLAIN)
    assert (rollout.answer, rollout.stop_reason) == (None, "max_tokens")


async def test_a_policy_that_cannot_be_restricted_still_answers_with_one_of_the_choices():
    rules = tw.Rules("", (), "compact", 1, plain=True, choices=("card lost", "card arrival"))
    assert (await roll_out(Replies("Card arrived"), "?", None, rules)).answer == "card arrival"
