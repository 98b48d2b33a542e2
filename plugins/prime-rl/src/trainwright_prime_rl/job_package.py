"""Writes the files with which prime-rl trains one stage of a job.

A GRPO stage is a verifiers package and an `rl.toml`. The package holds the job's files, the rollout loop and the
sandbox, and its `__init__.py` is a copy of `templates/verifiers_module.py`. A supervised stage is an `sft.toml`, a
renderer and a data set.
"""

from importlib import resources
from pathlib import Path

import tomlkit

from trainwright import Recipe, Training
from trainwright_prime_rl.rl_config import build_rl_config
from trainwright_prime_rl.sft_config import RENDERER_FOLDER, build_sft_config
from trainwright_prime_rl.sft_data import BATCHES_FILE

CONFIG_FILE = "rl.toml"
SFT_CONFIG_FILE = "sft.toml"
RL_COMMAND = ("rl", "@", CONFIG_FILE)
SFT_COMMAND = ("sft", "@", SFT_CONFIG_FILE, "@", BATCHES_FILE)
JOIN_SCRIPT = "join_stages.py"


def compile_job(training: Training, weights: Path, port: int, folder: Path | None = None) -> None:
    """Write a GRPO stage that starts from `weights`, ready to be launched on this machine.

    `folder` is the training's scratch folder by default.
    """
    folder = folder or training.scratch
    training.carry(folder / package_name(training.recipe))
    write_rl_files(training.recipe, folder, str(weights), port)


def package_name(recipe: Recipe) -> str:
    """Return the package's name, which is also the id of its verifiers taskset.

    The name includes the job's hash, so that several exported jobs can be installed side by side.
    """
    return f"job_{recipe.job.hash}"


def write_rl_files(recipe: Recipe, folder: Path, model: str, port: int) -> None:
    """Write `rl.toml`, and add the verifiers module to the package that was carried into `folder`."""
    package = package_name(recipe)
    copy_template("verifiers_module.py", folder / package / "__init__.py")
    config = build_rl_config(recipe, package, model, port)
    (folder / CONFIG_FILE).write_bytes(tomlkit.dumps(config).encode())


def write_sft_files(recipe: Recipe, folder: Path, model: str) -> None:
    """Write `sft.toml` and the renderer that it needs."""
    (folder / RENDERER_FOLDER).mkdir()
    copy_template("token_renderer.py", folder / RENDERER_FOLDER / "sitecustomize.py")
    (folder / SFT_CONFIG_FILE).write_bytes(tomlkit.dumps(build_sft_config(recipe, model)).encode())


def copy_template(name: str, target: Path) -> None:
    target.write_bytes(read_template(name).encode())


def read_template(name: str) -> str:
    return (resources.files(__package__) / "templates" / name).read_text("utf-8")
