"""Merges the settings from the config file, `.env`, the environment and the command line. Later sources win."""

import copy
import difflib
import glob
import io
import os
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from dotenv.parser import parse_stream

from trainwright import defaults
from trainwright.config.schema import DATA_FILE_SUFFIXES, PLUGIN_TABLES, TASK_FILE_SUFFIXES, Settings
from trainwright.errors import ConfigError
from trainwright.inputs.tables import Key, flatten
from trainwright.inputs.text import read_table, read_text

CONFIG_FILE = "trainwright.toml"
VARIABLE_PREFIX = "TRAINWRIGHT_"
_KEYS_WITH_PATHS = (("home",), ("task",), ("outer", "tasks"), ("outer", "held_out"))

Assignment = tuple[Key, Any, str]
"""A key, its value, and the file, variable or flag that the value came from."""


def load_settings(config: Path | str | None = None, overrides: Sequence[str] = ()) -> Settings:
    """Read the settings as the command line does. Each of `overrides` is `key=value`, as for `--set`.

    The other variables in `.env`, such as API keys, are added to the process's environment. Raises ConfigError.
    """
    return merge_layers(read_layers(config, overrides))


def read_layers(config: Path | str | None, overrides: Sequence[str]) -> list[list[Assignment]]:
    """Return the assignments of each source, starting with the source of the lowest priority."""
    path = Path(config or CONFIG_FILE).expanduser()
    dotenv = _read_dotenv(Path(".env"))
    layers = [
        list(_from_file(path)) if config or path.exists() else [],
        list(_from_variables(dotenv, ".env: ")),
        list(_from_variables(os.environ, "")),
        [_from_override(text) for text in overrides],
    ]
    for name, value in dotenv.items():
        if not name.startswith(VARIABLE_PREFIX):
            os.environ.setdefault(name, value)
    return layers


def merge_layers(layers: Iterable[Sequence[Assignment]]) -> Settings:
    """Apply the layers in order and validate the result."""
    table: dict[str, Any] = {}
    sources: dict[Key, str] = {}
    for layer in layers:
        for key, value, _ in layer:
            if len(key) == 2 and key[0] in PLUGIN_TABLES and key[1] == "type":
                _drop_config_of_replaced_plugin(table, sources, key[0], value)
        for key, value, source in layer:
            parent = _nested_table(table, key[:-1])
            if value == {} and isinstance(parent.get(key[-1]), dict):
                continue  # A table header with no keys under it must not erase the earlier keys.
            parent[key[-1]] = copy.deepcopy(value)
            sources.pop(key, None)  # The order of `sources` records which key was set last.
            sources[key] = source
    return Settings.from_table(table, sources)


def dropped_weights_warning(layers: Sequence[Sequence[Assignment]], settings: Settings) -> str | None:
    """Return a warning if a flag or a variable that sets one weight has thereby dropped the default weights."""
    assignments = [(key, source) for layer in layers for key, _, source in layer if key[:2] == ("reward", "weights")]
    if not assignments or any(len(key) == 2 for key, _ in assignments):  # A whole table is meant to replace them.
        return None
    if not all(source == "--set" or VARIABLE_PREFIX in source.upper() for _, source in assignments):
        return None
    weights = settings.reward.weights
    if not (dropped := [name for name in defaults.REWARD_WEIGHTS if name not in weights]):
        return None
    reward = " + ".join(f"{weight:g} x {name}" for name, weight in weights.items())
    return (
        f"setting a weight replaces all the default weights, so the reward no longer has {' or '.join(dropped)}. "
        f"The reward in force is {reward}"
    )


def _nested_table(table: dict[str, Any], key: Key) -> dict[str, Any]:
    for name in key:
        if not isinstance(table.get(name), dict):
            table[name] = {}
        table = table[name]
    return table


