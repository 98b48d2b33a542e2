"""Finds a model's files, its revision and its dialect, without loading its weights."""

import hashlib
import json
from pathlib import Path

from trainwright.errors import ConfigError, InfrastructureFault
from trainwright.rollout.digest import digest
from trainwright.tasks.task import Model

_TOKENIZER_FILES = ["*.jinja", "*.txt", "*.model", "*.model.v*", "*.tiktoken", "*.spm", "*.bpe", "*.codes", "*.vocab"]
_MODEL_FILES = ["*.json", "*.safetensors", *_TOKENIZER_FILES]
_CONTENT_SUFFIXES = (".safetensors", ".bin", ".json", ".jinja", ".model", ".txt")


def is_folder(name: str) -> bool:
    """Return whether a model's name, as `locate` gives it, is a local folder and not a Hugging Face id."""
    return Path(name).is_absolute()


def locate(name: str, base: Path) -> str:
    """Return a model's name, as an absolute path if it names a folder. A relative path starts from `base`."""
    folder = base / Path(name).expanduser()
    if (folder / "config.json").is_file():
        return str(folder.resolve())
    if name.startswith((".", "/", "~")):
        raise ConfigError(f"the model {name} is not a folder with a config.json")
    return name


def describe(name: str, revision: str | None = None) -> Model:
    """Describe a model that no family lists. Its dialect is native if its chat template mentions tools."""

    def read(file: str) -> str:
        path = Path(name) / file if is_folder(name) else _download(name, file, revision)
        return path.read_text("utf-8") if path and path.is_file() else ""

    # A request for a missing file fails offline and on some mirrors, so the file that always exists is read first.
    template = json.loads(read("tokenizer_config.json") or "{}").get("chat_template") or read("chat_template.jinja")
    if not template:
        raise ConfigError(f"the model {name} has no chat template")
    return Model(name=name, revision=revision, dialect="native" if "tools" in str(template) else "compact")


def current_revision(model: Model) -> str:
    """Return the model's commit on the Hugging Face hub, or a hash of the files in its folder."""
    if is_folder(model.name):
        hashes = {}
        for path in sorted(Path(model.name).iterdir()):
            if path.suffix in _CONTENT_SUFFIXES:
                with path.open("rb") as file:
                    hashes[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
        return digest(hashes)[:40]
    config = _download(model.name, "config.json", model.revision)
    if config is None:
        raise InfrastructureFault(f"the model {model.name} has no config.json")
    return config.parent.name


def download_model(model: Model) -> Path:
    """Return the folder that holds the model at its revision, after downloading it if necessary.

    Raises InfrastructureFault if the download fails.
    """
    if is_folder(model.name):
        return Path(model.name)
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(model.name, revision=model.revision, allow_patterns=_MODEL_FILES))
    except Exception as error:
        raise InfrastructureFault(f"could not download {model.name}: {error}") from error


def _download(name: str, file: str, revision: str | None) -> Path | None:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, file, revision=revision))
    except errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise InfrastructureFault(f"could not get the model {name} from Hugging Face: {cause}") from error
