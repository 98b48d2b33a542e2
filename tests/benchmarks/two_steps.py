"""Times `trainwright train --steps 2` in a new home, and checks that both loops really trained SmolLM2-135M.

Usage: python tests/benchmarks/two_steps.py [OPTIONS FOR trainwright train]
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import load_file


def run_trainwright(home, *arguments):
    """Run a command, and return its JSON output."""
    command = [sys.executable, "-m", "trainwright", "--home", home, *arguments, "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def largest_logprob_gap(episodes):
    """Return the largest difference between a sampled and a trained log-probability in the episodes' jobs."""
    gaps = []
    for episode in episodes:
        for line in Path(episode["path"], "metrics.jsonl").read_text().splitlines():
            gaps.append(json.loads(line).get("logprob_gap", 0))
    return max(gaps)


def load_checkpoint(run, step):
    return load_file(Path(run["path"], f"checkpoints/step-{step:04d}/adapter_model.safetensors"))


def main(home, train_options):
    started = time.monotonic()
    run = run_trainwright(home, "train", "--steps", "2", *train_options)
    print(f"{time.monotonic() - started:.0f} s; mean rewards {[step['mean_reward'] for step in run['steps']]}")

    episode_ids = [episode_id for step in run["steps"] for episode_id in step["episode_ids"]]
    episodes = [run_trainwright(home, "show", episode_id) for episode_id in episode_ids]
    completed = [episode for episode in episodes if episode["status"] == "completed"]
    print(f"{len(completed)} of {len(episodes)} episodes completed")
    assert len(episodes) == 8
    assert len(completed) >= 4
    assert not any(episode["scripted"] or episode["simulated"] for episode in episodes)
    assert largest_logprob_gap(completed) < 0.01

    initial = load_checkpoint(run, 0)
    final = load_checkpoint(run, 2)
    assert not all(torch.equal(initial[name], final[name]) for name in initial), "the agent's weights did not change"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_home:
        main(temporary_home, sys.argv[1:])
