"""Loads and checks Hugging Face models. Importing this package imports neither transformers nor torch."""

from collections.abc import Sequence

from trainwright import CallFormat, ConfigError, Model, Register, get_logger, hookimpl
from trainwright_models.call_format import find_call_format, offers_tools
from trainwright_models.checks import ModelReport, check_model, checked
from trainwright_models.command import check_model_command
from trainwright_models.files import load_config, load_template, load_tokenizer, mentions_tools, network_folder
from trainwright_models.size import ModelSize, model_size
from trainwright_models.weights import CONVERTED_WEIGHTS, load_network

__all__ = [
    "CONVERTED_WEIGHTS",
    "ModelReport",
    "ModelSize",
    "check_model",
    "checked",
    "load_config",
    "load_network",
    "load_template",
    "load_tokenizer",
    "model_size",
    "network_folder",
]

log = get_logger("models")


@hookimpl
def register_commands(register: Register) -> None:
    register(check_model_command)


@hookimpl
def choose_dialect(model: Model, call_formats: Sequence[CallFormat]) -> str:
    try:
        template = load_template(model)
    except ConfigError:
        # An evaluator that needs transformers will refuse this model, but another evaluator may be able to run it.
        return "native" if mentions_tools(model) else "compact"
    if find_call_format(template, call_formats):
        return "native"
    if offers_tools(template):
        cause = "no installed call format can read back the tool calls that its chat template writes"
        log.warning(f"{model.name} gets the compact dialect", cause=cause)
    return "compact"
