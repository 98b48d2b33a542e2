"""A model with the shape of Qwen3-0.6B and random weights, which needs no download."""

import json

import tokenizers
import torch
import transformers

SHAPE = {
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


def save_random_model(folder, text_files):
    """Save the model with a tokenizer that is trained on the files, so that prompts have realistic lengths."""
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train([str(path) for path in text_files], special_tokens=["<|im_start|>", "<|im_end|>"], show_progress=False)
    written = json.loads(bpe.to_str())
    vocabulary = written["model"]["vocab"]
    vocabulary |= {f"unused{number}": number for number in range(len(vocabulary), SHAPE["vocab_size"])}
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(json.dumps(written)),
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
        chat_template=TEMPLATE,
    ).save_pretrained(folder)

    torch.manual_seed(0)
    config = transformers.Qwen3Config(**SHAPE, tie_word_embeddings=True, eos_token_id=vocabulary["<|im_end|>"])
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return str(folder)
