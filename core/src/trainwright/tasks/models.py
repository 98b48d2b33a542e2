"""Finds a model's files, its revision and its dialect, without loading its weights."""

import contextlib
import hashlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path

from trainwright.errors import ConfigError, InfrastructureFault
from trainwright.registry import Registry
from trainwright.rollout.call_formats import CallFormat
from trainwright.rollout.digest import digest
from trainwright.tasks.task import Model

_TOKENIZER_FILES = ["*.jinja", "*.txt", "*.model", "*.model.v*", "*.tiktoken", "*.spm", "*.bpe", "*.codes", "*.vocab"]
_SMALL_FILES = ["*.json", *_TOKENIZER_FILES]
_OLDER_WEIGHTS = ["pytorch_model*.bin", "adapter_model.bin"]
_CONTENT_SUFFIXES = (".safetensors", ".bin", ".json", ".jinja", ".model", ".txt")
_CONFIG, _ADAPTER_CONFIG = "config.json", "adapter_config.json"
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


def is_folder(name: str) -> bool:
    """Return whether a model's name, as `locate_model` gives it, is a local folder and not a Hugging Face id."""
    return Path(name).is_absolute()


def locate_model(name: str, base: Path) -> str:
    """Return a model's name, as an absolute path if it names a folder. A relative path starts from `base`."""
    folder = base / Path(name).expanduser()
    if (folder / _CONFIG).is_file() or (folder / _ADAPTER_CONFIG).is_file():
        return str(folder.resolve())
    if name.lower().endswith(".gguf") or any(folder.glob("*.gguf")):
        raise ConfigError(f"the model {name} is a quantised GGUF file, which cannot be trained: use the original model")
    if name.startswith((".", "/", "~")):
        raise ConfigError(f"the model {name} is not a folder with a {_CONFIG} or an {_ADAPTER_CONFIG}")
    return name


def installed_call_formats(registry: Registry) -> list[CallFormat]:
    """Return an instance of every call format that is installed."""
    return [entry.plugin() for entry in registry.entries("call_format")]


def describe(name: str, registry: Registry, revision: str | None = None) -> Model:
    """Describe a model that no family lists. Unless a plugin finds that it can call tools, its dialect is compact."""
    model = Model(name=name, revision=revision, dialect="compact")
    dialect = registry.first_answer("choose_dialect", model=model, call_formats=installed_call_formats(registry))
    return model.model_copy(update={"dialect": dialect or model.dialect})


def adapter_base(folder: Path) -> Model | None:
    """Return the model that the PEFT adapter in a folder builds on, or None if the folder holds a whole model."""
    has_all_weights = any(folder.glob("model*.safetensors")) or any(folder.glob("pytorch_model*.bin"))
    if has_all_weights or not (folder / _ADAPTER_CONFIG).is_file():
        return None
    try:
        config = json.loads((folder / _ADAPTER_CONFIG).read_bytes())
        name = locate_model(config["base_model_name_or_path"], folder)
        return Model(name=name, revision=config.get("revision"), dialect="compact")
    except (ValueError, LookupError, TypeError, ConfigError) as error:
        message = f"{folder / _ADAPTER_CONFIG} does not lead to a base model ({error})"
        raise ConfigError(f"{message}: correct its base_model_name_or_path") from None


def current_revision(model: Model) -> str:
    """Return the model's commit on the Hugging Face hub, or a hash of the files in its folder."""
    if not is_folder(model.name):
        return _download_config(model).parent.name
    folder, hashes = Path(model.name), {}
    for path in sorted([*folder.iterdir(), *folder.glob("additional_chat_templates/*")]):
        if path.suffix in _CONTENT_SUFFIXES:
            with path.open("rb") as file:
                hashes[path.relative_to(folder).as_posix()] = hashlib.file_digest(file, "sha256").hexdigest()
    if (base := adapter_base(folder)) and base.name != model.name:
        hashes["base model"] = current_revision(base)
    return digest(hashes)[:40]


def download_model(model: Model, *, weights: bool = True) -> Path:
    """Return the folder that holds the model at its revision, after downloading it if necessary.

    Without `weights`, only the config and the tokenizer are fetched. Raises InfrastructureFault if the download fails.
    """
    if is_folder(model.name):
        return Path(model.name)
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    # Only a request for one file tells a gated model from a missing one. It also names the commit that
    # `current_revision` reports, which the listing of a mirror may disagree with.
    revision = model.revision if weights and model.revision else _download_config(model).parent.name

    def download(patterns: list[str]) -> Path:
        shows_progress = weights and sys.stderr.isatty()
        with _explaining_hub_errors(model), contextlib.nullcontext() if shows_progress else disable_progress_bars():
            return Path(snapshot_download(model.name, revision=revision, allow_patterns=patterns))

    if not weights:
        return download(_SMALL_FILES)
    folder = download([*_SMALL_FILES, "*.safetensors"])
    return folder if any(folder.glob("*.safetensors")) else download(_OLDER_WEIGHTS)


def _download_config(model: Model) -> Path:
    from huggingface_hub import errors, hf_hub_download

    with _explaining_hub_errors(model):
        for name in (_CONFIG, _ADAPTER_CONFIG):
            with contextlib.suppress(errors.RemoteEntryNotFoundError):
                return Path(hf_hub_download(model.name, name, revision=model.revision))
    raise InfrastructureFault(
        f"the model {model.name} has no {_CONFIG}, so transformers cannot load it. "
        "If it is a quantised GGUF copy, use the original model"
    )


@contextlib.contextmanager
def _explaining_hub_errors(model: Model) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError as error:
        advice = f"Accept its licence on its page on Hugging Face, and then {_LOG_IN}"
        raise InfrastructureFault(f"the model {model.name} is gated. {advice}") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        advice = f"Check the spelling of owner/name, or start a folder's path with ./. If it is private, {_LOG_IN}"
        raise InfrastructureFault(f"the model {model.name} was not found on Hugging Face. {advice}") from error
    except errors.RevisionNotFoundError as error:
        raise InfrastructureFault(f"the model {model.name} has no revision {model.revision}: check it") from error
    except Exception as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        advice = f"Check the name and the network. If the model is gated or private, {_LOG_IN}"
        raise InfrastructureFault(f"could not download {model.name} from Hugging Face: {cause} {advice}") from error
