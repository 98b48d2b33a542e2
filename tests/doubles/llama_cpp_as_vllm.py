"""A replacement for `vllm serve` on a CPU. It converts a Llama model to GGUF, then runs llama.cpp's real server."""

import json
import os
import sys

import gguf
from safetensors.torch import load_file

from stand_in_programs import INSTALL_FOLDER
from stand_in_vllm import parse_flags

PARALLEL_REQUESTS = 8


def write_gguf(folder, path):
    config = json.loads((folder / "config.json").read_bytes())
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    vocabulary = tokenizer["model"]["vocab"]
    special = {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(folder / "model.safetensors").items():
        module = name.split(".")[-2]
        if module in heads:
            # For rotary embeddings, llama.cpp pairs adjacent dimensions, but transformers pairs a head's two halves.
            tensor = tensor.unflatten(0, (heads[module], 2, -1)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), tensor.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main():
    flags = parse_flags()
    if flags.enable_lora:
        sys.exit("llama_cpp_as_vllm.py cannot serve a LoRA adapter. Give it a model with full weights.")
    path = INSTALL_FOLDER / "model.gguf"
    write_gguf(flags.model, path)
    options = {
        "model": path,
        "alias": flags.served_model_name,
        "host": flags.host,
        "port": flags.port,
        "parallel": PARALLEL_REQUESTS,
        "ctx-size": PARALLEL_REQUESTS * flags.max_model_len,
        "threads": os.environ.get("OMP_NUM_THREADS", -1),
    }
    command = ["llama-server", "--offline", "--no-webui"]
    for name, value in options.items():
        command += [f"--{name}", str(value)]
    os.execvp("llama-server", command)


if __name__ == "__main__":
    main()
