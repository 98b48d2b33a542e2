"""The corrections that a chat template gets, as the model sees them through a transcript."""

import pytest

import trainwright as tw
from chat_templates import CALLS, chat_template, tokenizer_with

SYSTEM = {"role": "system", "content": "Count in dozens."}
QUESTION = {"role": "user", "content": "How many?"}
TOOL = tw.Tool("count", "Count.", (tw.Parameter("place", "str"),))


def first_prompt(template, tools=()):
    tokenizer = tokenizer_with(template)
    return tokenizer.decode(tw.Transcript(tokenizer).prompt([SYSTEM, QUESTION], tools))


def reply_with(transcript, text):
    return transcript.record(transcript.prompt([SYSTEM, QUESTION], ()), transcript.encode(text), (), full=False)


def test_a_sound_template_is_left_as_it_is():
    source = chat_template(CALLS["qwen_json"])
    template = tw.ChatTemplate.of(tokenizer_with(source))
    assert (template.fixes, template.sources) == ({}, {"default": source})


@pytest.mark.parametrize(
    "before",
    [
        "{% set messages = messages | selectattr('role', 'ne', 'system') | list %}",
        "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}",
        "{% if tools %}{% set messages = messages | selectattr('role', 'ne', 'system') | list %}{% endif %}",
    ],
    ids=["dropped", "refused", "dropped beside tools"],
)
def test_a_system_prompt_without_a_place_starts_the_first_user_turn(before):
    prompt = first_prompt(chat_template(CALLS["qwen_json"], before=before), [TOOL])
    assert prompt.endswith("<|im_start|>user: Count in dozens.\n\nHow many?<|im_end|><|im_start|>assistant: ")


@pytest.mark.parametrize("expression", ["strftime_now('%d %b %Y')", "strftime_now(['%d', '%b', '%Y'] | join(' '))"])
def test_the_prompt_does_not_depend_on_the_day(expression):
    dated = "{% if strftime_now is defined %}It is {{ " + expression + " }}.{% endif %}"
    assert first_prompt(chat_template(before=dated)).startswith("It is 01 Jan 2025.<|im_start|>system")


@pytest.mark.parametrize(
    "opening, closed",
    [
        ("<think>\n", "<think>\n\n</think>\n\n"),
        ("<seed:think>", "<seed:think>\n</seed:think>\n\n"),
        ("[THINK]", "[THINK][/THINK]"),
        ("<think></think>", ": <think></think>"),
        ("{{ '' if enable_thinking is false else '<think>' }}", "assistant: "),
    ],
)
def test_the_prompt_leaves_no_thinking_block_open(opening, closed):
    assert first_prompt(chat_template(opening=opening)).endswith(closed)


def test_the_prompt_ends_with_whatever_the_template_puts_before_an_answer():
    source = chat_template().replace("{{ m.content }}", "{{ '<final>' if m.role == 'assistant' }}{{ m.content }}")
    assert first_prompt(source).endswith("assistant: <final>")


def test_a_reply_stops_at_the_templates_end_of_turn_and_is_trained_to_end_with_it():
    tokenizer = tokenizer_with(chat_template(end="<turn_over>\n"), ["<turn_over>"])
    transcript = tw.Transcript(tokenizer)
    turn = reply_with(transcript, "72<turn_over>")
    assert (turn.text, turn.stop_reason) == ("72", "stop")
    assert tokenizer.decode([transcript.end]) == "<turn_over>"
    assert tokenizer.eos_token_id in transcript.stop


def test_a_model_without_a_template_gets_a_plain_one_and_its_reply_ends_where_the_next_turn_starts():
    tokenizer = tokenizer_with(None)
    transcript = tw.Transcript(tokenizer)
    turn = reply_with(transcript, "72\n\nUser:\nAnd the model rambles on")
    assert (turn.text, turn.stop_reason) == ("72", "stop")
    later = [SYSTEM, QUESTION, {"role": "assistant", "content": "72"}, {"role": "user", "content": "Sure?"}]
    expected = "Count in dozens.\n\nUser:\nHow many?\n\nAssistant:\n72\n\nUser:\nSure?\n\nAssistant:\n"
    assert tokenizer.decode(transcript.prompt(later, ())) == expected


def test_a_model_with_several_templates_uses_the_one_for_tools_only_with_tools():
    templates = {"default": chat_template(before="PLAIN"), "tool_use": chat_template(CALLS["olmo"], before="TOOLS")}
    assert first_prompt(templates).startswith("PLAIN")
    assert first_prompt(templates, [TOOL]).startswith("TOOLS")


def test_a_tools_result_can_stay_inside_the_models_turn():
    # Like Gemma 4's template, this one shows a result only after its call, and ends a call with a token of its own.
    source = (
        "{{ tools | tojson if tools }}{% for m in messages %}"
        "{% if m.tool_calls %}model: {{ m.tool_calls[0].function.arguments | tojson }}<tool_response>"
        "{% elif m.role == 'tool' %}{{ m.content if loop.previtem.tool_calls }}|"
        "{% else %}{{ 'model' if m.role == 'assistant' else m.role }}: {{ m.content }}<|im_end|>{% endif %}"
        "{% endfor %}{{ 'model: ' if add_generation_prompt and messages[-1].role != 'tool' }}"
    )
    tokenizer = tokenizer_with(source, ["<tool_response>"])
    transcript, dialect = tw.Transcript(tokenizer), tw.DIALECTS["native"]
    reply = transcript.encode("CALL<tool_response>")
    assert transcript.record(transcript.prompt([QUESTION], [TOOL]), reply, (), full=False).stop_reason == "stop"
    call = tw.ToolCall("count", {"place": "shelf"}, "call_0_0")
    messages = [QUESTION, dialect.said(tw.Turn(calls=(call,))), dialect.result(call, "72")]
    assert tokenizer.decode(transcript.prompt(messages, [TOOL])).endswith("model: CALL<tool_response>72|")


def test_a_reply_keeps_its_spaces_before_punctuation():
    tokenizer = tokenizer_with(chat_template())
    tokenizer.clean_up_tokenization_spaces = True
    assert reply_with(tw.Transcript(tokenizer), "ls . , isn 't<|im_end|>").text == "ls . , isn 't"


@pytest.mark.parametrize("source, cause", [("{{ messages | no_such_filter }}", "failed"), ("Hello", "leaves out")])
def test_a_template_that_cannot_be_corrected_is_refused(source, cause):
    with pytest.raises(tw.InfrastructureFault, match=cause):
        first_prompt(source)


def test_a_reply_also_stops_at_a_token_that_ends_only_earlier_turns():
    source = chat_template(end="{{ eos_token if loop.last else '<turn_over>' }}")
    assert reply_with(tw.Transcript(tokenizer_with(source, ["<turn_over>"])), "72<turn_over>").text == "72"
