"""Writes an episode's trained model into a folder of its own."""

import shutil
from pathlib import Path

from trainwright import Engine, Episode, Evaluator, TrainwrightError, new_folder
from trainwright_improve.model_folder import MANIFEST_FILE, Manifest, check_base_model, has_all_weights

_FALLBACK_EVALUATOR = "torch"
"""The evaluator that merges an adapter if the configured evaluator cannot."""


def export_model(engine: Engine, episode: str, folder: Path, *, merged: bool = False) -> None:
    """Write the model of the episode whose id contains `episode` into a new folder.

    The folder gets the adapter, or with `merged` all the weights. A job that trained every weight is always exported
    whole. Raises TrainwrightError if the episode has no model, and FileExistsError if the folder is not empty.
    """
    record = engine.episode(episode)
    weights = Path(record.path, "adapter")
    if record.status != "completed" or not weights.is_dir():
        reason = "its job was simulated" if record.simulated else f"it is {record.status}, and has no trained weights"
        raise TrainwrightError(f"{record.id} has no model: {reason}")
    recipe = engine.recipe(record)
    options = {key: _without_local_path(value) for key, value in record.task.options.items()}
    task = record.task.model_copy(update={"options": options, "models": (recipe.model,)})
    manifest = Manifest(episode=record.id, task=task, model=recipe.model, rules=recipe.rules)
    with new_folder(folder) as draft:
        if merged and not has_all_weights(weights):
            check_base_model(recipe.model)
            _evaluator_that_merges(engine).merge(recipe.model, weights, draft)
        else:
            shutil.copytree(weights, draft, dirs_exist_ok=True)
        (draft / MANIFEST_FILE).write_text(manifest.model_dump_json(indent=1), "utf-8")
        (draft / "job.toml").write_text(recipe.job.files["job.toml"], "utf-8")
        (draft / "README.md").write_text(_model_card(manifest, record, whole_model=has_all_weights(draft)), "utf-8")


def _evaluator_that_merges(engine: Engine) -> Evaluator:
    registry, configured = engine.registry, engine.settings.evaluator.type
    if registry.has("evaluator", configured) and registry.get("evaluator", configured).merge is not Evaluator.merge:
        return engine.evaluator
    fallback: Evaluator = registry.get("evaluator", _FALLBACK_EVALUATOR)()
    return fallback


def _without_local_path(value: object) -> object:
    """Shorten a local path to its file name. The folder may be published, and the path means nothing elsewhere."""
    if isinstance(value, str) and value.startswith("/") and Path(value).exists():
        return Path(value).name
    return value


def _model_card(manifest: Manifest, episode: Episode, *, whole_model: bool) -> str:
    assert episode.uplift_ci, "a completed episode has scores and a baseline"
    low, high = episode.uplift_ci
    base_model = manifest.model
    lines = ["---"]
    if not base_model.is_folder:
        lines.append(f"base_model: {base_model.name}")
    lines += [
        f"library_name: {'transformers' if whole_model else 'peft'}",
        "tags: [trainwright, reinforcement-learning]",
        "---",
        "",
        f"# {Path(base_model.name).name} for {manifest.task.name}",
        "",
        f"{'The whole model' if whole_model else 'A LoRA adapter'}, from Trainwright. "
        "The base model's licence applies.",
        "",
        f"It scores {episode.post:.3f} on {episode.task.eval_items} {episode.split} items, and the best untrained "
        f"model {episode.best_pre:.3f}. The gain's 95% interval is {low:+.3f} to {high:+.3f}.",
        "",
        f"It expects the system prompt, tools and worked example in `{MANIFEST_FILE}`, in the {base_model.dialect} "
        "dialect. In this folder:",
        "",
        "```sh",
        'trainwright predict . "Your question"',
        "```",
    ]
    return "\n".join(lines) + "\n"
