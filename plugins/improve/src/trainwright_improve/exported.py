"""A trained small model in a folder of its own, with all that it needs to answer as it did when it was scored."""

import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from trainwright.disk import new_folder
from trainwright.engine import Engine
from trainwright.errors import ConfigError, TrainwrightError
from trainwright.inputs.text import read_table
from trainwright.jobs.evaluation import attempt_items
from trainwright.jobs.result import Progress
from trainwright.outer.metrics import mean
from trainwright.rollout.loop import Rules
from trainwright.stored import Stored
from trainwright.tasks import models
from trainwright.tasks.family import Item
from trainwright.tasks.task import Model, Task

MANIFEST = "trainwright.json"


class Manifest(Stored):
    format: Literal[1] = 1
    episode: str
    task: Task
    model: Model
    rules: Rules
    """The evaluation's, whatever the job was trained with."""


def export_model(engine: Engine, episode: str, folder: Path, *, merged: bool = False) -> None:
    """Write the model of the episode whose id contains `episode`: its adapter, or with `merged` all its weights."""
    record = engine.episode(episode)
    adapter = Path(record.path, "adapter")
    if record.status != "completed" or not adapter.is_dir():
        why = "its job was simulated" if record.simulated else f"it is {record.status}, and has no adapter"
        raise TrainwrightError(f"{record.id} has no model: {why}")
    recipe = engine.home.episodes.recipe(record)
    # The folder may be published, and a path of this machine means nothing elsewhere.
    options = {key: _name_only(value) for key, value in record.task.options.items()}
    task = record.task.model_copy(update={"options": options, "models": (recipe.model,)})
    manifest = Manifest(episode=record.id, task=task, model=recipe.model, rules=recipe.rules)
    with new_folder(folder) as draft:
        if merged and not _is_whole(adapter):
            _require_unchanged(recipe.model)
            engine.registry.get("evaluator", "torch")().merge(recipe.model, adapter, draft)
        else:
            shutil.copytree(adapter, draft, dirs_exist_ok=True)
        (draft / MANIFEST).write_text(manifest.model_dump_json(indent=1), "utf-8")
        (draft / "job.toml").write_text(recipe.job.files["job.toml"], "utf-8")
        (draft / "README.md").write_text(_card(manifest, record.summary(), whole=_is_whole(draft)), "utf-8")


async def predict(engine: Engine, folder: Path, questions: Iterable[str | Item] | Path) -> dict[str, Any]:
    """Answer questions, or those in a file, with the engine's evaluator. One that has an "answer" is also graded."""
    manifest = _read(folder)
    family = engine.family(manifest.task)
    given = family.questions(questions) if isinstance(questions, Path) else questions
    if not (items := [{"prompt": question} if isinstance(question, str) else question for question in given]):
        raise ConfigError("there is no question to answer")
    if not _is_whole(folder):
        _require_unchanged(manifest.model)

    def on_progress(done: int) -> None:
        engine.on_progress("", Progress(stage="answering", step=done, steps=len(items)))

    async with engine.evaluator.serve(manifest.model, folder.resolve(), manifest.task.limits) as serving:
        attempts = await attempt_items(family, items, manifest.rules, serving, on_progress)
    answers = [
        {"prompt": item["prompt"], "score": attempt.score(family) if "answer" in item else None}
        | {name: value for name, value in rollout.as_json().items() if name != "messages"}
        for attempt in attempts
        for item, rollout in [(attempt.item, attempt.rollout)]
    ]
    return {"answers": answers, "score": mean(answer["score"] for answer in answers)}


def _read(folder: Path) -> Manifest:
    if not (path := folder / MANIFEST).is_file():
        raise ConfigError(f"{folder} has no {MANIFEST}: make it with `trainwright export model ID {folder}`")
    try:
        return Manifest(**read_table(path))
    except ValidationError as error:
        newer = any(fault["loc"] == ("format",) for fault in error.errors())
        raise ConfigError(f"{path} {'has a newer format: upgrade' if newer else 'is damaged'}") from None


def _name_only(value: object) -> object:
    return Path(value).name if isinstance(value, str) and value.startswith("/") and Path(value).exists() else value


def _is_whole(folder: Path) -> bool:
    return (folder / "config.json").is_file()


def _require_unchanged(model: Model) -> None:
    folder = Path(model.name)
    if models.is_folder(model.name) and (not folder.is_dir() or models.current_revision(model) != model.revision):
        raise TrainwrightError(f"the adapter needs the base model in {folder}, which is gone or has changed")


def _card(manifest: Manifest, episode: dict[str, Any], *, whole: bool) -> str:
    base, (low, high) = manifest.model.name, episode["uplift_ci"]
    lines = [
        "---",
        *([] if models.is_folder(base) else [f"base_model: {base}"]),
        f"library_name: {'transformers' if whole else 'peft'}",
        "tags: [trainwright, reinforcement-learning]",
        "---",
        "",
        f"# {Path(base).name} for {manifest.task.name}",
        "",
        f"{'The whole model' if whole else 'A LoRA adapter'}, from Trainwright. The base model's licence applies.",
        "",
        f"It scores {episode['post']:.3f} on {episode['eval_items']} {episode['split']} items, and the best untrained "
        f"model {episode['best_pre']:.3f}. The gain's 95% interval is {low:+.3f} to {high:+.3f}.",
        "",
        f"It expects the system prompt, tools and worked example in `{MANIFEST}`, in the {manifest.model.dialect} "
        "dialect. In this folder:",
        "",
        "```sh",
        'trainwright predict . "Your question"',
        "```",
    ]
    return "\n".join(lines) + "\n"
