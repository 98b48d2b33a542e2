"""The `openai` agent, which is a model behind any OpenAI-compatible endpoint."""

import asyncio
import contextlib
import json
import os
import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

import tenacity

from trainwright import (
    Agent,
    Check,
    ConfigError,
    Family,
    Message,
    Policy,
    Profile,
    Task,
    Tool,
    Turn,
    charge,
    check_budget,
    get_logger,
    redact,
)
from trainwright_agents.config import EndpointConfig
from trainwright_agents.diagnosis import check_endpoint
from trainwright_agents.replies import (
    EmptyReplyError,
    RejectedRequestError,
    TransientError,
    Usage,
    may_have_been_billed,
    parse_body,
    read_turn,
    read_usage,
    without_broken_unicode,
)
from trainwright_agents.responses_route import REASONING_ITEMS, as_chat_completion, responses_request
from trainwright_agents.setup_faults import ContextWatch, ToolsWatch, check_calls_arrive, check_first_reply

_KEY_VARIABLE_BY_HOST = {"openrouter.ai": "OPENROUTER_API_KEY", "api.openai.com": "OPENAI_API_KEY"}
_ASKS_FOR_RESPONSES = re.compile(r"v1/responses|responses (api|endpoint)", re.IGNORECASE)
_CONNECTION_SETTINGS = (
    "api_key_env",
    "check_context",
    "retries",
    "retry_seconds",
    "timeout_seconds",
    "usd_per_million_input",
    "usd_per_million_output",
)
_MAX_BACKOFF_SECONDS = 60
_MAX_RETRY_AFTER_SECONDS = 300.0
_NO_USAGE = Usage(input_tokens=0, output_tokens=0, usd=None)
_TEMPLATE_TOKENS = 1000
"""More than a chat template adds to a request's own text."""
_FEWEST_OUTPUT_TOKENS = 16
"""The lowest token limit that the Responses route accepts."""
_MIN_SECRET_LENGTH = 8
"""A shorter key is not redacted from responses, because it could match ordinary text."""

log = get_logger("openai")


class OpenAIAgent(Agent):
    """An agent that calls an OpenAI-compatible endpoint."""

    name = "openai"
    Config = EndpointConfig

    def identity(self) -> dict[str, Any]:
        """Leave out the settings that cannot change a reply, so that changing one buys no episode again."""
        return {name: value for name, value in super().identity().items() if name not in _CONNECTION_SETTINGS}

    def policy(self, family: Family, task: Task, seed: int) -> Policy:
        """Return a policy for one episode. Raise ConfigError if the model or a valid API key is missing."""
        config: EndpointConfig = self.config
        if config.model is None:
            raise ConfigError("the openai agent needs a model: pass --model, or set agent.model")
        return EndpointPolicy(config, _read_api_key(config))

    async def diagnose(self) -> Sequence[Check]:
        return [await check_endpoint(self.config, _read_api_key(self.config))] if self.config.model else ()


def _read_api_key(config: EndpointConfig) -> str:
    """Return the endpoint's API key. It may be empty for an unknown host, such as a local server."""
    # The variable depends on the host, so that OpenRouter's key is never sent anywhere else.
    required_variable = config.api_key_env or _KEY_VARIABLE_BY_HOST.get(urlsplit(config.base_url).hostname or "")
    variable = required_variable or "OPENAI_API_KEY"
    key = os.environ.get(variable, "").strip()
    if required_variable and not key:
        raise ConfigError(f"set {variable} in the environment or in .env, or name another endpoint with --base-url")
    if not (key.isascii() and key.isprintable()):
        raise ConfigError(f"{variable} contains characters that an API key cannot have. Copy the key again.")
    return key


