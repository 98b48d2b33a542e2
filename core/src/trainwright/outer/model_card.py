"""The README.md of an exported agent."""

import re
import shlex
from collections.abc import Mapping
from typing import Any

from trainwright.episodes.agent import Profile
from trainwright.outer.checkpoints import Checkpoint


def model_card(checkpoint: Checkpoint, profile: Profile, settings: Mapping[str, Any], run: Mapping[str, Any]) -> str:
    """`settings` are the run's, and `run` is its summary."""
    outer, model = settings["outer"], str(profile.model)
    steps = [step for step in run["arc"] if step["run"] != checkpoint.run or step["step"] <= checkpoint.step]
    rows = [
        f"| {step['arc_step']} | {step['run']} | {_cell(step['mean_reward'])} | {_cell(step['held_out_reward'])} |"
        for step in steps
    ]
    simulated = any(step["simulated"] for step in steps)
    weights = " + ".join(f"{weight:g} x {name}" for name, weight in settings["reward"]["weights"].items())
    serving = f"vllm serve {shlex.quote(model)} --enable-lora --lora-modules agent=."
    driving = "trainwright run --model agent --base-url http://localhost:8000/v1"
    if profile.dialect == "native":
        parser = "qwen3_coder" if re.search(r"Qwen3\.\d", model) else "hermes"
        serving += f" --enable-auto-tool-choice --tool-call-parser {parser}"
        serving += " --reasoning-parser qwen3" * ("Qwen3" in model)
    else:
        driving += " --set agent.dialect=compact"
    driving += " --set agent.brief=true" * profile.brief
    lines = [
        "---",
        *([] if model.startswith("/") else [f"base_model: {model}"]),
        "library_name: peft",
        "tags: [trainwright, lora, reinforcement-learning]",
        "---",
        "",
        f"# Trainwright agent {checkpoint.name}",
        "",
        f"A LoRA adapter for `{model}` that writes reinforcement-learning jobs for small models.",
        "It expects Trainwright's prompt, tools and workspace. The base model's licence applies.",
        *(["", "**Its rewards were simulated: no real job was trained for them.**"] if simulated else []),
        "",
        "## Training",
        "",
        f"- Outer trainer: `{outer['type']}`, with jobs trained by `{settings['inner']['type']}`",
        f"- Tasks: {', '.join(outer['tasks'] or [settings['task']])}",
        f"- Held out: {', '.join(outer['held_out']) or 'none'}",
        f"- Reward: {weights}",
        "",
        "These are training rewards. `trainwright evaluate` gives a score with an interval, on the test split.",
        "",
        "| Step | Run | Mean reward | Held out |",
        "|---|---|---|---|",
        *rows,
        "",
        "## Use",
        "",
        "In this folder:",
        "",
        "```sh",
        serving,
        driving,
        "```",
    ]
    return "\n".join(lines) + "\n"


def _cell(value: float | None) -> str:
    return "" if value is None else f"{value:.3f}"
