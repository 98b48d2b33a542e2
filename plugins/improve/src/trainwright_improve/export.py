"""Writes an episode's trained model into a folder of its own."""

import shutil
from pathlib import Path

from trainwright import Engine, Evaluator, download_model, new_folder
from trainwright_improve.model_card import model_card
from trainwright_improve.model_folder import MANIFEST_FILE, check_base_model, has_all_weights, make_manifest
from trainwright_improve.tokenizer_files import copy_tokenizer_files
from trainwright_models import CONVERTED_WEIGHTS

_FALLBACK_EVALUATOR = "torch"
"""The evaluator that merges an adapter if the configured evaluator cannot."""


def export_model(engine: Engine, episode: str, folder: Path, *, merged: bool = False) -> None:
    """Write the model of the episode whose id contains `episode` into a new folder.

    The folder gets the adapter, or with `merged` all the weights and the base model's tokenizer files. A job that
    trained every weight is always exported whole, and so is a model whose base weights had to be converted.

    Raises TrainwrightError if the episode has no model, and FileExistsError if the folder is not empty.
    """
    record = engine.episode(episode)
    weights = record.weights_folder()
    recipe = engine.recipe(record)
    merged = merged or bool(set(recipe.model.fixes) & set(CONVERTED_WEIGHTS))
    options = {key: _without_local_path(value) for key, value in record.task.options.items()}
    task = record.task.model_copy(update={"options": options, "models": (recipe.model,)})
    manifest = make_manifest(record.id, task, recipe.model, recipe.rules, engine.family(record.task))
    with new_folder(folder) as draft:
        if merged and not has_all_weights(weights):
            check_base_model(recipe.model)
            _evaluator_that_merges(engine).merge(recipe.model, weights, draft)
        else:
            shutil.copytree(weights, draft, dirs_exist_ok=True)
        if merged and (not recipe.model.is_folder or Path(recipe.model.name).is_dir()):
            # Weights that were saved whole were scored with the tokenizer files beside them, so those files stay.
            copy_tokenizer_files(
                download_model(recipe.model, weights=False), draft, overwrite=not has_all_weights(weights)
            )
        (draft / MANIFEST_FILE).write_text(manifest.model_dump_json(indent=1), "utf-8")
        (draft / "job.toml").write_text(recipe.job.files["job.toml"], "utf-8")
        (draft / "README.md").write_text(model_card(manifest, record, whole_model=has_all_weights(draft)), "utf-8")


def _evaluator_that_merges(engine: Engine) -> Evaluator:
    registry, configured = engine.registry, engine.settings.evaluator.type
    if registry.has("evaluator", configured) and registry.get("evaluator", configured).merge is not Evaluator.merge:
        return engine.evaluator
    fallback: Evaluator = registry.get("evaluator", _FALLBACK_EVALUATOR)()
    return fallback


def _without_local_path(value: object) -> object:
    """Shorten a local path to its file name. The folder may be published, and the path means nothing elsewhere."""
    if isinstance(value, list):
        return [_without_local_path(entry) for entry in value]
    if isinstance(value, str) and value.startswith("/") and Path(value.partition(":")[0]).exists():
        return Path(value).name
    return value
