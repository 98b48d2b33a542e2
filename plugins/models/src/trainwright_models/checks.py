"""Checks that a base model can be trained and scored correctly."""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from trainwright import CallFormat, ChatTemplate, ConfigError, Model, get_logger
from trainwright_models.call_format import find_call_format, offers_tools
from trainwright_models.files import load_config, load_template
from trainwright_models.weights import load_network

log = get_logger("models")


@dataclass
class ModelReport:
    """What `check_model` found. The model can be used if there are no `problems`."""

    problems: list[str] = field(default_factory=list)
    fixes: dict[str, str] = field(default_factory=dict)
    """The name of each correction that is made whenever the model is used, with a sentence that describes it."""
    notes: list[str] = field(default_factory=list)
    architecture: str | None = None
    call_format: str | None = None
    """The format that reads the calls of the model's template. Without one, the model needs the compact dialect."""


def check_model(model: Model, call_formats: Sequence[CallFormat]) -> ModelReport:
    """Load a model and report on it. Raises InfrastructureFault if a download fails."""
    report = ModelReport()
    try:
        report.architecture = load_config(model).model_type
        template = load_template(model)
        _check_template(template, call_formats, report)
        _check_weights(model, template, report)
    except ConfigError as problem:
        report.problems.append(str(problem))
    return report


def checked(model: Model, call_formats: Sequence[CallFormat]) -> Model:
    """Return the model with its call format and fixes, and log those. Raises ConfigError if it has a problem."""
    report = check_model(model, call_formats)
    if report.problems:
        raise ConfigError(" ".join(report.problems))
    if report.fixes:
        log.warning(f"{model.name} is used with corrections", cause=" ".join(report.fixes.values()))
    found: dict[str, object] = {"fixes": tuple(sorted(report.fixes))}
    if model.dialect == "native" and "call_format" not in model.model_dump():
        if report.call_format:
            found["call_format"] = report.call_format
        else:
            cause = 'no installed call format matches its chat template. If it makes no calls, set dialect = "compact"'
            log.warning(f"the calls of {model.name} are read as {model.call_format}", cause=cause)
    return model.model_copy(update=found)


def _check_template(template: ChatTemplate, call_formats: Sequence[CallFormat], report: ModelReport) -> None:
    report.fixes |= template.fixes
    if call_format := find_call_format(template, call_formats):
        report.call_format = call_format.name
    elif offers_tools(template):
        report.notes.append("No installed call format reads its template's calls, so it gets the compact dialect.")


def _check_weights(model: Model, template: ChatTemplate, report: ModelReport) -> None:
    if not (importlib.util.find_spec("torch") and importlib.util.find_spec("peft")):
        report.notes.append("Its weights were not checked. That needs: pip install 'trainwright-models[weights]'")
        return
    network, fixes = load_network(model, dtype="auto")  # Weights of their saved type are mapped, and not copied.
    report.fixes |= fixes
    _check_vocabulary(model, template, network)
    for name, weight in network.named_parameters():
        if not weight.detach().isfinite().all():
            raise ConfigError(f"the weight {name} of {model.name} is NaN or infinite: use an earlier checkpoint")


def _check_vocabulary(model: Model, template: ChatTemplate, network: Any) -> None:
    tokenizer, rows = template.tokenizer, len(network.get_input_embeddings().weight)
    template_source = "".join(template.sources.values())
    added = set(tokenizer.get_added_vocab())
    # A published tokenizer may have a spare marker, such as one for images, that no text of ours will contain.
    for token, number in sorted(tokenizer.get_vocab().items(), key=lambda entry: entry[1]):
        is_spare = token in added and token.startswith("<") and token not in template_source
        if number >= rows and (not is_spare or token in (tokenizer.eos_token, tokenizer.bos_token)):
            raise ConfigError(
                f"the tokenizer of {model.name} does not fit its embeddings: the token {token!r} has the number "
                f"{number}, but there are {rows} embeddings. Use the model's own tokenizer, or resize the embeddings"
            )
    if len(tokenizer) < rows / 2:
        raise ConfigError(
            f"the tokenizer of {model.name} does not fit its embeddings: it has {len(tokenizer)} tokens, but there are "
            f"{rows} embeddings. Use the model's own tokenizer"
        )