def _drop_config_of_replaced_plugin(table: dict[str, Any], sources: dict[Key, str], name: str, chosen: object) -> None:
    """Keep `--provider local` from inheriting the keys that the config file has for another provider."""
    earlier = table.get(name)
    if not isinstance(earlier, dict):
        return
    implied = defaults.ENDPOINT_AGENT if name == "agent" and "model" in earlier else chosen
    if earlier.get("type", implied) == chosen:
        return
    common_keys = type(Settings.model_fields[name].default).model_fields
    table[name] = {key: value for key, value in earlier.items() if key in common_keys}
    for key in list(sources):
        if key[0] == name and len(key) > 1 and key[1] not in common_keys:
            del sources[key]


def _from_file(path: Path) -> Iterator[Assignment]:
    for key, value in flatten(read_table(path)):
        if key in _KEYS_WITH_PATHS and isinstance(value, list):
            value = [match for entry in value for match in _expand_pattern(entry, key, path)]
        if key in _KEYS_WITH_PATHS:
            value = _resolve_paths(value, key, path.parent)
        yield key, value, str(path)


def _expand_pattern(entry: Any, key: Key, config: Path) -> list[Any]:
    """Return the files that an entry with `*` matches, relative to the config file. Any other entry stays as it is."""
    if not isinstance(entry, str) or "*" not in entry:
        return [entry]
    if matches := sorted(glob.glob(os.path.expanduser(entry), root_dir=config.parent)):
        return matches
    raise ConfigError(f"{config}: {'.'.join(key)}: no file matches {entry}")


def _resolve_paths(value: Any, key: Key, folder: Path) -> Any:
    """Make the paths in a config file relative to that file's folder."""
    if isinstance(value, list):
        return [_resolve_paths(part, key, folder) for part in value]
    if not isinstance(value, str):
        return value
    if key == ("home",) or value.lower().endswith(TASK_FILE_SUFFIXES + DATA_FILE_SUFFIXES):
        return str(folder / Path(value).expanduser())
    return value


def _read_dotenv(path: Path) -> dict[str, str]:
    if not path.is_file():
        return {}
    variables = {}
    for binding in parse_stream(io.StringIO(read_text(path))):
        if binding.error or (binding.key and (binding.value is None or "=" in binding.key)):
            # The message does not quote the line, because the line may hold a secret.
            blank_lines = len(binding.original.string) - len(binding.original.string.lstrip("\n"))
            raise ConfigError(f"{path}: line {binding.original.line + blank_lines} is not NAME=value")
        if binding.key and binding.value is not None:
            variables[binding.key] = binding.value
    return variables


def _from_variables(variables: Mapping[str, str], origin: str) -> Iterator[Assignment]:
    for name, text in sorted(variables.items()):
        if not name.upper().startswith(VARIABLE_PREFIX) or not text:
            continue
        key = tuple(name.upper().removeprefix(VARIABLE_PREFIX).lower().split("__"))
        if _resembles_a_setting(key):
            yield key, _parse_value(text), f"{origin}{name}"


def _resembles_a_setting(key: Key) -> bool:
    """Tell a misspelt setting, which must be reported, from a variable of the user's own that shares our prefix."""
    if len(key) > 1 or key[0].partition("_")[0] in Settings.model_fields:
        return True
    return bool(difflib.get_close_matches(key[0], Settings.model_fields, cutoff=0.75))


def _from_override(text: str) -> Assignment:
    name, equals, value = text.partition("=")
    if not equals or not name.strip():
        raise ConfigError(f"--set takes key=value, such as budget.total_usd=5, not {text!r}")
    return tuple(name.strip().split(".")), _parse_value(value), "--set"


def _parse_value(text: str) -> Any:
    """Parse lists, tables, booleans and quoted text as TOML. Other text is left for the key's own type to convert."""
    text = text.strip()
    if text.startswith(("[", "{", '"', "'")) or text in ("true", "false"):
        try:
            return tomllib.loads(f"value = {text}")["value"]
        except (ValueError, RecursionError):
            pass
    return text
