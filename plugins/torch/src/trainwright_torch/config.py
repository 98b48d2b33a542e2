"""This plugin's config tables. Importing them loads no torch."""

from typing import Literal

from pydantic import Field

from trainwright import Model, Profile, Table


class Runtime(Table):
    device: Literal["auto", "cuda", "mps", "cpu"] = "auto"
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"


class OuterConfig(Runtime):
    model: str = Field(default="HuggingFaceTB/SmolLM2-135M-Instruct", min_length=1)
    groups: int = Field(default=1, ge=1, le=256)
    group_size: int = Field(default=4, ge=2, le=256)
    learning_rate: float = Field(default=2e-4, gt=0, le=1)
    temperature: float = Field(default=1.0, gt=0, le=10)
    lora_rank: int = Field(default=8, ge=1, le=1024)
    max_tokens: int = Field(default=48, ge=1)
    max_turns: int = Field(default=8, ge=1)
    context_tokens: int = Field(default=2048, ge=32)
    brief: bool = True
    warm_start_steps: int = Field(default=30, ge=0)
    warm_start_batch: int = Field(default=4, ge=1, le=256)
    warm_start_learning_rate: float = Field(default=1e-3, gt=0, le=1)

    def profile(self, model: Model) -> Profile:
        return Profile(
            name="local",
            model=model.name,
            dialect=model.dialect,
            brief=self.brief,
            workspace="starter" if self.brief else "blank",
            max_turns=self.max_turns,
        )
