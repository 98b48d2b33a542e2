"""Writes the README.md of an exported agent."""

import json
import re
import shlex
from pathlib import Path

from trainwright.config.schema import Settings
from trainwright.outer.checkpoints import Checkpoint
from trainwright.records.episode import Profile
from trainwright.store.runs import Runs

_VLLM_RANKS = (16, 32, 64, 128, 256, 320, 512)
"""The values of `--max-lora-rank`, starting with its default."""


def model_card(runs: Runs, checkpoint: Checkpoint, profile: Profile, folder: Path) -> str:
    """Return a model card that says how the agent in `folder` was trained, and how to serve it."""
    settings, model = Settings(**runs.settings(checkpoint.run)), str(profile.model)
    history = [
        (run, step) for run, step in runs.arc(checkpoint.run) if run != checkpoint.run or step.step <= checkpoint.step
    ]
    weights = " + ".join(f"{weight:g} x {name}" for name, weight in settings.reward.weights.items())
    lines = ["---"]
    if not model.startswith("/"):
        lines.append(f"base_model: {model}")
    lines += [
        "library_name: peft",
        "tags: [trainwright, lora, reinforcement-learning]",
        "---",
        "",
        f"# Trainwright agent {checkpoint.name}",
        "",
        f"A LoRA adapter for `{model}` that writes reinforcement-learning jobs for small models.",
        "It expects Trainwright's prompt, tools and workspace. The base model's licence applies.",
    ]
    if any(step.simulated for _, step in history):
        lines += ["", "**Its rewards were simulated: no real job was trained for them.**"]
    lines += [
        "",
        "## Training",
        "",
        f"- Outer trainer: `{settings.outer.type}`, with jobs trained by `{settings.inner.type}`",
        f"- Tasks: {', '.join(settings.outer.tasks or [settings.task])}",
        f"- Held out: {', '.join(settings.outer.held_out) or 'none'}",
        f"- Reward: {weights}",
        "",
        "These are training rewards. `trainwright evaluate` gives a score with an interval, on the test split.",
        "",
        "| Step | Run | Mean reward | Held out |",
        "|---|---|---|---|",
    ]
    for number, (run, step) in enumerate(history, 1):
        lines.append(f"| {number} | {run} | {_cell(step.mean_reward)} | {_cell(step.held_out_reward)} |")
    lines += ["", "## Use", "", "In this folder:", "", "```sh", *_commands(model, profile, folder), "```"]
    return "\n".join(lines) + "\n"


def _commands(model: str, profile: Profile, folder: Path) -> list[str]:
    """Return the commands that serve the agent and play an episode with it."""
    config_file = folder / "adapter_config.json"
    adapter = json.loads(config_file.read_bytes()) if config_file.exists() else {}
    rank = max([adapter.get("r", 0), *(adapter.get("rank_pattern") or {}).values()])
    merge = []
    serve = f"vllm serve {shlex.quote(model)} --enable-lora --lora-modules agent=."
    if "lm_head" in (adapter.get("target_modules") or ()):
        merge = ["# vLLM cannot serve an adapter of the output layer. Merge it with PEFT's merge_and_unload first."]
        serve = f"vllm serve ./merged --tokenizer {shlex.quote(model)} --served-model-name agent"
    elif rank > _VLLM_RANKS[0]:
        serve += f" --max-lora-rank {min((each for each in _VLLM_RANKS if each >= rank), default=rank)}"
    play = "trainwright run --model agent --base-url http://localhost:8000/v1"
    if profile.dialect == "native":
        parser = "qwen3_coder" if re.search(r"Qwen3\.\d", model) else "hermes"
        serve += f" --enable-auto-tool-choice --tool-call-parser {parser}"
        if "Qwen3" in model:
            serve += " --reasoning-parser qwen3"
    else:
        play += " --set agent.dialect=compact"
    if profile.brief:
        play += " --set agent.brief=true"
    if profile.interface != "files":
        play += f" --set agent.interface={profile.interface}"
    return [*merge, serve, play]


def _cell(value: float | None) -> str:
    return "" if value is None else f"{value:.3f}"
