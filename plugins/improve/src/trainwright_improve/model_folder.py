"""The format of an exported model: its weights, and a manifest of everything else that its evaluation used."""

import json
from pathlib import Path
from typing import Literal

from pydantic import Field, ValidationError

from trainwright import (
    ConfigError,
    Family,
    Model,
    Rules,
    Stored,
    Task,
    TrainwrightError,
    current_revision,
    open_text,
)
from trainwright_models import load_template, network_folder

MANIFEST_FILE = "trainwright.json"

ReplyFormat = Literal["text", "number", "marked", "json", "other"]
"""What a reply's answer is: all of it, its final number, the text after ####, its JSON, or something else."""

_SAMPLE_REPLIES = ("3 and 4 make 7.\n#### 1,200.50", "It is [1].\n#### Some Text", 'See  {"A":[]}.', "[1]\n#### [2]")
_SAMPLE_ANSWERS: dict[ReplyFormat, tuple[str | None, ...]] = {
    "text": _SAMPLE_REPLIES,
    "number": ("1200.5", None, None, "2"),
    "marked": ("1,200.50", "Some Text", 'See  {"A":[]}.', "[2]"),
    "json": (None, "[1]", '{"A": []}', None),
}
"""The answers that a family of each reply format reads from the sample replies."""


class CorrectedTemplate(Stored):
    """A chat template's Jinja source, and the token and any text with which the template ends a reply."""

    source: str
    end_token: int
    end_text: str
    stop_tokens: tuple[int, ...] = ()
    """Every token that ends a turn, since a template may end earlier turns with another token than the last."""


class Manifest(Stored):
    """What an exported model needs in order to answer as it did when it was scored.

    Format 2 adds plain replies, choices, and answers that the family reads from a reply. A release that knows only
    format 1 would ignore those and answer differently, so it must refuse such a folder. It also adds call formats and
    corrected chat templates.
    """

    format: Literal[1, 2] = 1
    episode: str
    task: Task
    model: Model
    """The base model."""
    rules: Rules
    """The prompt, tools and limits of the evaluation. The job may have trained with different ones."""
    labels: dict[str, str] = Field(default={}, exclude_if=lambda labels: not labels)
    """The user's spelling of each of the rules' choices."""
    reply_format: ReplyFormat = Field(default="text", exclude_if=lambda name: name == "text")
    """Which lines the model card uses to read a reply. `predict` always asks the family."""
    template: CorrectedTemplate | None = Field(default=None, exclude_if=lambda template: template is None)
    """What the model card uses in place of the base model's chat template, if that one needed a correction."""


def make_manifest(episode: str, task: Task, model: Model, rules: Rules, family: Family) -> Manifest:
    """Return a manifest in the oldest format that can describe the model."""
    reads_answers = type(family).read_answer is not Family.read_answer
    has_new_task_keys = bool({"methods", "environment", "libraries"} & task.model_dump().keys())
    has_new_model_keys = bool({"call_format", "fixes"} & model.model_dump().keys())
    corrected = None
    if model.fixes and (template := load_template(model)).fixes:
        corrected = CorrectedTemplate(
            source=template.sources["default"],
            end_token=template.end_token,
            end_text=template.end_text,
            stop_tokens=tuple(sorted(template.stop_tokens)),
        )
    return Manifest(
        format=2 if rules.plain or rules.choices or reads_answers or has_new_task_keys or has_new_model_keys else 1,
        template=corrected,
        episode=episode,
        task=task,
        model=model,
        rules=rules,
        labels={choice: family.read_answer(choice) or choice for choice in rules.choices},
        reply_format="text" if rules.choices else _reply_format(family),
    )


def _reply_format(family: Family) -> ReplyFormat:
    """Find out how a family reads replies by showing it samples, because a family declares only the method."""
    answers = tuple(family.read_answer(reply) for reply in _SAMPLE_REPLIES)
    return next((name for name, expected in _SAMPLE_ANSWERS.items() if answers == expected), "other")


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


def longest_context(folder: Path, base_model: Model) -> int | None:
    """Return the most tokens that an exported model can attend to, or None if its config.json does not say."""
    model_folder = folder if has_all_weights(folder) else network_folder(base_model)
    config = json.loads((model_folder / "config.json").read_text("utf-8"))
    config = config.get("text_config") or config
    lengths = [config.get("max_position_embeddings"), config.get("n_positions")]
    return min((length for length in lengths if isinstance(length, int)), default=None)
