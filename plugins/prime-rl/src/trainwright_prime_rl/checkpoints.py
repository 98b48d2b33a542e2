"""Collects and checks the output of training, which is a PEFT adapter or a whole model."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from trainwright import InfrastructureFault, JobFault, Recipe
from trainwright_prime_rl.preflight import check_disk_space
from trainwright_prime_rl.rl_config import uses_lora

# A run stores the final weights, and a few of the earlier copies that it sent to the sampler.
_WEIGHT_COPIES = 6
_SPARE_GB = 1
_LORA_TENSOR = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")


def check_space_for_checkpoints(base_weights: Path, folder: Path) -> None:
    """Raise InfrastructureFault unless the disk that holds `folder` has space for a training run's checkpoints."""
    model_gb = sum(path.stat().st_size for path in base_weights.glob("*.safetensors")) / 1e9
    check_disk_space(folder, _WEIGHT_COPIES * model_gb + _SPARE_GB, "training")


def check_target_modules(base_weights: Path, recipe: Recipe) -> None:
    """Raise JobFault if the job names a layer that the model does not have, which prime-rl would silently ignore."""
    if wanted := recipe.options.get("trainer.model.lora.target_modules"):
        present = {part for name in _tensor_names(base_weights) for part in name.split(".")}
        if missing := sorted(set(wanted) - present):
            raise JobFault(f"{recipe.model.name} has no layer named {missing[0]}: remove it from target_modules")


def move_final_checkpoint(outputs: Path, recipe: Recipe, target: Path) -> None:
    """Move the last step's adapter or model from prime-rl's output folder to `target`.

    Raises InfrastructureFault if the checkpoint is missing or incomplete.
    """
    step_folder = outputs / "weights" / f"step_{recipe.settings.steps}"
    if uses_lora(recipe):
        # The weights in the step's own folder are the untrained base model's, so only the adapter is kept.
        source = step_folder / "lora_adapters"
        config_file = source / "adapter_config.json"
    else:
        source = step_folder
        config_file = source / "config.json"
    is_complete = (step_folder / "STABLE").exists() and config_file.exists() and any(source.glob("*.safetensors"))
    if not is_complete:
        raise InfrastructureFault(
            f"prime-rl left no complete checkpoint in {source.relative_to(outputs)}. See trainer.log in logs/"
        )
    if uses_lora(recipe):
        _set_base_model(config_file, recipe)
    shutil.move(source, target)


def _set_base_model(adapter_config: Path, recipe: Recipe) -> None:
    """Write the base model's name and revision into an adapter's config, where prime-rl put a local folder."""
    is_local = Path(recipe.model.name).is_absolute()
    config = read_json(adapter_config)
    config["base_model_name_or_path"] = recipe.model.name
    config["revision"] = None if is_local else recipe.model.revision
    adapter_config.write_text(json.dumps(config, indent=2))


def is_whole_model(folder: Path) -> bool:
    return (folder / "config.json").is_file()


def validate_adapter(adapter: Path, base_weights: Path) -> int:
    """Check that an adapter fits the base model, and return its LoRA rank.

    vLLM silently ignores a tensor that belongs to no layer of the model, so each tensor is checked here.
    Raises InfrastructureFault if the adapter is missing or damaged, or has such a tensor.
    """
    rank = read_json(adapter / "adapter_config.json").get("r")
    adapter_tensors = _tensor_names(adapter)
    if not isinstance(rank, int) or not adapter_tensors:
        raise InfrastructureFault(
            f"there is no adapter in {adapter}: it needs an adapter_config.json with a rank, and a .safetensors file"
        )
    base_tensors = _tensor_names(base_weights)
    for name in sorted(adapter_tensors):
        match = _LORA_TENSOR.fullmatch(name)
        if not match or f"{match[1]}.weight" not in base_tensors:
            raise InfrastructureFault(
                f"the adapter's tensor {name} fits no layer of the base model. "
                "Check that the adapter was trained on this model"
            )
    return rank


def read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in a file, or an empty dict if the file does not exist."""
    if not path.is_file():
        return {}
    return dict(json.loads(path.read_bytes()))


def _tensor_names(folder: Path) -> set[str]:
    names: set[str] = set()
    for path in folder.glob("*.safetensors"):
        try:
            with safe_open(path, framework="numpy") as file:
                names.update(file.keys())
        except SafetensorError as error:
            raise InfrastructureFault(f"the weights file {path} is damaged: {error}") from error
    return names
