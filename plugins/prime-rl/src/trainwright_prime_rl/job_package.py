"""Writes a job as a verifiers package, together with the prime-rl config that trains on it.

The package holds the job's files, the rollout loop and the sandbox. Its `__init__.py` is a copy of
`templates/verifiers_module.py`.
"""

import shlex
from importlib import resources
from pathlib import Path

import tomlkit

from trainwright import Recipe, Training
from trainwright_prime_rl.installation import COMMIT, RELEASE
from trainwright_prime_rl.rl_config import OUTPUT_FOLDER, build_rl_config, uses_lora

CONFIG_FILE = "rl.toml"
_EXPORTED_PORT = 8000


def compile_job(training: Training, base_weights: Path, port: int) -> None:
    """Write the package and its config to the training's scratch folder, ready to be launched on this machine."""
    training.carry(training.scratch / _package_name(training.recipe))
    _write_module_and_config(training.recipe, training.scratch, str(base_weights), port)


def export_job(recipe: Recipe, folder: Path) -> None:
    """Write the package and its config to `folder`, with a pyproject.toml and a README that says how to run it."""
    package = _package_name(recipe)
    recipe.carry(folder / package)
    _write_module_and_config(recipe, folder, recipe.model.name, _EXPORTED_PORT)
    result_folder = f"{OUTPUT_FOLDER}/weights/step_{recipe.settings.steps}"
    if uses_lora(recipe):
        result_folder += "/lora_adapters"
    for name in ("pyproject.toml", "README.md"):
        text = _read_template(f"{name}.txt").format(
            module=package, release=RELEASE, commit=COMMIT, launch=_launch_command(recipe), result=result_folder
        )
        (folder / name).write_bytes(text.encode())


def _launch_command(recipe: Recipe) -> str:
    """Return the shell command that trains an exported job."""
    command = f"rl @ {CONFIG_FILE}"
    model = recipe.model
    if not Path(model.name).is_absolute() and model.revision != "simulated":
        # prime-rl cannot pin a model's revision, so the command downloads that revision and passes its folder.
        command += f' --model.name "$(hf download --quiet {shlex.quote(model.name)} --revision {model.revision})"'
    return command


def _package_name(recipe: Recipe) -> str:
    """Return the package's name, which is also the id of its verifiers taskset.

    The name includes the job's hash, so that several exported jobs can be installed side by side.
    """
    return f"job_{recipe.job.hash}"


def _write_module_and_config(recipe: Recipe, folder: Path, model: str, port: int) -> None:
    package = _package_name(recipe)
    (folder / package / "__init__.py").write_bytes(_read_template("verifiers_module.py").encode())
    config = build_rl_config(recipe, package, model, port)
    (folder / CONFIG_FILE).write_bytes(tomlkit.dumps(config).encode())


def _read_template(name: str) -> str:
    return (resources.files(__package__) / "templates" / name).read_text("utf-8")
