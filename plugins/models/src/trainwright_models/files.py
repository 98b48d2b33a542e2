"""Loads a model's config, tokenizer and chat template through transformers, without its weights."""

import json
from pathlib import Path
from typing import Any

from trainwright import ChatTemplate, ConfigError, InfrastructureFault, Model, adapter_base, download_model

_MOST_NESTED_ADAPTERS = 8


def model_folders(model: Model, *, weights: bool) -> list[Path]:
    """Return the model's folder. If that holds a PEFT adapter, the folders of what it builds on follow it."""
    folders = [download_model(model, weights=weights)]
    while base := adapter_base(folders[-1]):
        if len(folders) > _MOST_NESTED_ADAPTERS:
            raise ConfigError(f"the adapter {model.name} builds on itself: correct its base_model_name_or_path")
        folders.append(download_model(base, weights=weights))
    return folders


def network_folder(model: Model) -> Path:
    """Return the folder that has the model's config.json, which for an adapter is that of its base model."""
    return model_folders(model, weights=False)[-1]


def load_config(model: Model) -> Any:
    """Return the model's config. Raises ConfigError unless transformers can run it as an unquantised causal model."""
    import transformers

    folder = network_folder(model)
    try:
        written = json.loads((folder / "config.json").read_bytes())
        quantisation = written.get("quantization_config") or written.get("quantization")
        config = None if quantisation else transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        advice = "Trainwright never runs a model's own code, so the architecture must be part of transformers"
        raise ConfigError(f"the config of {model.name} cannot be loaded: {first_line(error)} {advice}") from error
    if config is None:
        method = isinstance(quantisation, dict) and quantisation.get("quant_method")
        raise ConfigError(
            f"{model.name} is quantised with {method or 'an unnamed method'}, and its weights cannot be trained or "
            "merged exactly. Use the unquantised model that it was made from"
        )
    if config.is_encoder_decoder or not _is_causal(config):
        kind = (config.architectures or [config.model_type])[0]
        raise ConfigError(f"{model.name} is a {kind}, and not a causal language model: choose one that generates text")
    return config


def _is_causal(config: Any) -> bool:
    from transformers.models.auto import modeling_auto

    # An encoder such as BERT also has a causal class, but its weights were not trained for that.
    is_encoder = config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if is_encoder and not getattr(config, "is_decoder", False):
        return False
    return config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


def load_tokenizer(model: Model) -> Any:
    """Return the model's tokenizer. An adapter may have its own. Raises ConfigError if there is none that works."""
    import transformers

    folders = model_folders(model, weights=False)
    folder = next((folder for folder in folders if any(folder.glob("tokenizer*"))), folders[-1])
    advice = "Save the tokenizer beside the weights, with tokenizer.save_pretrained"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise ConfigError(f"the tokenizer of {model.name} cannot be loaded: {first_line(error)} {advice}") from error
    # Without its files, some tokenizer classes load with only their special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise ConfigError(f"the tokenizer of {model.name} has no vocabulary. {advice}")
    processor_file = folder / "chat_template.json"
    if not tokenizer.chat_template and processor_file.is_file():  # Transformers reads this file only for a processor.
        tokenizer.chat_template = json.loads(processor_file.read_bytes())["chat_template"]
    return tokenizer


def load_template(model: Model) -> ChatTemplate:
    """Return the model's corrected chat template. Raises ConfigError if it cannot be corrected."""
    tokenizer = load_tokenizer(model)
    try:
        return ChatTemplate.of(tokenizer)
    except InfrastructureFault as error:
        raise ConfigError(f"{model.name}: {error}") from error


def mentions_tools(model: Model) -> bool:
    """Return whether the files that can hold a chat template mention tools. This loads nothing."""
    folder = download_model(model, weights=False)
    return any(
        b"tools" in path.read_bytes() for name in ("tokenizer_config.json", "*.jinja") for path in folder.glob(name)
    )


def first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).partition("\n")[0][:300]
