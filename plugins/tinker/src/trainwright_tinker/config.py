"""The settings of the `tinker` outer trainer."""

import os
from typing import Literal
from urllib.parse import urlsplit

from pydantic import Field, field_validator

from trainwright import Profile, Table


class Prices(Table):
    """Prices in dollars per million tokens."""

    prefill: float = Field(ge=0)
    """The price of prompt tokens."""
    sample: float = Field(ge=0)
    """The price of sampled tokens."""
    train: float = Field(ge=0)
    """The price of the tokens in an update."""
    cached_prefill: float | None = Field(default=None, ge=0)
    """The price of prompt tokens that hit Tinker's prefix cache. The default is `prefill`."""

    def turn_cost(self, prompt_tokens: int, cached_tokens: int, sampled_tokens: int) -> float:
        """Return the cost of one turn in dollars. `prompt_tokens` includes `cached_tokens`."""
        cached_price = self.prefill if self.cached_prefill is None else self.cached_prefill
        uncached_tokens = prompt_tokens - cached_tokens
        return (uncached_tokens * self.prefill + cached_tokens * cached_price + sampled_tokens * self.sample) / 1e6

    def update_cost(self, tokens: int) -> float:
        """Return the cost in dollars of training on this many tokens."""
        return tokens * self.train / 1e6


class TinkerConfig(Table):
    """This plugin's keys of [outer].

    The default model, rank, learning rate, batch size, loss and staleness limit are those of ai-trains-ai.
    """

    model: str = Field(default="Qwen/Qwen3.6-35B-A3B", min_length=1)
    """Tinker's name for the agent's base model."""
    renderer: str | None = Field(default=None, min_length=1)
    """One of the cookbook's qwen3 renderers, such as `qwen3_5_disable_thinking`.

    The default is the one that the cookbook recommends for the model.
    """
    lora_rank: int = Field(default=8, ge=1, le=1024)
    """The rank of the agent's LoRA adapter."""
    learning_rate: float = Field(default=4e-5, gt=0, le=1)
    """The learning rate of each update."""
    groups: int = Field(default=5, ge=1, le=256)
    """The number of groups in each step's batch."""
    group_size: int = Field(default=8, ge=2, le=256)
    """The number of episodes in each group. They share a task and a seed."""
    loss: Literal["importance_sampling", "ppo"] = "importance_sampling"
    """The loss function of each update."""
    max_steps_off_policy: int = Field(default=2, ge=0, le=32)
    """The staleness limit: the most updates between sampling a group and training on it. 0 is synchronous."""
    past_limit: Literal["cut", "wait", "train"] = "cut"
    """What to do when a slow group would pass that limit: cancel its unfinished episodes, wait, or train on it late."""
    max_tokens: int = Field(default=8192, ge=1)
    """The most tokens in one reply, including its thinking."""
    context_tokens: int = Field(default=65_536, ge=32)
    """The token limit of a whole conversation."""
    brief: bool = False
    """Whether the agent gets a prompt of a few lines and a starter job, instead of the full instructions."""
    base_url: str | None = None
    """A Tinker-compatible server.

    The default is `TINKER_BASE_URL` if that is set, and otherwise hosted Tinker. For any other server, set the prices
    too.
    """
    usd_per_million: Prices | None = None
    """Prices to use instead of Tinker's published list."""
    storage_usd_per_gb_month: float | None = Field(default=None, ge=0)
    """The price of keeping checkpoints. The default is 0.10 on hosted Tinker, and 0 on any other server."""
    timeout_seconds: float = Field(default=1200, gt=0)
    """How long one reply, or one update together with its checkpoint, may take."""
    retries: int = Field(default=3, ge=0, le=100)
    """How often a call that timed out is made again."""

    @field_validator("base_url")
    @classmethod
    def _check_base_url(cls, url: str | None) -> str | None:
        if url is None:
            return None
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.username:
            raise ValueError("should be a URL like http://localhost:8000, with no password.")
        return url

    @property
    def is_hosted(self) -> bool:
        """Whether the server is Tinker's own."""
        return not (self.base_url or os.environ.get("TINKER_BASE_URL"))

    @property
    def storage_price(self) -> float:
        """The dollars that a gigabyte of checkpoints costs in a month."""
        if self.storage_usd_per_gb_month is None:
            return 0.10 if self.is_hosted else 0.0
        return self.storage_usd_per_gb_month

    def profile(self) -> Profile:
        """Return the profile that tells the engine how to prompt this agent."""
        workspace: Literal["blank", "starter"] = "starter" if self.brief else "blank"
        return Profile(name="tinker", model=self.model, brief=self.brief, workspace=workspace, ends_when_cut=True)
