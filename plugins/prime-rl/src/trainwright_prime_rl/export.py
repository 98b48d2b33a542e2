"""Writes a job in a form that prime-rl runs without Trainwright."""

import inspect
import shlex
from pathlib import Path

from trainwright import Model, Recipe
from trainwright_prime_rl import sft_data
from trainwright_prime_rl.installation import COMMIT, RELEASE
from trainwright_prime_rl.job_package import (
    JOIN_SCRIPT,
    RL_COMMAND,
    SFT_COMMAND,
    copy_template,
    package_name,
    read_template,
    write_rl_files,
    write_sft_files,
)
from trainwright_prime_rl.rl_config import OUTPUT_FOLDER, uses_lora
from trainwright_prime_rl.stages import is_supervised

_PORT = 8000
_SCRIPT_HEADER = """#!/bin/sh
# Trains the stages in order. Run this script in prime-rl's Python environment.
set -eu
cd "$(dirname "$0")"
"""


def export_job(recipe: Recipe, folder: Path) -> None:
    """Write the job to `folder`, with a README that says how to run it."""
    if len(recipe.settings.stages) == 1 and not is_supervised(recipe):
        _export_package(recipe, folder)
    else:
        _export_stages(recipe, folder)


def _export_package(recipe: Recipe, folder: Path) -> None:
    """Write a job with one GRPO stage as a package that can be installed."""
    _write_grpo_stage(recipe, folder)
    launch = " ".join(RL_COMMAND)
    if _is_pinned(recipe.model):
        launch += f" --model.name {_model_in_shell(recipe.model)}"
    for name in ("pyproject.toml", "README.md"):
        text = read_template(f"{name}.txt").format(
            module=package_name(recipe), release=RELEASE, commit=COMMIT, launch=launch, result=_result_folder(recipe)
        )
        (folder / name).write_bytes(text.encode())


def _export_stages(recipe: Recipe, folder: Path) -> None:
    """Write a folder for each stage, and a script that trains them in order."""
    stages = recipe.stages()
    lines = [f"base={_model_in_shell(recipe.model)}"]
    trained = ""
    for number, stage in enumerate(stages, 1):
        name = f"stage-{number}"
        (folder / name).mkdir()
        lines.append(f"\ncd {name}")
        start = '"$base"'
        if trained:
            start = '"$PWD/start"'
            lines.append(f'python ../{JOIN_SCRIPT} merge "$base" ../{trained} start')
        if is_supervised(stage):
            _write_sft_stage(stage, folder / name)
            lines.append(f'python -m {package_name(stage)} "$base" {stage.limits.context_tokens}')
            lines.append(f"{' '.join(SFT_COMMAND)} --model.name {start}")
        else:
            _write_grpo_stage(stage, folder / name)
            lines.append(f'PYTHONPATH="$PWD" {" ".join(RL_COMMAND)} --model.name {start}')
        if trained:
            lines.append(f"python ../{JOIN_SCRIPT} add start ../{trained} {_result_folder(stage)} trained")
            trained = f"{name}/trained"
        else:
            trained = f"{name}/{_result_folder(stage)}"
        lines.append("cd ..")
    (folder / "train.sh").write_bytes((_SCRIPT_HEADER + "\n".join(lines) + "\n").encode())
    copy_template(JOIN_SCRIPT, folder / JOIN_SCRIPT)
    readme = read_template("README-stages.md.txt").format(release=RELEASE, commit=COMMIT, result=trained)
    (folder / "README.md").write_bytes(readme.encode())


def _write_grpo_stage(recipe: Recipe, folder: Path) -> None:
    recipe.carry(folder / package_name(recipe))
    write_rl_files(recipe, folder, recipe.model.name, _PORT)


def _write_sft_stage(recipe: Recipe, folder: Path) -> None:
    package = folder / package_name(recipe)
    recipe.carry(package)
    (package / "__init__.py").touch()
    (package / "sft_data.py").write_bytes(inspect.getsource(sft_data).encode())
    copy_template("prepare_sft.py", package / "__main__.py")
    write_sft_files(recipe, folder, recipe.model.name)


def _result_folder(recipe: Recipe) -> str:
    """Return where prime-rl writes the weights that a stage has trained."""
    step_folder = f"{OUTPUT_FOLDER}/weights/step_{recipe.settings.steps}"
    return f"{step_folder}/lora_adapters" if uses_lora(recipe) else step_folder


def _is_pinned(model: Model) -> bool:
    return not Path(model.name).is_absolute() and model.revision != "simulated"


def _model_in_shell(model: Model) -> str:
    """Return a shell word that expands to the model's folder. prime-rl itself cannot pin a model's revision."""
    name = shlex.quote(model.name)
    if Path(model.name).is_absolute():
        return name
    revision = f" --revision {model.revision}" if _is_pinned(model) else ""
    return f'"$(hf download --quiet {name}{revision})"'
