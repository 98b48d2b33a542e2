"""Writes an exported model's README.md, which has the model's score and the code that runs it without Trainwright.

The card's code holds none of the user's text. It reads the system prompt, the labels and the base model's name from the
manifest.
"""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from trainwright import Episode, Stage
from trainwright_improve.model_folder import MANIFEST_FILE, Manifest, ReplyFormat

_METHOD_NAMES = {"sft": "Supervised fine-tuning", "grpo": "Reinforcement learning with GRPO"}
_METHOD_TAGS = {"sft": ["sft"], "grpo": ["grpo", "reinforcement-learning"]}
# An underscore inside a word has no meaning in Markdown.
_MARKUP = re.compile(r"[\\`*\[\]<>&#|~$]|(?<![^\W_])_|_(?![^\W_])")

_IMPORTS = """\
import json
{standard}from pathlib import Path

{third_party}from transformers import {names}

folder = Path(".")  # The folder that holds this file.
manifest = json.loads((folder / "{manifest_file}").read_text("utf-8"))
"""
_LOAD_WHOLE_MODEL = """\
tokenizer = AutoTokenizer.from_pretrained(folder)
model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
"""
_LOAD_ADAPTER = """\
name, revision = manifest["model"]["name"], manifest["model"]["revision"]
tokenizer = AutoTokenizer.from_pretrained(name, revision=revision)
model = AutoModelForCausalLM.from_pretrained(name, revision=revision, dtype="float32")
model = PeftModel.from_pretrained(model, folder).merge_and_unload()
"""
_APPLY_SOFT_CAP = """\
model.set_attn_implementation("eager")  # The default implementation ignores this model's cap on attention scores.
"""
_USE_CORRECTED_TEMPLATE = """\
# The model was trained and scored with a corrected chat template.
tokenizer.chat_template = manifest["template"]["source"]
other_ends = [tokenizer.eos_token_id, *manifest["template"]["stop_tokens"]]
tokenizer.eos_token_id = manifest["template"]["end_token"]
"""
_CUT_AT_END_TEXT = """\
    cut, end_text, _ = tokenizer.decode([*tokens, last], clean_up_tokenization_spaces=False).partition(
        manifest["template"]["end_text"]
    )
    if end_text:
        reply, last = cut.strip(), stops[0]
"""
_GENERATE = """\
# Decode greedily, whatever sampling settings and penalties the base model suggests.
ends = model.generation_config.eos_token_id
stops = [end for end in (tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])) if end is not None]
model.generation_config = GenerationConfig(do_sample=False, eos_token_id=stops, pad_token_id=stops[0])


def answer(question, earlier=()):
    messages = [*earlier, {"role": "user", "content": question}]
    if manifest["rules"]["system"] and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": manifest["rules"]["system"]})
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, enable_thinking=False)
    inputs = tokenizer(text, add_special_tokens=False, return_token_type_ids=False, return_tensors="pt")
    start = inputs["input_ids"].shape[1]
"""
_CHOOSE_LABEL = """\

    def allowed(_, tokens):
        done = tuple(tokens[start:].tolist())
        return [label[len(done)] for label in labels if label[: len(done)] == done]

    output = model.generate(**inputs, max_new_tokens=max(map(len, labels)), prefix_allowed_tokens_fn=allowed)
    return labels[tuple(output[0, start:].tolist())]
"""
_LABEL_TOKENS = """\
labels = {
    (*tokenizer.encode(reply, add_special_tokens=False), tokenizer.eos_token_id): label
    for reply, label in manifest["labels"].items()
}
"""
_THINKING = r"""
thinking = r'(?s)\A(?:.*(?!(?<=\w )</think> ?[^\s\d]|(?<=[`"])</think>[`"])</think>|\s*<think>.*?</think>)'
"""
_WRITE_REPLY = """\
    output = model.generate(**inputs, max_new_tokens=manifest["task"]["limits"]["max_tokens"])
    *tokens, last = output[0, start:].tolist()
    reply = re.sub(thinking, "", tokenizer.decode(tokens, clean_up_tokenization_spaces=False)).strip()
    if last not in stops or not reply:
        raise ValueError("the reply is empty or was cut off")
"""
# Each reader accepts only the form that training teaches, on which it agrees with the family. It refuses other replies.
_READERS: dict[ReplyFormat, str] = {
    "number": r"""

def read(reply):
    final = reply.split("####", 1)[-1].strip(" ")
    number = r"(0|-?[1-9]\d*|-?(0|[1-9]\d*)\.\d*[1-9]|-?(\d+ )?\d+/[1-9]\d*)%?"
    if len(final) > 50 or not re.fullmatch(number, final, re.ASCII):
        raise ValueError(f"the reply does not end with a plain number: {reply!r}")
    return final
""",
    "marked": r"""

def read(reply):
    final = reply.partition("####")[2].strip(" ")
    if "####" in final or not re.fullmatch(r"[^#\s].*", final):
        raise ValueError(f"the reply does not end with #### and an answer: {reply!r}")
    return final.strip()
""",
    "json": """

def read(reply):
    if not reply.startswith(("{", "[")):
        raise ValueError(f"the reply is not a JSON object or array: {reply!r}")
    return json.dumps(json.loads(reply), ensure_ascii=False)
""",
}
_EXPECTED_REPLIES: dict[ReplyFormat, str] = {
    "number": "is only a number, or ends with `####` and a number, that has no separators, units or needless zeros",
    "marked": "ends with `####` and the answer",
    "json": "is a JSON object or array and nothing else",
}
_EXAMPLE = """

print(answer("Your question"))
"""


