"""A real two-layer Llama whose weights are constructed, not trained, so that it acts as an agent.

Its tokenizer has a single token for each whole tool call. Whatever the prompt says, the model replies with one of a few
tool calls, all of which are about equally likely.
"""

import itertools
import json

import numpy as np
import tokenizers
import transformers
from safetensors.numpy import save_file
from tinker_cookbook.renderers.qwen3_5 import Qwen3_5Renderer

from trainwright.episodes.agent_tools import AgentTools

LEARNING_RATES = ("0.00003", "0.0001", "0.0003", "0.001", "0.003", "0.005")
END = "<|im_end|>"
_HIDDEN_SIZE = 32
_LAYERS = 2
_PROJECTIONS = (
    "self_attn.q_proj",
    "self_attn.k_proj",
    "self_attn.v_proj",
    "self_attn.o_proj",
    "mlp.gate_proj",
    "mlp.up_proj",
    "mlp.down_proj",
)
_CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def xml(name, **arguments):
    """Write a tool call in Qwen's XML format."""
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def compact(name, **arguments):
    """Write a tool call in the `compact` dialect."""
    values = ", ".join(str(value) for value in arguments.values())
    return f"{name}({values})"


EDITS = [xml("edit_file", path="job.toml", old="1e-05", new=rate) for rate in LEARNING_RATES]
SUBMISSION = xml("submit_job")


def make_agent(folder):
    """Save an agent that sets a random learning rate and submits the job in the same turn. Returns the folder."""
    return _save_agent(folder, choices=EDITS, ending=[SUBMISSION])


def make_experimenter(folder, write_call=xml):
    """Save an agent that makes one random call per turn, until it has run an experiment and submitted it.

    `write_call` is the tool-call format, `xml` or `compact`. Returns the folder.
    """
    choices = [
        write_call("edit_file", path="job.toml", old="1e-05", new=LEARNING_RATES[2]),
        write_call("run_experiment"),
        write_call("get_results"),
        write_call("submit_job", experiment=1),
    ]
    return _save_agent(folder, choices, ending=[])


def _save_agent(folder, choices, ending):
    """Save a model whose every reply is one of the calls in `choices`, then the calls in `ending`, then END."""
    tokenizer = _train_tokenizer([*choices, *ending])
    tokenizer.save_pretrained(folder)
    choice_ids = tokenizer.convert_tokens_to_ids(choices)
    ending_ids = tokenizer.convert_tokens_to_ids([*ending, END])
    weights = _build_weights(len(tokenizer), choice_ids, ending_ids)
    tensors = {f"{name}.weight": value.astype("float32") for name, value in weights.items()}
    save_file(tensors, folder / "model.safetensors")
    config = transformers.LlamaConfig(
        architectures=["LlamaForCausalLM"],
        vocab_size=len(tokenizer),
        eos_token_id=ending_ids[-1],
        dtype="float32",
        hidden_size=_HIDDEN_SIZE,
        intermediate_size=_HIDDEN_SIZE,
        num_hidden_layers=_LAYERS,
        num_attention_heads=1,
    )
    config.save_pretrained(folder)
    return str(folder)


def _build_weights(vocab_size, choice_ids, ending_ids):
    """Return the weights of a model that works as a state machine.

    A token's embedding is a one-hot state, and the output head gives high logits to the tokens that follow that state.
    Ordinary text is state 0, which is followed by a choice. The layers are small noise, so the state passes through.
    """
    rng = np.random.default_rng(0)
    embedding, head = np.zeros((2, vocab_size, _HIDDEN_SIZE))
    embedding[:, 0] = 1
    head[choice_ids, 0] = 5
    for state, (token_ids, next_ids) in enumerate(itertools.pairwise([choice_ids, *ending_ids]), start=1):
        embedding[token_ids] = np.eye(_HIDDEN_SIZE)[state]
        head[next_ids, state] = 5
    # The choices differ in the coordinates that no state uses, so LoRA can learn to prefer one of them.
    head[choice_ids, 3:] = rng.normal(0, 0.1, (len(choice_ids), _HIDDEN_SIZE - 3))

    weights = {"model.embed_tokens": embedding, "lm_head": head, "model.norm": np.ones(_HIDDEN_SIZE)}
    for layer in range(_LAYERS):
        for norm in ("input_layernorm", "post_attention_layernorm"):
            weights[f"model.layers.{layer}.{norm}"] = np.ones(_HIDDEN_SIZE)
        for projection in _PROJECTIONS:
            weights[f"model.layers.{layer}.{projection}"] = rng.normal(0, 0.02, (_HIDDEN_SIZE, _HIDDEN_SIZE))
    return weights


def _train_tokenizer(calls):
    """Train a byte-level BPE on the agent's system prompt. Merges may cross words, which keeps the prompt short."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    schemas = [tool.schema()["function"] for tool in AgentTools(None, None, 1).tools]
    (system_message,) = Qwen3_5Renderer.create_conversation_prefix_with_tools(None, schemas, "")
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=1000, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([system_message["content"]], trainer)
    tokenizer.add_special_tokens(["<|im_start|>", END])
    tokenizer.add_tokens(["<think>", "</think>", *calls])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END, chat_template=_CHAT_TEMPLATE)


def on_tinker(lab, agent, **overrides):
    """Add an [outer] table to the lab's config, which trains the model in the folder `agent` with Tinker."""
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
        **overrides,
    }
    lines = "".join(f"{key} = {json.dumps(value)}\n" for key, value in outer.items())
    prices = "[outer.usd_per_million]\nprefill = 1\ncached_prefill = 0.5\nsample = 2\ntrain = 3\n"
    with (lab.folder / "trainwright.toml").open("a") as config:
        config.write(f"[outer]\n{lines}{prices}")
