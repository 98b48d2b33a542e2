"""This plugin's keys of [outer]. The model, rank, rate, batch, loss and limit are those of ai-trains-ai."""

from typing import Literal
from urllib.parse import urlsplit

from pydantic import Field, field_validator

from trainwright import Profile, Table


class Prices(Table):
    """Dollars for a million tokens."""

    prefill: float = Field(ge=0)
    sample: float = Field(ge=0)
    train: float = Field(ge=0)
    cached_prefill: float | None = Field(default=None, ge=0)

    def of_turn(self, prompt: int, cached: int, sampled: int) -> float:
        cheaper = self.prefill if self.cached_prefill is None else self.cached_prefill
        return ((prompt - cached) * self.prefill + cached * cheaper + sampled * self.sample) / 1e6

    def of_update(self, tokens: int) -> float:
        return tokens * self.train / 1e6


class TinkerConfig(Table):
    model: str = Field(default="Qwen/Qwen3.6-35B-A3B", min_length=1)
    renderer: str | None = Field(default=None, min_length=1)
    lora_rank: int = Field(default=8, ge=1, le=1024)
    learning_rate: float = Field(default=4e-5, gt=0, le=1)
    groups: int = Field(default=5, ge=1, le=256)
    group_size: int = Field(default=8, ge=2, le=256)
    loss: Literal["importance_sampling", "ppo"] = "importance_sampling"
    max_steps_off_policy: int = Field(default=2, ge=0, le=32)
    past_limit: Literal["cut", "wait", "train"] = "cut"
    max_tokens: int = Field(default=8192, ge=1)
    context_tokens: int = Field(default=65_536, ge=32)
    brief: bool = False
    base_url: str | None = None
    usd_per_million: Prices | None = None

    @field_validator("base_url")
    @classmethod
    def _is_a_plain_url(cls, url: str | None) -> str | None:
        parts = urlsplit(url or "")
        if url is not None and (parts.scheme not in ("http", "https") or not parts.hostname or parts.username):
            raise ValueError("should be like http://localhost:8000, with no password.")
        return url

    def profile(self) -> Profile:
        workspace: Literal["blank", "starter"] = "starter" if self.brief else "blank"
        return Profile(name="tinker", model=self.model, brief=self.brief, workspace=workspace, ends_when_cut=True)
