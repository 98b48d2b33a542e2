"""A real two-layer Llama whose weights are set so that it behaves like an agent, with a tokenizer of its own.

Whole tool calls are single tokens. Whatever it is told, its reply is one of its moves, all about as likely.
"""

import itertools
import json

import numpy as np
import tokenizers
import transformers
from safetensors.numpy import save_file
from tinker_cookbook.renderers.qwen3_5 import Qwen3_5Renderer

from trainwright.episodes.desk import Desk

RATES = ("0.00003", "0.0001", "0.0003", "0.001", "0.003", "0.005")
END = "<|im_end|>"
_WIDTH = 32


def xml(name, **arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


EDITS = [xml("edit_file", path="job.toml", old="1e-05", new=rate) for rate in RATES]
SUBMISSION = xml("submit_job")
_CHAT = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def make_agent(folder):
    """It makes one of the edits and submits, in one turn."""
    return _make(folder, EDITS, [SUBMISSION])


def make_experimenter(folder, write=xml):
    """It makes one call a turn, at random, until it has run an experiment and named it."""
    edit = write("edit_file", path="job.toml", old="1e-05", new=RATES[2])
    return _make(folder, [edit, write("run_experiment"), write("get_results"), write("submit_job", experiment=1)], [])


def compact(name, **arguments):
    return f"{name}({', '.join(map(str, arguments.values()))})"


def _make(folder, moves, ending):
    tokenizer = _tokenizer([*moves, *ending])
    tokenizer.save_pretrained(folder)
    first, then = (tokenizer.convert_tokens_to_ids(texts) for texts in (moves, [*ending, END]))
    rng = np.random.default_rng(0)
    # An embedding says which kind of token it is, and the head says which tokens follow that kind.
    embedding, head = np.zeros((2, len(tokenizer), _WIDTH))
    embedding[:, 0] = 1
    head[first, 0] = 5
    for kind, (tokens, following) in enumerate(itertools.pairwise([first, *then]), 1):
        embedding[tokens] = np.eye(_WIDTH)[kind]
        head[following, kind] = 5
    head[first, 3:] = rng.normal(0, 0.1, (len(first), _WIDTH - 3))
    weights = {"model.embed_tokens": embedding, "lm_head": head, "model.norm": np.ones(_WIDTH)}
    for layer in (f"model.layers.{number}" for number in range(2)):
        weights |= {f"{layer}.{name}_layernorm": np.ones(_WIDTH) for name in ("input", "post_attention")}
        parts = [*(f"self_attn.{name}" for name in "qkvo"), *(f"mlp.{name}" for name in ("gate", "up", "down"))]
        weights |= {f"{layer}.{part}_proj": rng.normal(0, 0.02, (_WIDTH, _WIDTH)) for part in parts}
    save_file(
        {f"{name}.weight": value.astype("float32") for name, value in weights.items()}, folder / "model.safetensors"
    )
    shape = {"hidden_size": _WIDTH, "intermediate_size": _WIDTH, "num_hidden_layers": 2, "num_attention_heads": 1}
    transformers.LlamaConfig(
        architectures=["LlamaForCausalLM"], vocab_size=len(tokenizer), eos_token_id=then[-1], dtype="float32", **shape
    ).save_pretrained(folder)
    return str(folder)


def _tokenizer(calls):
    """Byte-level BPE, with merges across words so that the prompt is short."""
    model = tokenizers.Tokenizer(tokenizers.models.BPE())
    model.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    model.decoder = tokenizers.decoders.ByteLevel()
    schemas = [tool.schema()["function"] for tool in Desk(None, None, 1).tools]
    (system,) = Qwen3_5Renderer.create_conversation_prefix_with_tools(None, schemas, "")
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=1000, initial_alphabet=alphabet, show_progress=False)
    model.train_from_iterator([system["content"]], trainer)
    model.add_special_tokens(["<|im_start|>", END])
    model.add_tokens(["<think>", "</think>", *calls])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=model, eos_token=END, chat_template=_CHAT)


def on_tinker(lab, agent, **changes):
    """Make the lab's config train that agent."""
    outer = {
        "type": "tinker",
        "model": agent,
        "renderer": "qwen3_5_disable_thinking",
        "brief": True,
        "groups": 1,
        "group_size": 3,
        "max_tokens": 8,
        "learning_rate": 0.001,
        "steps": 2,
        **changes,
    }
    lines = "".join(f"{key} = {json.dumps(value)}\n" for key, value in outer.items())
    prices = "[outer.usd_per_million]\nprefill = 1\ncached_prefill = 0.5\nsample = 2\ntrain = 3\n"
    with (lab.folder / "trainwright.toml").open("a") as config:
        config.write(f"[outer]\n{lines}{prices}")
