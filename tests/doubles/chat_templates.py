"""Small chat templates that write tool calls as each model family does, and a tokenizer to use them with."""

import copy
import functools

import transformers

from toy_models import SMOL

_PAIRS = "{% for name, value in call.arguments | items %}PAIR{% endfor %}"
_COMMA = "{{ '' if loop.last else ',' }}"
_PYTHON = "{{ call.name }}(" + _PAIRS.replace("PAIR", "{{ name }}={{ value | tojson }}" + _COMMA) + ")"


def _gemma(quote):
    pair = "{{ name }}:{{ QUOTE ~ value ~ QUOTE if value is string else value }}".replace("QUOTE", repr(quote))
    return "call:{{ call.name ~ '{' }}" + _PAIRS.replace("PAIR", pair + _COMMA) + "}"


CALLS = {
    "qwen_json": "<tool_call>{{ call | tojson }}</tool_call>",
    "qwen_xml": "<tool_call><function={{ call.name }}>"
    + _PAIRS.replace("PAIR", "<parameter={{ name }}>{{ value }}</parameter>")
    + "</function></tool_call>",
    "llama_json": "{{ {'name': call.name, 'parameters': call.arguments} | tojson }}",
    "gemma4": "<|tool_call>" + _gemma('<|"|>') + "<tool_call|>",
    "function_gemma": f"<start_function_call>{_gemma('<escape>')}<end_function_call>",
    "olmo": f"<function_calls>{_PYTHON}</function_calls>",
    "lfm2": f"<|tool_call_start|>[{_PYTHON}]<|tool_call_end|>",
}
"""The Jinja that writes one call, by the name of the format that should read it."""


def chat_template(call=None, *, before="", end="<|im_end|>", opening=""):
    """Return a template. `before` precedes it, `end` ends each turn, and `opening` starts the model's reply."""
    tools = "{% if tools %}{{ tools | tojson }}{% endif %}" if call else ""
    calls = "{% for call in m.get('tool_calls', []) | map(attribute='function') %}" + (call or "") + "{% endfor %}"
    turns = "{% for m in messages %}<|im_start|>{{ m.role }}: {{ m.content }}" + calls + end + "{% endfor %}"
    return before + tools + turns + "{% if add_generation_prompt %}<|im_start|>assistant: " + opening + "{% endif %}"


@functools.cache
def _original_tokenizer():
    return transformers.AutoTokenizer.from_pretrained(SMOL)


def tokenizer_with(template, markers=()):
    """Return SmolLM2's tokenizer with another template, and with each of `markers` as a token."""
    tokenizer = copy.deepcopy(_original_tokenizer())
    tokenizer.add_tokens(list(markers), special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer
