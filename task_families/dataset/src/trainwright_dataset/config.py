"""The [options] table of a dataset's task file."""

from typing import Any, Literal

from pydantic import Field, field_validator

from trainwright import Item, Table

BUILT_IN_GRADERS = ("exact", "numeric", "choice")


class DatasetInfo(Table):
    """What a job needs to know about the user's files. It travels with the task, because the files do not."""

    sha256: str
    """The hash of the data file."""
    example: Item
    """The worked example, which is the first train item."""
    choices: tuple[str, ...] = ()
    source: str = ""
    """The text of the user's `code` file."""


class ReadOptions(Table):
    """The options that decide which items a file gives."""

    file: str = Field(min_length=1)
    prompt: tuple[str, ...] = Field(default=("prompt",), min_length=1)
    """The column or columns that make up the prompt."""
    answer: str = "answer"
    """The column that holds the answer."""
    group_by: str | None = None
    """A column whose equal values must stay in one split."""
    keep: tuple[str, ...] = ()
    """More columns to keep in each item, under "row"."""
    grader: str = "exact"
    """A built-in grader, or the name of a function in the user's `code` file."""
    choices: tuple[str, ...] = ()
    decimal: Literal[".", ","] | None = None
    """The decimal mark of numeric answers. By default it is inferred from the file."""
    encoding: str | None = None
    quoted: bool = True
    """Set this to false if the quotation marks in a CSV file are plain text."""
    train_rows: int = Field(default=20_000, ge=8, le=200_000)
    """The most train rows that a job gets."""

    @field_validator("prompt", "keep", mode="before")
    @classmethod
    def _accept_a_single_column(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value


class DatasetConfig(ReadOptions):
    """All options of the `dataset` family."""

    code: str | None = None
    """A Python file that defines the user's grader and tools."""
    tools: tuple[str, ...] = ()
    tolerance: float = Field(default=0, ge=0)
    """How far a numeric reply may be from the answer."""
    system_prompt: str | None = Field(default=None, max_length=4000)
    found: DatasetInfo | None = None
    """`Dataset.settle` fills this in when the task is loaded."""

    def read_options(self) -> ReadOptions:
        return ReadOptions(**self.model_dump(include=set(ReadOptions.model_fields)))

    # This alias keeps code written for version 0.1.0 working.
    reading = read_options
