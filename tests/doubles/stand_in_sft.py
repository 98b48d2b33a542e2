"""A stand-in for `sft @ sft.toml @ batches.toml` that needs no GPU. It takes scripts as the stand-in for `rl` does.

It renders the data set with the stage's own renderer, and fills rows as prime-rl v0.8.0 does. It records the samples of
each step under "sft_steps", each as its tokens and the tokens that carry loss.
"""

import itertools
import json
import runpy
import sys
import types
from pathlib import Path

from stand_in_programs import record, start_orphan_process
from stand_in_rl import StandInRun, read_config, run_with_script


class StandInSft(StandInRun):
    def __init__(self):
        self.config = self.trainer = read_config()
        self.outputs = Path(self.config["output_dir"])
        self.diverged = False
        self.omitted_prefixes = []

    def load_renderer(self):
        registry = {}
        sys.modules["renderers.base"] = types.SimpleNamespace(
            RENDERER_REGISTRY=registry, RenderedTokens=types.SimpleNamespace
        )
        runpy.run_path(str(Path(self.config["env_vars"]["PYTHONPATH"], "sitecustomize.py")))
        end = json.loads(Path(self.config["model"]["name"], "config.json").read_text())["eos_token_id"]
        return registry[self.config["renderer"]["name"]](types.SimpleNamespace(eos_token_id=end), None)

    def rows(self):
        """Yield rows without end. A sample that does not fit into a row begins the next one."""
        data, renderer = self.config["data"], self.load_renderer()
        assert data["shuffle"] is False
        row, length = [], 0
        for line in itertools.cycle(Path(data["name"], "train.jsonl").read_text().splitlines()):
            sample = renderer.render(json.loads(line)["messages"], tools=[])
            inputs = len(sample.token_ids) - 1
            assert inputs <= data["seq_len"], "prime-rl would cut this sample short"
            if length + inputs > data["seq_len"]:
                yield row
                row, length = [], 0
            row.append([sample.token_ids, list(itertools.compress(sample.token_ids, sample.sampled_mask))])
            length += inputs

    def run(self, at=None, do=None, **arguments):
        steps, rows = self.config["max_steps"], self.rows()
        start_orphan_process(ignore_sigterm=False)
        for step in range(steps + 1):
            if step == at:
                getattr(self, do)(**arguments)
            if step == 0:
                self.log("trainer.log", f"Starting training loop (max_steps={steps})")
                continue
            record("sft_steps", [sample for _ in range(self.config["data"]["batch_size"]) for sample in next(rows)])
            update = {"optim/lr": self.config["optim"]["lr"], "optim/grad_norm": 0.5}
            loss = {"loss/mean": 1 / step, "loss/nan_count": int(self.diverged)}
            for row in ({"progress/epoch": 0}, update, loss, {"time/step": 1.0}):
                self.write_metrics_row("metrics.jsonl", step, row)
        self.save_checkpoint(steps)


if __name__ == "__main__":
    run_with_script(StandInSft, "sft")
