"""Tokenizers and models with random weights, which need no download."""

import json
from pathlib import Path

import tokenizers
import torch
import transformers

QWEN3_600M = {
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
ENGLISH_TEXT = Path(__file__).parents[2] / "LICENSE"


def train_tokenizer(text_files=(ENGLISH_TEXT,), vocab_size=0):
    """Return a chat tokenizer that is trained on the files, and filled up to `vocab_size` with unused tokens."""
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train([str(path) for path in text_files], special_tokens=["<|im_start|>", "<|im_end|>"], show_progress=False)
    written = json.loads(bpe.to_str())
    vocabulary = written["model"]["vocab"]
    vocabulary |= {f"unused{number}": number for number in range(len(vocabulary), vocab_size)}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(json.dumps(written)),
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
        chat_template=TEMPLATE,
    )


def save_random_qwen(folder, text_files=(ENGLISH_TEXT,), **shape):
    """Save a model with the shape of Qwen3-0.6B, apart from the changes in `shape`, and return its folder."""
    shape = QWEN3_600M | shape
    tokenizer = train_tokenizer(text_files, shape["vocab_size"])
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.Qwen3Config(**shape, tie_word_embeddings=True, eos_token_id=tokenizer.eos_token_id)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return str(folder)
