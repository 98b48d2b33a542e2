"""Checks an endpoint with requests that cost nothing."""

import contextlib
import difflib
from typing import Any
from urllib.parse import urlsplit

from trainwright import Check, redact
from trainwright_agents.config import EndpointConfig

_NAME = "agent's endpoint"
_TIMEOUT_SECONDS = 30


async def check_endpoint(config: EndpointConfig, key: str) -> Check:
    """Check that the endpoint answers, accepts the key and lists the model."""
    import openai

    url, model = config.base_url, str(config.model)
    client = openai.AsyncOpenAI(api_key=key or "none", base_url=url, max_retries=1, timeout=_TIMEOUT_SECONDS)
    listed: dict[str, Any] = {}
    try:
        async with client:
            if urlsplit(url).hostname == "openrouter.ai":  # It lists its models to anyone.
                await client.get("/key", cast_to=object)
            reply = (await client.models.with_raw_response.list()).http_response
            with contextlib.suppress(ValueError, LookupError, TypeError):
                listed = {entry["id"].removeprefix("models/"): entry for entry in reply.json()["data"]}
    except (openai.AuthenticationError, openai.PermissionDeniedError):
        return Check(_NAME, False, f"{url} refuses the key: check it, and agent.api_key_env")
    except openai.APIStatusError as error:
        if error.status_code not in (404, 405, 501):
            return Check(_NAME, False, f"{url} answered {error.status_code}: check agent.base_url, or try again later")
    except openai.APIConnectionError as error:
        return Check(_NAME, False, redact(f"cannot reach {url}: {error.__cause__ or error}. Check agent.base_url", key))
    if not listed:
        return Check(_NAME, True, f"{url} answers, but lists no models, so {model} could not be checked")
    # Ollama adds a tag to a name, and OpenRouter accepts one that it does not list.
    entry = listed.get(model) or listed.get(f"{model}:latest") or listed.get(model.partition(":")[0])
    if entry is None:
        closest = ", ".join(difflib.get_close_matches(model, listed, cutoff=0))
        return Check(
            _NAME, False, f"{url} does not list {model}: set agent.model to one that it has, such as {closest}"
        )
    if config.dialect == "native" and "tools" not in (entry.get("supported_parameters") or ["tools"]):
        return Check(_NAME, False, f'{model} cannot call tools: choose another, or set agent.dialect = "compact"')
    return Check(_NAME, True, f"{url} serves {model}")
