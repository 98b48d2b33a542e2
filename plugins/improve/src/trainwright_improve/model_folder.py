"""The format of an exported model: its weights, and a manifest of everything else that its evaluation used."""

from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from trainwright import ConfigError, Model, Rules, Stored, Task, TrainwrightError, current_revision, open_text

MANIFEST_FILE = "trainwright.json"


class Manifest(Stored):
    """What an exported model needs in order to answer as it did when it was scored."""

    format: Literal[1] = 1
    episode: str
    task: Task
    model: Model
    """The base model."""
    rules: Rules
    """The prompt, tools and limits of the evaluation. The job may have trained with different ones."""


def read_manifest(folder: Path) -> Manifest:
    """Read an exported model's manifest. Raises ConfigError if it is missing, damaged or in a newer format."""
    path = folder / MANIFEST_FILE
    if not path.is_file():
        raise ConfigError(f"{folder} has no {MANIFEST_FILE}: create it with `trainwright export model ID {folder}`")
    with open_text(path) as file:
        text = file.read()
    try:
        return Manifest.model_validate_json(text)
    except ValidationError as error:
        problems = error.errors()
        if any(problem["loc"] == ("format",) for problem in problems):
            raise ConfigError(f"{path} has a newer format: upgrade trainwright-improve") from None
        key = ".".join(str(part) for part in problems[0]["loc"])
        cause = f"{key}: {problems[0]['msg']}" if key else problems[0]["msg"]
        raise ConfigError(f"{path} is damaged ({cause}): export the model again") from None


def has_all_weights(folder: Path) -> bool:
    """Return whether a folder holds a whole model, and not just an adapter."""
    return (folder / "config.json").is_file()


def check_base_model(model: Model) -> None:
    """Raise TrainwrightError if a base model's local folder no longer holds the weights that the adapter needs."""
    if not model.is_folder:
        return
    folder = Path(model.name)
    if not folder.is_dir() or current_revision(model) != model.revision:
        raise TrainwrightError(
            f"the adapter needs the base model in {folder}, which is gone or has changed. Restore that folder"
        )
