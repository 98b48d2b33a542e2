"""The task file's [options]."""

from typing import Any, Literal

from pydantic import Field, field_validator

from trainwright import Table

BUILT_IN = ("exact", "numeric", "choice")


class Found(Table):
    """What a job's machine needs of the user's files."""

    sha256: str
    example: dict[str, Any]
    choices: tuple[str, ...] = ()
    source: str = ""


class Reading(Table):
    """All that decides which items a file gives."""

    file: str = Field(min_length=1)
    prompt: tuple[str, ...] = Field(default=("prompt",), min_length=1)
    answer: str = "answer"
    group_by: str | None = None
    keep: tuple[str, ...] = ()
    grader: str = "exact"
    choices: tuple[str, ...] = ()
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None
    quoted: bool = True
    train_rows: int = Field(default=20_000, ge=8, le=200_000)

    @field_validator("prompt", "keep", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value


class DatasetConfig(Reading):
    code: str | None = None
    tools: tuple[str, ...] = ()
    tolerance: float = Field(default=0, ge=0)
    system_prompt: str | None = Field(default=None, max_length=4000)
    found: Found | None = None
    """Filled in when the task is loaded."""

    def reading(self) -> Reading:
        return Reading(**self.model_dump(include=set(Reading.model_fields)))
