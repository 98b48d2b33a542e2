"""Loads a model's weights, and makes sure that none of them was left random."""

from pathlib import Path
from typing import Any, NamedTuple

from trainwright import ConfigError, Model
from trainwright_models.files import first_line, load_config, model_folders

CONVERTED_WEIGHTS = ("renamed_weights", "merged_adapter")
"""The fixes after which the weights differ from what another program would load from the model's files."""

_WRAPPER_PREFIXES = {r"^(?:(?:_orig_mod|module)\.)+": ""}
"""torch.compile and DistributedDataParallel put these before the name of every tensor that is saved."""


class LoadedNetwork(NamedTuple):
    """A transformers model, and the corrections with which it was loaded."""

    network: Any
    fixes: dict[str, str]


def load_network(model: Model, dtype: Any) -> LoadedNetwork:
    """Load a model on the CPU. A PEFT adapter is merged into its base model, so that training starts from the sum.

    Pickled weights are read with `weights_only`, which runs no code. Raises ConfigError unless every weight is loaded.
    """
    config = load_config(model)
    *adapters, folder = model_folders(model, weights=True)
    fixes, options = {}, {"dtype": dtype}
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # The default implementation ignores the cap.
        fixes["soft_cap"] = "Its attention has a soft cap, so it runs with eager attention."
    network, missing, unused = _load(model, folder, options)
    if missing:
        network, still_missing, unused = _load(model, folder, options | {"key_mapping": _WRAPPER_PREFIXES})
        if still_missing:
            instead = f", and has {len(unused)} tensors that the model lacks, such as {unused[0]}" if unused else ""
            raise ConfigError(
                f"the checkpoint of {model.name} lacks {len(still_missing)} weights, such as {still_missing[0]}"
                f"{instead}. Those weights would be random. Save the model again with save_pretrained"
            )
        fixes["renamed_weights"] = "Its tensors' names have a wrapper's prefix, which is removed."
    _refuse_unused_layers(model, network, unused)
    for adapter in reversed(adapters):
        network = _merge(model, network, adapter)
        fixes["merged_adapter"] = "It is a PEFT adapter, which is merged into its base model."
    return LoadedNetwork(network, fixes)


def _load(model: Model, folder: Path, options: dict[str, Any]) -> tuple[Any, list[str], list[str]]:
    """Return the network, the names of the weights that the files lack, and the names of the tensors left unused."""
    import transformers

    transformers.logging.disable_progress_bar()
    try:
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
            folder,
            trust_remote_code=False,
            use_kernels=False,  # On a GPU, transformers would otherwise download code from the Hub, and run it.
            weights_only=True,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # They are refused below, by name.
            **options,
        )
    except MemoryError:
        raise
    except Exception as error:
        advice = "A weights file may be missing or damaged, or a .bin file may hold more than tensors"
        raise ConfigError(f"the weights of {model.name} cannot be loaded: {first_line(error)} {advice}") from error
    network, report = loaded
    if report["mismatched_keys"]:
        name, saved, expected = min(report["mismatched_keys"])
        shapes = f"has the shape {list(saved)}, but config.json asks for {list(expected)}"
        raise ConfigError(f"in the checkpoint of {model.name}, the weight {name} {shapes}: correct that file")
    return network, sorted(report["missing_keys"]), sorted(report["unexpected_keys"])


def _refuse_unused_layers(model: Model, network: Any, unused: list[str]) -> None:
    """Refuse a checkpoint with more layers or biases than its config. Unused extras, such as a value head, are fine."""

    def without_numbers(name: str) -> str:
        return (
            ".".join(part for part in name.split(".") if not part.isdigit())
            .removesuffix(".bias")
            .removesuffix(".weight")
        )

    import torch

    linear_layers = {
        without_numbers(name) for name, each in network.named_modules() if isinstance(each, torch.nn.Linear)
    }
    if ignored := [name for name in unused if without_numbers(name) in linear_layers or "lora_" in name]:
        raise ConfigError(
            f"the checkpoint of {model.name} has {len(ignored)} weights that its config.json leaves no place for, such "
            f"as {ignored[0]}. Correct that file, or save the model again with save_pretrained"
        )


def _merge(model: Model, network: Any, folder: Path) -> Any:
    import peft

    try:
        with_adapter = peft.PeftModel.from_pretrained(network, folder)
        saved = peft.load_peft_weights(str(folder), device="cpu")
        placed = peft.get_peft_model_state_dict(with_adapter, save_embedding_layers=False)
        # PEFT only warns about a tensor whose name it does not expect, and then ignores that tensor.
        if stray := sorted(name for name in saved.keys() ^ placed.keys() if "lora_" in name):
            raise ValueError(f"{len(stray)} of its weights, such as {stray[0]}, do not match the base model's layers.")
        merged = with_adapter.merge_and_unload()
    except Exception as error:
        raise ConfigError(
            f"the adapter {model.name} cannot be merged into its base model: {first_line(error)}"
        ) from error
    vars(merged).pop("peft_config", None)  # PEFT would take the merged model for one that still has an adapter.
    return merged
