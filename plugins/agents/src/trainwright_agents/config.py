"""The settings of the `openai` agent."""

from typing import Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, field_validator, model_validator

from trainwright import Table


class EndpointConfig(Table):
    """The keys of [agent] when its type is `openai`."""

    model: str | None = Field(default=None, min_length=1)
    """The endpoint's name for the model."""
    base_url: str = "https://openrouter.ai/api/v1"
    """Any OpenAI-compatible endpoint."""
    api_key_env: str | None = None
    """The environment variable that holds the API key.

    The default is `OPENROUTER_API_KEY` for OpenRouter, and otherwise `OPENAI_API_KEY` if that is set.
    """
    route: Literal["auto", "chat", "responses"] = "auto"
    """The API route. `auto` uses chat completions, and changes to Responses if the endpoint asks for that."""
    temperature: float | None = Field(default=None, ge=0)
    """The sampling temperature. It is sent only if it is set."""
    max_tokens: int | None = Field(default=None, ge=1)
    """The token limit of one reply. It is sent only if it is set."""
    dialect: Literal["native", "compact"] = "native"
    """The format of tool calls. Use `compact` for a model that has no tool calling."""
    brief: bool = False
    """Whether the agent gets a prompt of a few lines and a starter job, instead of the full instructions."""
    interface: Literal["files", "hyperparameters"] = Field(default="files", exclude_if=lambda name: name == "files")
    """With `hyperparameters`, the agent is shown the task's facts and chooses five values, and edits no file."""
    usd_per_million_input: float | None = Field(default=None, ge=0)
    """The price of input tokens, used when a response does not report its cost."""
    usd_per_million_output: float | None = Field(default=None, ge=0)
    """The price of output tokens, used when a response does not report its cost."""
    timeout_seconds: float = Field(default=600, gt=0)
    """The time limit of one whole request."""
    retries: int = Field(default=5, ge=0, le=100)
    """How many times a request is repeated after transient errors, within one turn."""
    retry_seconds: float = Field(default=1.0, ge=0)
    """The first wait before a retry, which doubles up to 60 s. A `Retry-After` header is honoured up to 300 s."""
    check_context: bool = True
    """Whether to stop if the endpoint's token counts show that it silently cuts the conversation or drops the tools."""
    extra_body: dict[str, Any] = {}
    """Extra fields to send in each request."""

    @field_validator("base_url")
    @classmethod
    def _check_base_url(cls, url: str) -> str:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.username or parts.query:
            raise ValueError("should be a URL like http://localhost:8000/v1, with no password or query.")
        return url

    @field_validator("api_key_env")
    @classmethod
    def _check_variable_name(cls, name: str | None) -> str | None:
        if name is not None and not name.isidentifier():
            raise ValueError("should be the name of an environment variable, never the key itself.")
        return name

    @model_validator(mode="after")
    def _check_prices(self) -> Self:
        if (self.usd_per_million_input is None) != (self.usd_per_million_output is None):
            raise ValueError("set both usd_per_million_input and usd_per_million_output, or neither.")
        return self
