"""A replacement for `vllm serve` on a CPU. It converts a Llama model to GGUF, then runs llama.cpp's real server."""

import os
import sys

from gguf_files import write_gguf
from stand_in_programs import INSTALL_FOLDER
from stand_in_vllm import parse_flags

PARALLEL_REQUESTS = 8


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
