"""Real architectures with two layers of random weights, and SmolLM2's tokenizer."""

import statistics

import torch
import transformers

from stand_ins import edit

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Like Qwen3's, it gives the last turn a thinking block that it leaves out of earlier ones.
TOOL_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ 'user' if m.role == 'tool' else m.role }}\n{{ m.content }}"
    "{% if loop.first and tools %}\nTools: {{ tools | tojson }}{% endif %}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
# A toy model never gets an answer right, so these edits make its rubric also pay for a short reply.
PAID_FOR_BREVITY = [
    edit(
        "RUBRIC = [correct, progress]",
        "def short(task, rollout):\n    return -len(rollout.messages[-1]['content']) / 1000\n"
        "RUBRIC = [correct, progress, short]",
        "environment.py",
    ),
    edit("1e-05", "0.01"),
    edit("steps = 8", "steps = 30"),
    edit("batch_size = 32", "batch_size = 64"),
]


def make_toy(folder, architecture="llama", template=None, *, saved_as=torch.bfloat16, **changes):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    tokenizer.chat_template = template or tokenizer.chat_template
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 8}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "tie_word_embeddings": True}
    config = transformers.AutoConfig.for_model(
        architecture, initializer_range=0.2, **shape, **heads, **tokens, **changes
    )
    torch.manual_seed(0)
    network = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in network.named_parameters():
        if name.endswith("bias") or "norm" in name:  # They begin as the identity.
            parameter.data += 0.1 * torch.randn_like(parameter)
    network.to(saved_as).float().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def make_pupil(folder):
    """A toy that can learn brevity. Random embeddings say nothing of a token's length, so one coordinate here does."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(make_toy(folder))
    network = transformers.AutoModelForCausalLM.from_pretrained(folder)
    lengths = torch.tensor([float(len(token)) for token in tokenizer.convert_ids_to_tokens(range(len(tokenizer)))])
    network.get_input_embeddings().weight.data[:, 0] = (0.1 * (lengths - lengths.mean())).clamp(max=0.6).bfloat16()
    network.save_pretrained(folder)
    return str(folder)


def shrinkage(metrics):
    """The share of length that a `PAID_FOR_BREVITY` job took off its replies: about 0.27, or 0.03 by chance."""
    rewards = [step["reward"] for step in metrics]
    return 1 - statistics.fmean(rewards[-5:]) / statistics.fmean(rewards[:5])