class EndpointPolicy:
    """Gets each turn from the endpoint, retries transient errors, and records the cost of every request."""

    def __init__(self, config: EndpointConfig, key: str) -> None:
        self._config = config
        self._key = key
        self._warned_about_cost = False
        self._turns: list[Turn] = []
        self._latest_usage = _NO_USAGE
        self._tools_watch = ToolsWatch()
        self._uses_responses = config.route == "responses"
        host = urlsplit(config.base_url).hostname
        self._token_limit_field = "max_completion_tokens" if host == "api.openai.com" else "max_tokens"
        # The known hosts refuse a prompt that is too long, and their counts can change with the provider behind them.
        self._context_watch = ContextWatch() if config.check_context and host not in _KEY_VARIABLE_BY_HOST else None
        self._is_free = config.usd_per_million_input == config.usd_per_million_output == 0
        has_prices = config.usd_per_million_input is not None
        self.reports_costs = has_prices or {"openrouter.ai": True, "api.openai.com": False}.get(host or "")
        """Whether the cost of each request will be known, or None if that remains to be seen."""
        self.profile = Profile(
            name=OpenAIAgent.name,
            model=config.model,
            dialect=config.dialect,
            brief=config.brief,
            interface=config.interface,
            workspace="starter" if config.brief else "blank",
        )

    def max_cost(self, messages: Sequence[Message], tools: Sequence[Tool]) -> float | None:
        """Return the most that one request can cost at the configured prices, or None if nothing limits that."""
        if self._is_free:
            return 0.0
        if self._config.max_tokens is None:
            return None
        request_bytes = len(json.dumps(self._build_request(messages, tools, None)))  # No token is less than a byte.
        return self._cost_of(Usage(request_bytes + _TEMPLATE_TOKENS, self._config.max_tokens, None, has_counts=True))

    async def act(self, messages: Sequence[Message], tools: Sequence[Tool]) -> Turn:
        """Return the model's next turn. Raise InfrastructureFault on a permanent error or after the last retry."""
        check_calls_arrive(self._turns, messages, tools)
        if tools and self._context_watch and (prompt := self._tools_watch.prompt_to_repeat(messages)):
            await self._check_tools_arrive(prompt)
        if self._config.route == "auto" and any(REASONING_ITEMS in message for message in messages):
            self._uses_responses = True  # A resumed episode had changed to that route.
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(TransientError),
            stop=tenacity.stop_after_attempt(self._config.retries + 1),
            wait=self._retry_delay,
            reraise=True,
        )
        try:
            turn: Turn = await retrying(self._request_turn, messages, tools)
        except EmptyReplyError as error:
            # Every attempt was empty, so the model has stalled. The engine reminds a stalled model to call a tool.
            turn = error.turn
        except RejectedRequestError as error:
            if not self._adapt_to(error.cause):
                raise
            return await self.act(messages, tools)
        if not any(message["role"] == "assistant" for message in messages):
            check_first_reply(turn, self._latest_usage.output_tokens)
        self._tools_watch.record(messages, self._latest_usage.input_tokens)
        self._turns.append(turn)
        return turn

    async def _check_tools_arrive(self, prompt: Sequence[Message]) -> None:
        with contextlib.suppress(TransientError):  # A request that failed shows nothing about the tools.
            await self._send(self._build_request(prompt, (), _FEWEST_OUTPUT_TOKENS))
            self._tools_watch.check(self._latest_usage.input_tokens)

    def _adapt_to(self, complaint: str) -> bool:
        """Change the form of later requests as the endpoint asks. Returns False if it asks for nothing new."""
        if self._config.route == "auto" and not self._uses_responses and _ASKS_FOR_RESPONSES.search(complaint):
            self._uses_responses = True
        elif self._token_limit_field == "max_tokens" and "max_completion_tokens" in complaint:
            self._token_limit_field = "max_completion_tokens"
        else:
            return False
        return True

    def _build_request(
        self, messages: Sequence[Message], tools: Sequence[Tool], max_tokens: int | None
    ) -> dict[str, Any]:
        config = self._config
        messages = without_broken_unicode(messages)  # An episode of an older release may have stored some.
        if self._uses_responses:
            request = responses_request(messages, tools)
        else:
            request = {"messages": messages}
            if tools:
                request["tools"] = [tool.schema() for tool in tools]
        if config.temperature is not None:
            request["temperature"] = config.temperature
        if max_tokens is not None:
            request["max_output_tokens" if self._uses_responses else self._token_limit_field] = max_tokens
        return request | {"model": config.model, "extra_body": config.extra_body}

    def _retry_delay(self, state: tenacity.RetryCallState) -> float:
        """Return the seconds to wait: an exponential backoff, or the endpoint's `Retry-After` if that is longer."""
        backoff = tenacity.wait_random_exponential(multiplier=self._config.retry_seconds, max=_MAX_BACKOFF_SECONDS)
        seconds = backoff(state)
        error = state.outcome.exception() if state.outcome else None
        if isinstance(error, TransientError) and error.retry_after is not None:
            seconds = max(seconds, min(error.retry_after, _MAX_RETRY_AFTER_SECONDS))
        log.warning("retrying", cause=str(error), seconds=round(seconds, 1))
        return seconds

    async def _request_turn(self, messages: Sequence[Message], tools: Sequence[Tool]) -> Turn:
        status, body, retry_after = await self._send(self._build_request(messages, tools, self._config.max_tokens))
        if self._context_watch and status == 200 and "choices" in body:
            self._context_watch.check(messages, self._latest_usage.input_tokens)
        return read_turn(status, body, retry_after)

    async def _send(self, request: dict[str, Any]) -> tuple[int, dict[str, Any], str | None]:
        """Make one request and record its cost. Return the response's status, body and `Retry-After` header."""
        import openai  # This import takes a second, which would slow down `trainwright --help`.

        check_budget()
        config = self._config
        client = openai.AsyncOpenAI(api_key=self._key or "none", base_url=config.base_url, max_retries=0, timeout=None)
        route: Any = client.responses if self._uses_responses else client.chat.completions
        try:
            # The timeout covers the whole request, because an endpoint can keep a connection alive with whitespace.
            async with client, asyncio.timeout(config.timeout_seconds):
                response = (await route.with_raw_response.create(**request)).http_response
        except openai.APIStatusError as error:
            response = error.response
        except TimeoutError:
            charge(0, 0, None)  # The request may have been billed, so its cost is recorded as unknown.
            raise TransientError(
                f"{config.base_url} gave no reply within {config.timeout_seconds:g} s. "
                "If the model is slow, raise agent.timeout_seconds."
            ) from None
        except openai.APIConnectionError as error:
            if not type(error.__cause__).__name__.startswith(("Connect", "Proxy", "Unsupported")):
                charge(0, 0, None)  # The connection broke after the request was sent.
            message = f"cannot reach {config.base_url}: {error.__cause__ or error} (check --base-url and the network)"
            raise TransientError(redact(message, self._key)) from None
        except asyncio.CancelledError:
            charge(0, 0, None)  # A cancelled request may have been billed too.
            raise

        text = response.text
        if len(self._key) >= _MIN_SECRET_LENGTH:
            text = text.replace(self._key, "[secret]")
        body = parse_body(text)
        if self._uses_responses:
            body = as_chat_completion(body)
        usage = read_usage(body)
        self._latest_usage = usage or _NO_USAGE
        if usage is not None or (response.status_code == 200 and "choices" in body):
            self._record_cost(usage)
        elif may_have_been_billed(response.status_code, body):
            charge(0, 0, None)
        return response.status_code, body, response.headers.get("retry-after")

    def _record_cost(self, usage: Usage | None) -> None:
        usage = usage or _NO_USAGE
        usd = self._cost_of(usage)
        if usd is None and not self._warned_about_cost:
            self._warned_about_cost = True
            cause = "the endpoint reports no cost: set agent.usd_per_million_input and agent.usd_per_million_output"
            if not usage.has_counts:
                cause = "the endpoint reports neither a cost nor the counts of tokens"
            log.warning("dollar budgets cannot be enforced", cause=cause)
        charge(usage.input_tokens, usage.output_tokens, usd)

    def _cost_of(self, usage: Usage) -> float | None:
        """Return the cost that the endpoint reported, or else the cost at the configured prices, or else None."""
        if usage.usd is not None:
            return usage.usd
        input_price = self._config.usd_per_million_input
        output_price = self._config.usd_per_million_output
        if input_price is None or output_price is None or not (usage.has_counts or self._is_free):
            return None
        return (usage.input_tokens * input_price + usage.output_tokens * output_price) / 1e6
