"""A fake `vllm serve` that needs no GPU. It has the flags, routes and errors of vLLM 0.26 that an evaluation uses.

The test's script gives `base` and `trained`, which are the tokens that each model replies with. It may also give a
`fault`: "busy" or "hang" at startup, "no_adapter" to leave the adapter out, and "die" or "abort" on a request.
With the fault "unrestricted", the server ignores `allowed_token_ids`.
"""

import argparse
import json
import os
import sys
import time
from pathlib import Path

from loopback import LoopbackServer
from stand_in_programs import SCRIPT, record, record_launch, start_orphan_process


def parse_flags():
    parser = argparse.ArgumentParser()
    parser.add_argument("command", choices=["serve"])
    parser.add_argument("model", type=Path)
    parser.add_argument("--host", choices=["127.0.0.1"], required=True)
    parser.add_argument("--generation-config", choices=["vllm"], required=True)
    parser.add_argument("--served-model-name")
    parser.add_argument("--enable-lora", action="store_true")
    parser.add_argument("--lora-modules", type=json.loads)
    parser.add_argument("--max-lora-rank", type=int, choices=[1, 8, 16, 32, 64, 128, 256, 320, 512], default=16)
    parser.add_argument("--gpu-memory-utilization", type=float)
    for flag in ("--port", "--seed", "--max-model-len"):
        parser.add_argument(flag, type=int)
    return parser.parse_args()


class FakeVllm(LoopbackServer):
    """`models` maps each served model's name to the tokens of its reply. `context` is the context length."""

    def __init__(self, port, models, context):
        super().__init__(port)
        self._models = models
        self._context = context

    def handle(self, request):
        if request.method == "GET":
            return 200, {"object": "list", "data": [{"id": name} for name in self._models]}, {}
        body = request.body
        record("requests", body)
        if SCRIPT.get("fault") == "die":
            print("RuntimeError: CUDA error: an illegal memory access was encountered", flush=True)
            os._exit(1)
        if body["model"] not in self._models:
            return 404, {"error": {"message": "The model does not exist."}}, {}
        if len(body["prompt"]) + body["max_tokens"] > self._context:
            return 400, {"error": {"message": "This model's maximum context length is less."}}, {}
        tokens = self._models[body["model"]][: body["max_tokens"]]
        if "allowed_token_ids" in body and SCRIPT.get("fault") != "unrestricted":
            # The model likes the tokens of its usual reply best, and otherwise the highest id.
            assert len(body["allowed_token_ids"]) <= 1024
            tokens = [max(body["allowed_token_ids"], key=lambda token: (token in self._models[body["model"]], token))]
        if SCRIPT.get("fault") == "abort":
            finish_reason = "abort"
        elif tokens[-1] in body["stop_token_ids"]:
            finish_reason = "stop"
        else:
            finish_reason = "length"
        choice = {"text": "", "token_ids": tokens, "finish_reason": finish_reason}
        return 200, {"model": body["model"], "choices": [choice]}, {}


def main():
    record_launch("vllm")
    flags = parse_flags()
    fault = SCRIPT.get("fault")
    start_orphan_process(ignore_sigterm=False)
    if fault == "busy":
        print("ValueError: Free memory on device cuda:0 (1.2/44.4 GiB) on startup is less than desired")
        sys.exit("RuntimeError: Engine core initialization failed. See root cause above. Failed core proc(s): {}")
    if fault == "hang":
        time.sleep(300)
    is_trained = (flags.model / "trained").exists()
    models = {flags.served_model_name: SCRIPT["trained" if is_trained else "base"]}
    if flags.enable_lora and flags.lora_modules and fault != "no_adapter":
        rank = json.loads(Path(flags.lora_modules["path"], "adapter_config.json").read_text())["r"]
        assert rank <= flags.max_lora_rank
        models.setdefault(flags.lora_modules["name"], SCRIPT["trained"])
    FakeVllm(flags.port, models, flags.max_model_len).serve_forever()


if __name__ == "__main__":
    main()
