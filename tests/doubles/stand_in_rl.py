"""A stand-in for `rl @ rl.toml` that needs no GPU. It writes the files and log lines that prime-rl v0.8.0 writes.

It runs the compiled job's real items and rubric, with a fake model that answers every second item correctly.

A test can give each launch a script, which is a dict with these keys:
- "at": the step before which something goes wrong, or 0 for start-up.
- "do": the name of the `StandInRun` method to call then. Any other keys are that method's arguments.
- "ignore_sigterm": whether the subprocess that the launch leaves behind ignores SIGTERM.
"""

import asyncio
import contextlib
import importlib
import json
import os
import signal
import statistics
import sys
import time
import tomllib
import types
from pathlib import Path

from stand_in_programs import SCRIPT, record, record_launch, start_orphan_process


def append(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.write(text)


def read_config():
    """Return the config of a command line such as `@ a.toml @ b.toml --model.name folder`."""
    config = {}
    for flag, value in zip(sys.argv[1::2], sys.argv[2::2], strict=True):
        assert flag in ("@", "--model.name")
        given = tomllib.loads(Path(value).read_text()) if flag == "@" else {"model": {"name": value}}
        for key, table in given.items():
            config[key] = config[key] | table if key in config else table
    return config


def train_one_layer(model, lora, adapter):
    """Save a random adapter for one layer of a real model, and record that layer's weight before and after."""
    import numpy as np
    from safetensors.numpy import load_file, save_file

    layer = "model.layers.0.self_attn.q_proj"
    before = load_file(model / "model.safetensors")[f"{layer}.weight"]
    rng = np.random.default_rng()
    down = rng.normal(0, 0.1, (lora["rank"], before.shape[1])).astype("float32")
    up = rng.normal(0, 0.1, (before.shape[0], lora["rank"])).astype("float32")
    tensors = {f"base_model.model.{layer}.lora_A.weight": down, f"base_model.model.{layer}.lora_B.weight": up}
    save_file(tensors, adapter / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": lora["rank"], "lora_alpha": lora["alpha"], "target_modules": [layer]}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    after = before + lora["alpha"] / lora["rank"] * up @ down
    record("weights", {"before": before.tolist(), "after": after.tolist()})


def import_job_runtime(package, folder):
    """Import the job's `portable.carried` module without running the package's __init__, which needs verifiers."""
    sys.modules[package] = types.ModuleType(package)
    sys.modules[package].__path__ = [str(folder)]
    return importlib.import_module(f"{package}.portable.carried")


class FakePolicy:
    """Makes one tool call that raises, and then gives `answer`."""

    def __init__(self, turn_class, answer, endpoint_is_down):
        self.replies = [turn_class("calc(1/0)"), turn_class(f"answer({answer})")]
        self.endpoint_is_down = endpoint_is_down

    async def act(self, messages, tools):
        if self.endpoint_is_down:
            raise RuntimeError("the model's endpoint answered 502")
        return self.replies.pop(0)


class StandInRun:
    def __init__(self):
        self.config = read_config()
        self.trainer = self.config["trainer"]
        self.outputs = Path(self.config["output_dir"])
        for device in os.environ["CUDA_VISIBLE_DEVICES"].split(","):
            int(device)  # Like prime-rl, fail on a GPU that is not given by its index.
        package = self.config["orchestrator"]["train"]["source"][0]["env"]["taskset"]["id"]
        package_folder = Path(os.environ["PYTHONPATH"], package)
        self.runtime = import_job_runtime(package, package_folder)
        self.job = self.runtime.CarriedJob(package_folder)
        self.items_drawn = 0
        self.endpoint_is_down = False
        self.diverged = False
        self.omitted_prefixes = []

    def log(self, name, text, level="INFO"):
        append(self.outputs / "logs" / name, f"\x1b[2m12:00:00\x1b[0m \x1b[1m{level:>7}\x1b[0m {text}\n")

    def run(self, at=None, do=None, ignore_sigterm=False, **arguments):
        steps = self.config["max_steps"]
        start_orphan_process(ignore_sigterm)
        for step in range(steps + 1):
            if step == at:
                getattr(self, do)(**arguments)
            if step == 0:
                self.log("orchestrator.log", f"Starting orchestrator loop (max_steps={steps})")
                self.log("trainer.log", f"Starting training loop (max_steps={steps})")
            else:
                self.write_metrics(step, self.play_batch())
        self.save_checkpoint(steps)
        print("SUCCESS Training finished!")

    def play_batch(self):
        """Return a batch of scored rollouts. Like prime-rl, drop each rollout that fails and play another."""
        orchestrator = self.config["orchestrator"]
        rollouts = []
        while len(rollouts) < orchestrator["batch_size"]:
            item = self.job.task(self.items_drawn)
            answer = item["answer"] if self.items_drawn % 2 == 0 else "no"
            self.items_drawn += 1
            for _ in range(orchestrator["group_size"]):
                policy = FakePolicy(self.runtime.Turn, answer, self.endpoint_is_down)
                with contextlib.suppress(Exception):
                    rollouts.append(asyncio.run(self.job.play(item, policy)))
        return rollouts

    def write_metrics(self, step, rollouts):
        values = {
            "reward": [scored.reward for scored in rollouts],
            "metrics/tool_errors": [len(scored.raised) for scored in rollouts],
        }
        for name in rollouts[0].scores:
            values[f"metrics/rubric/{name}"] = [scored.scores[name] for scored in rollouts]
        batch = {f"train/agg/effective/agent/{key}/mean": statistics.fmean(values[key]) for key in values}
        batch |= {"train/agg/all/agent/has_error/mean": 0.0, "progress/tokens": 900, "progress/rollouts": len(rollouts)}
        self.write_metrics_row("run_default/metrics.jsonl", step, batch)

        update = {"optim/lr": self.config["trainer"]["optim"]["lr"]}
        if not self.diverged:
            update["optim/grad_norm"] = 0.5
        for row in ({"perf/throughput": 9.0}, update, {"time/step": 1.0}):
            self.write_metrics_row("metrics.jsonl", step, row)

    def write_metrics_row(self, name, step, row):
        # prime-rl writes a line and its newline separately, so a reader can see an unfinished line.
        append(self.outputs / name, json.dumps({"step": step, "time": time.time(), **row}))
        append(self.outputs / name, "\n")

    def save_checkpoint(self, step):
        """Write a checkpoint. The stand-in evaluator reads its `skill` file as the percentage of correct answers."""
        trainer = self.trainer
        lora = trainer.get("model", {}).get("lora")
        files = {"config.json": "{}", "model.safetensors": "", "skill": "20", "STABLE": ""}
        if not lora:  # Without LoRA, the whole model is trained.
            files["skill"] = "80"
        elif trainer["ckpt"]["weights"]["save_adapter_separately"]:
            adapter_config = {"base_model_name_or_path": "some/snapshot", "r": lora["rank"]}
            files["lora_adapters/adapter_config.json"] = json.dumps(adapter_config)
            files["lora_adapters/adapter_model.safetensors"] = ""
            files["lora_adapters/skill"] = "70"
        for name, text in files.items():
            if not name.startswith(tuple(self.omitted_prefixes)):
                append(self.outputs / f"weights/step_{step}" / name, text)
        model = Path(self.config["model"]["name"])
        if lora and (model / "model.safetensors").exists():
            train_one_layer(model, lora, self.outputs / f"weights/step_{step}/lora_adapters")

    # A script's "do" names one of the methods below.

    def fail(self, component, text="", status=1):
        """Log an error for one of prime-rl's components, and exit as the launcher does when that component fails."""
        log_name = "envs/train/job.log" if "env" in component else f"{component.lower()}.log"
        self.log(log_name, text, "ERROR")
        print(f"ERROR Error: {component} failed with exit code {status}\nERROR Terminating all processes...")
        sys.exit(1)

    def hang(self, seconds=300):
        record("hanging", os.getpid())
        time.sleep(seconds)

    def exit(self, status, text=""):
        print(text)
        sys.exit(status)

    def kill_self(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def diverge(self):
        self.diverged = True

    def refuse_requests(self):
        self.endpoint_is_down = True

    def omit_from_checkpoint(self, name):
        self.omitted_prefixes.append(name)


def run_with_script(run_class, program):
    launch_index = record_launch(program)
    scripts = SCRIPT.get("launches" if program == "rl" else f"{program}_launches", ())
    script = scripts[launch_index] if launch_index < len(scripts) else {}
    run_class().run(**script)


if __name__ == "__main__":
    run_with_script(StandInRun, "rl")
