"""Every call format must carry any arguments and any answer unchanged."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

import trainwright as tw
from stand_ins import Script
from trainwright.jobs.call_formats import translate_demonstration, with_call_format
from trainwright.rollout.dialects import agent_dialect
from trainwright.rollout.loop import roll_out

FORMATS = {each.name: each for each in tw.installed_call_formats(tw.Registry())}
AGENT = agent_dialect("native", list(FORMATS.values()))


def store(text: str, größe: int, ratio: float, exact: bool, tags: list[str], table: dict[str, list[int]]):
    """Store."""


def note(text: str):
    """Note."""


TOOLS = (tw.Tool.of(store), tw.Tool.of(note))
TRICKY = [
    "1.10",
    "007",
    "null",
    '{"a": 1}',
    "\\n",
    "'\"",
    "日本語",
    "مرحبا",
    "😀",
    "e\u0301",
    "\r\n",
    "  ",
    "}",
    "])",
    ",",
]
TAGS = ["</think>", "<think>", "<tool_call>", "</tool_call>", "</parameter>", "<function=f>", "</function_calls>"]
TAGS += ["<|tool_call_end|>", "<tool_call|>", "<end_function_call>", "<escape>", '<|"|>', "<|python_tag|>"]
PIECES = st.text(st.characters(codec="utf-8"), max_size=8) | st.sampled_from(TRICKY)
PLAIN_TEXT = st.lists(PIECES, max_size=4).map("".join)
TEXT = st.lists(PIECES | st.sampled_from(TAGS).map("see {} here".format), max_size=4).map("".join)
ARGUMENTS = st.fixed_dictionaries(
    {
        "text": TEXT,
        "größe": st.integers(),
        "ratio": st.floats(allow_nan=False, allow_infinity=False),
        "exact": st.booleans(),
        "tags": st.lists(TEXT, max_size=3),
        "table": st.dictionaries(PLAIN_TEXT, st.lists(st.integers(), max_size=2), max_size=2),
    }
)


def roll(call_format, *replies):
    """Roll out a small model that writes these replies."""

    async def call_tool(name, arguments):
        return "ok"

    policy = with_call_format(Script(*map(tw.Turn, replies)), call_format)
    return asyncio.run(roll_out(policy, "Go.", call_tool, tw.Rules("", TOOLS, "native", len(replies))))


@pytest.fixture(params=FORMATS)
def call_format(request):
    return FORMATS[request.param]


@given(arguments=ARGUMENTS, answer=TEXT.map(str.strip).filter(bool))
def test_any_arguments_and_any_answer_survive_a_rollout(call_format, arguments, answer):
    rollout = roll(call_format, call_format.write([tw.ToolCall("store", arguments)]), answer)
    assert [(call.name, call.arguments, call.error) for call in rollout.calls] == [("store", arguments, None)]
    assert rollout.answer == answer


@pytest.mark.parametrize("thinking", ["", "<think>Is it </think>", "Hmm.</think>", "It is 7 </think>\n\n"])
@pytest.mark.parametrize("answer", ["Write `{}` first.", "Keep what follows {} in a reply."])
def test_an_answer_may_mention_a_tag(call_format, thinking, answer):
    for tag in [*TAGS, "<function_calls>", "<|tool_call_start|>", "<|tool_call>", "<start_function_call>"]:
        assert roll(call_format, thinking + answer.format(tag)).answer == answer.format(tag)


@pytest.mark.parametrize("name", sorted(FORMATS.keys() - {"llama_json"}))
def test_a_malformed_call_is_never_part_of_an_answer(name):
    written = FORMATS[name].write([tw.ToolCall("note", {"text": "72 and more"})])
    assert roll(FORMATS[name], "Let me see. " + written[: written.index(" and")]).answer == "Let me see."


@given(arguments=ARGUMENTS, thinking=st.sampled_from(["", "<think>Hmm.</think>\n", "Hmm.\n</think>\n\n"]))
def test_an_agents_calls_are_made_in_any_format(call_format, arguments, thinking):
    (call,) = AGENT.read(tw.Turn(thinking + call_format.write([tw.ToolCall("store", arguments)])), TOOLS, 0).calls
    assert (call.name, TOOLS[0].bind(call.arguments)) == ("store", arguments)


@pytest.mark.parametrize("opening", ["<think>", ""])
def test_a_call_that_is_only_considered_is_not_made(call_format, opening):
    considered, made = (call_format.write([tw.ToolCall("note", {"text": text})]) for text in ("considered", "made"))
    turn = AGENT.read(tw.Turn(f"{opening}Perhaps {considered}</think>{made}"), TOOLS, 0)
    assert [call.arguments for call in turn.calls] == [{"text": "made"}]


@pytest.mark.parametrize("inner", sorted(FORMATS.keys() - {"qwen_xml", "gemma4", "function_gemma"}))
def test_a_call_that_an_argument_quotes_is_not_made(call_format, inner):
    quoted = "Write " + FORMATS[inner].write([tw.ToolCall("store", {})]).replace("\n", " ")
    turn = AGENT.read(tw.Turn(call_format.write([tw.ToolCall("note", {"text": quoted})])), TOOLS, 0)
    assert [(call.name, call.arguments) for call in turn.calls] == [("note", {"text": quoted})]


def test_a_call_that_was_cut_off_is_never_made(call_format):
    written = call_format.write([tw.ToolCall("note", {"text": "the whole text"})])
    for length in range(written.index("whole") + 1):
        assert all(call.error for call in AGENT.read(tw.Turn(written[:length]), TOOLS, 0).calls)
    assert AGENT.read(tw.Turn(written[: written.index("whole")]), TOOLS, 0).calls


@pytest.mark.parametrize("name", sorted(FORMATS.keys() - {"llama_json"}))
def test_several_calls_keep_their_order(name):
    written = FORMATS[name].write([tw.ToolCall("note", {"text": text}) for text in "ab"])
    assert [call.arguments["text"] for call in roll(FORMATS[name], written, "done").calls] == ["a", "b"]


@pytest.mark.parametrize(
    "name, reply, text",
    [
        ("olmo", "<function_calls>note('a\\d')</function_calls>", "a\\d"),
        ("lfm2", '<|tool_call_start|>[note(text="\\ud83d\\ude00")]<|tool_call_end|>', "😀"),
        ("llama_json", '<|python_tag|>{"type": "function", "name": "note", "parameters": {"text": "a"}}', "a"),
        ("qwen_xml", "<tool_call><function=note><parameter=text>a</parameter></function></tool_call>", "a"),
    ],
)
def test_other_spellings_that_models_use_are_read(name, reply, text):
    assert [call.arguments for call in roll(FORMATS[name], reply, "done").calls] == [{"text": text}]


def test_python_in_a_call_is_never_run(folder):
    (call,) = FORMATS["olmo"].parse("<function_calls>note(text=open('made', 'w'))</function_calls>", TOOLS).calls
    assert call.error and not (folder / "made").exists()


def test_json_that_is_not_a_call_is_llamas_answer():
    assert roll(FORMATS["llama_json"], '{"name": "Ada", "age": 36}').answer == '{"name": "Ada", "age": 36}'


def demonstration(text):
    reply = tw.DIALECTS["native"].write(tw.ToolCall("note", {"text": text}), TOOLS)
    return tw.Demonstration({}, (tw.Exchange((), TOOLS, reply), tw.Exchange((), TOOLS, "72")))


def test_demonstrations_are_written_in_the_models_own_format():
    exchanges = translate_demonstration(demonstration("é"), FORMATS["olmo"]).exchanges
    assert [exchange.reply for exchange in exchanges] == ['<function_calls>note(text="é")</function_calls>', "72"]


@pytest.mark.parametrize("name, text", [("qwen_xml", "a\n</parameter>\nb"), ("gemma4", 'a<|"|>,b')])
def test_a_demonstration_that_a_format_cannot_hold_is_refused(name, text):
    with pytest.raises(tw.EnvironmentFault, match="cannot hold"):
        translate_demonstration(demonstration(text), FORMATS[name])