def model_card(manifest: Manifest, episode: Episode, *, whole_model: bool) -> str:
    """Return the card of a completed episode's model. `whole_model` is false if the folder holds an adapter."""
    assert episode.settings and episode.uplift_ci, "a completed episode has a job, scores and a baseline"
    low, high = episode.uplift_ci
    stages = episode.settings.stages
    blocks = [
        _metadata(manifest, stages, whole_model),
        f"# {_as_text(Path(manifest.model.name).name)} for {_as_text(manifest.task.name)}",
        f"This is {'a whole model' if whole_model else 'a LoRA adapter'}, trained with Trainwright. "
        "The base model's licence applies.",
        f"It scores {episode.post:.3f} on {episode.task.eval_items} {episode.split} items, and the best untrained "
        f"model scores {episode.best_pre:.3f}. The gain's 95% interval is {low:+.3f} to {high:+.3f}.",
        "## Training",
        "\n".join(_describe_stage(number, stage) for number, stage in enumerate(stages, 1)),
        "All the job's settings are in `job.toml`.",
        "## Use it with Trainwright",
        '```sh\ntrainwright predict . "Your question"\n```',
        "## Use it with transformers",
        _what_the_code_does(manifest),
        f"```python\n{_code(manifest, whole_model)}```",
    ]
    return "\n\n".join(blocks) + "\n"


def _metadata(manifest: Manifest, stages: Sequence[Stage], whole_model: bool) -> str:
    """Return the YAML header that the Hugging Face Hub reads. Each value is written as JSON, which is valid YAML."""
    tags = ["trainwright"]
    for stage in stages:
        tags += _METHOD_TAGS.get(stage.method, [stage.method])
    if not whole_model:
        tags.append("lora")
    if manifest.rules.choices:
        tags.append("classification")
    if manifest.rules.tools:
        tags.append("tool-use")
    fields: dict[str, object] = {} if manifest.model.is_folder else {"base_model": manifest.model.name}
    fields["library_name"] = "transformers" if whole_model else "peft"
    fields["pipeline_tag"] = "text-generation"
    fields["tags"] = list(dict.fromkeys(tags))
    return "\n".join(["---", *(f"{key}: {json.dumps(value)}" for key, value in fields.items()), "---"])


def _describe_stage(number: int, stage: Stage) -> str:
    name = _METHOD_NAMES.get(stage.method) or _as_text(stage.method)
    steps = f"up to {stage.steps}" if getattr(stage, "max_seconds", None) else str(stage.steps)
    return f"{number}. {name}: {steps} steps, batch size {stage.batch_size}, learning rate {stage.learning_rate:g}."


def _what_the_code_does(manifest: Manifest) -> str:
    if not manifest.rules.plain:
        needs = "calls tools, which are not in these weights," if manifest.rules.tools else "answers with a tool call"
        return (
            f"This code only loads the model, and **does not give the answers of `predict`**. The model {needs} and "
            f"expects the system prompt, call format and worked example of the {manifest.rules.dialect} dialect. "
            f"`{MANIFEST_FILE}` describes them, but a few lines cannot reproduce that loop."
        )
    if manifest.reply_format == "other":
        text = (
            "This code gives the model's whole reply, and **not the answer of `predict`**, which has the task's own "
            "code read the answer from that reply."
        )
    elif expected := _EXPECTED_REPLIES.get(manifest.reply_format):
        text = (
            f"This code gives the same answer as `predict` if the model's reply {expected}. It raises ValueError for "
            "any other reply, although `predict` may still find an answer in it."
        )
    else:
        text = "This code gives the same answers as `predict`."
    return (
        f"{text} It does not need Trainwright. `earlier` holds any chat messages that come before the question. "
        "Other hardware or another precision can round differently, which can change a reply."
    )


def _code(manifest: Manifest, whole_model: bool) -> str:
    plain, reader = manifest.rules.plain, _READERS.get(manifest.reply_format, "")
    code = _IMPORTS.format(
        standard="import re\n" if plain and not manifest.rules.choices else "",
        third_party="" if whole_model else "from peft import PeftModel\n",
        names="AutoModelForCausalLM, AutoTokenizer" + (", GenerationConfig" if plain else ""),
        manifest_file=MANIFEST_FILE,
    )
    code += _LOAD_WHOLE_MODEL if whole_model else _LOAD_ADAPTER
    if "soft_cap" in manifest.model.fixes:
        code += _APPLY_SOFT_CAP
    if not plain:
        return code
    generate, write_reply = _GENERATE, _WRITE_REPLY
    if manifest.template:
        code += _USE_CORRECTED_TEMPLATE
        generate = generate.replace("(tokenizer.eos_token_id, *", "(tokenizer.eos_token_id, *other_ends, *")
        if manifest.template.end_text:
            write_reply = write_reply.replace("    if last not in", f"{_CUT_AT_END_TEXT}    if last not in")
    if manifest.rules.choices:
        return code + _LABEL_TOKENS + generate + _CHOOSE_LABEL + _EXAMPLE
    result = "read(reply)" if reader else "reply"
    return f"{code}{_THINKING}\n{generate}{write_reply}    return {result}\n{reader}{_EXAMPLE}"


def _as_text(name: str) -> str:
    """Put a name on one line, and escape whatever Markdown would read as markup."""
    return _MARKUP.sub(lambda match: f"\\{match[0]}", " ".join(name.split()))
