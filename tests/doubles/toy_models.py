"""Tiny models for tests: real architectures with two layers of random weights, and SmolLM2's tokenizer."""

import statistics

import torch
import transformers

from stand_ins import edit

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# A chat template with tool calls. Like Qwen3's template, it gives the last turn a thinking block and omits that block
# from earlier turns.
TOOL_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ 'user' if m.role == 'tool' else m.role }}\n{{ m.content }}"
    "{% if loop.first and tools %}\nTools: {{ tools | tojson }}{% endif %}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)

# A toy model never answers correctly, so the starter job gives it nothing to learn from. These edits also reward short
# replies, and raise the learning rate.
BREVITY_REWARD_EDITS = [
    edit(
        "RUBRIC = [correct, progress]",
        "def short(task, rollout):\n    return -len(rollout.messages[-1]['content']) / 1000\n"
        "RUBRIC = [correct, progress, short]",
        "environment.py",
    ),
    edit("1e-05", "0.01"),
]
# The same job, trained for long enough that the replies get measurably shorter.
BREVITY_JOB_EDITS = [
    *BREVITY_REWARD_EDITS,
    edit("steps = 8", "steps = 30"),
    edit("batch_size = 32", "batch_size = 64"),
]


def make_toy(folder, architecture="llama", template=None, *, saved_as=torch.bfloat16, tokenizer=None, **overrides):
    """Save a random two-layer model in `folder`, and return the folder as a string.

    `template` replaces the chat template. The weights are rounded to the type `saved_as`, and then stored in float32.
    """
    tokenizer = tokenizer or transformers.AutoTokenizer.from_pretrained(SMOL)
    if template:
        tokenizer.chat_template = template
    config = transformers.AutoConfig.for_model(
        architecture,
        initializer_range=0.2,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        head_dim=8,
        num_attention_heads=4,
        num_key_value_heads=2,
        vocab_size=len(tokenizer),
        eos_token_id=tokenizer.eos_token_id,
        tie_word_embeddings=True,
        **overrides,
    )
    torch.manual_seed(0)
    network = transformers.AutoModelForCausalLM.from_config(config)
    # Biases start at 0 and norm weights at 1, which would hide code that ignores them.
    for name, parameter in network.named_parameters():
        if name.endswith("bias") or "norm" in name:
            parameter.data += 0.1 * torch.randn_like(parameter)
    network.to(saved_as).float().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def make_length_aware_toy(folder, tokenizer=None):
    """Save a toy model that can learn to give short replies, and return the folder as a string.

    Random embeddings carry no information about a token's length, so this model's first coordinate encodes the length.
    """
    make_toy(folder, tokenizer=tokenizer)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    network = transformers.AutoModelForCausalLM.from_pretrained(folder)
    vocabulary = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    lengths = torch.tensor([float(len(token)) for token in vocabulary])
    length_feature = (0.1 * (lengths - lengths.mean())).clamp(max=0.6)
    network.get_input_embeddings().weight.data[:, 0] = length_feature.bfloat16()
    network.save_pretrained(folder)
    return str(folder)


def length_reduction(metrics):
    """Return the fraction by which a `BREVITY_JOB_EDITS` job shortened its replies, from its first steps to its last.

    The job's reward is proportional to the length. Learning gives about 0.27, and chance gives about 0.03.
    """
    rewards = [step["reward"] for step in metrics]
    return 1 - statistics.fmean(rewards[-5:]) / statistics.fmean(rewards[:5])
