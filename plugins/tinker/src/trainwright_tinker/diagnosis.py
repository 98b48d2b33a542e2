"""Checks the agent's model and the account on Tinker, with requests that cost nothing."""

import difflib

import tinker
from tinker_cookbook import model_info

from trainwright import Check
from trainwright_tinker.account import check_key
from trainwright_tinker.calls import call_tinker
from trainwright_tinker.chat import load_renderer
from trainwright_tinker.config import TinkerConfig

_TIMEOUT_SECONDS = 30


def check_model_name(config: TinkerConfig) -> None:
    """Raise a TrainwrightError unless the cookbook knows the model, or it has a tokenizer. This needs no key."""
    try:
        model_info.get_recommended_renderer_name(config.model)
    except (LookupError, ValueError):
        load_renderer(config)


async def check_service(config: TinkerConfig) -> Check:
    """Check that Tinker accepts the key, and trains the model at the configured context length."""
    check_key()
    impatient = config.model_copy(
        update={"timeout_seconds": min(_TIMEOUT_SECONDS, config.timeout_seconds), "retries": 0}
    )
    answer = await call_tinker(
        impatient, "list its models", lambda: tinker.RestClient(base_url=config.base_url).get_server_capabilities()
    )
    models = {model.model_name: model for model in answer.supported_models if model.trainable is not False}
    if config.model not in models:
        closest = ", ".join(difflib.get_close_matches(config.model, filter(None, models), cutoff=0))
        return Check("Tinker", False, f"it does not train {config.model}: set outer.model to one such as {closest}")
    if (most := models[config.model].max_context_length) and most < config.context_tokens:
        return Check("Tinker", False, f"{config.model} takes {most} tokens: lower outer.context_tokens to that")
    return Check("Tinker", True, f"it accepts the key, and trains {config.model}")
