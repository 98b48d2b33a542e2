"""Settings from defaults, the config file, `.env`, the environment and the command line, in that order."""

import copy
import difflib
import io
import os
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from dotenv.parser import parse_stream

from trainwright.errors import ConfigError
from trainwright.inputs.tables import Key, flatten, validate
from trainwright.inputs.text import read_table, read_text
from trainwright.settings.schema import DATA_FILES, PLUGIN_TABLES, TASK_FILES, Settings, source_of

CONFIG_FILE = "trainwright.toml"
PREFIX = "TRAINWRIGHT_"

Assignment = tuple[Key, Any, str]
"""A key, its value, and where that came from."""


def load_settings(config: Path | str | None = None, overrides: Sequence[str] = ()) -> Settings:
    """Read the settings as the command line does. `overrides` are `key=value`, as for `--set`.

    Other variables in `.env`, such as API keys, are added to the process's environment.
    """
    return merge(read_layers(config, overrides))


def read_layers(config: Path | str | None, overrides: Sequence[str]) -> list[list[Assignment]]:
    path = Path(config or CONFIG_FILE).expanduser()
    dotenv = _read_dotenv(Path(".env"))
    layers = [
        list(_from_file(path)) if config or path.exists() else [],
        list(_from_variables(dotenv, ".env: ")),
        list(_from_variables(os.environ, "")),
        [_from_override(text) for text in overrides],
    ]
    for name, value in dotenv.items():
        if not name.startswith(PREFIX):
            os.environ.setdefault(name, value)
    return layers


def merge(layers: Iterable[Sequence[Assignment]]) -> Settings:
    table: dict[str, Any] = {}
    sources: dict[Key, str] = {}
    for layer in layers:
        for key, value, _ in layer:
            if len(key) == 2 and key[0] in PLUGIN_TABLES and key[1] == "type":
                _drop_other_plugins_keys(table, sources, key[0], value)
        for key, value, source in layer:
            place = table
            for name in key[:-1]:
                if not isinstance(place.get(name), dict):
                    place[name] = {}
                place = place[name]
            if value == {} and isinstance(place.get(key[-1]), dict):
                continue  # A header with nothing under it takes nothing away.
            place[key[-1]] = copy.deepcopy(value)
            sources.pop(key, None)
            sources[key] = source
    empty = {key for key, value in flatten(table) if value == {}}
    settings = validate(Settings, table, lambda key: source_of(key, sources))
    settings._sources.update({key: source for key, source in sources.items() if key not in empty})
    return settings


def _drop_other_plugins_keys(table: dict[str, Any], sources: dict[Key, str], name: str, chosen: object) -> None:
    """`--provider local` must not inherit the keys that the file has for another provider."""
    earlier = table.get(name)
    if not isinstance(earlier, dict):
        return
    implied = "openai" if name == "agent" and "model" in earlier else chosen
    if earlier.get("type", implied) != chosen:
        shared = type(Settings.model_fields[name].default).model_fields
        table[name] = {key: value for key, value in earlier.items() if key in shared}
        for key in [key for key in sources if key[0] == name and key[1:2] and key[1] not in shared]:
            del sources[key]


def _from_file(path: Path) -> Iterator[Assignment]:
    def beside(value: Any, key: Key) -> Any:
        if isinstance(value, list):
            return [beside(part, key) for part in value]
        is_path = isinstance(value, str) and (key == ("home",) or value.lower().endswith(TASK_FILES + DATA_FILES))
        return str(path.parent / Path(value).expanduser()) if is_path else value

    for key, value in flatten(read_table(path)):
        has_paths = key in (("home",), ("task",), ("outer", "tasks"), ("outer", "held_out"))
        yield key, beside(value, key) if has_paths else value, str(path)


def _read_dotenv(path: Path) -> dict[str, str]:
    if not path.is_file():
        return {}
    variables = {}
    for binding in parse_stream(io.StringIO(read_text(path))):
        if binding.error or (binding.key and (binding.value is None or "=" in binding.key)):
            # The line is not quoted, since it may hold a secret.
            blank = len(binding.original.string) - len(binding.original.string.lstrip("\n"))
            raise ConfigError(f"{path}: line {binding.original.line + blank} is not NAME=value")
        if binding.key and binding.value is not None:
            variables[binding.key] = binding.value
    return variables


def _from_variables(variables: Mapping[str, str], origin: str) -> Iterator[Assignment]:
    for name, text in sorted(variables.items()):
        key = tuple(name.upper().removeprefix(PREFIX).lower().split("__"))
        if not name.upper().startswith(PREFIX) or not text:
            continue
        # The prefix may be shared with a user's own scripts, but a near miss is a typing error.
        meant = key[0].partition("_")[0] in Settings.model_fields or len(key) > 1
        if meant or difflib.get_close_matches(key[0], Settings.model_fields, cutoff=0.75):
            yield key, _value(text), f"{origin}{name}"


def _from_override(text: str) -> Assignment:
    name, equals, value = text.partition("=")
    if not equals or not name.strip():
        raise ConfigError(f"--set takes key=value, such as budget.total_usd=5, not {text!r}")
    return tuple(name.strip().split(".")), _value(value), "--set"


def _value(text: str) -> Any:
    """Lists, tables and quoted text are TOML. The rest stays text until the key's own type converts it."""
    text = text.strip()
    if text.startswith(("[", "{", '"', "'")) or text in ("true", "false"):
        try:
            return tomllib.loads(f"value = {text}")["value"]
        except (ValueError, RecursionError):
            pass
    return text
