"""The [options] table of a dataset's task file."""

from typing import Any, Literal

from pydantic import Field, field_validator

from trainwright import Item, Table

BUILT_IN_GRADERS = ("exact", "numeric", "choice", "json")
MAX_CHOICES = 10_000
MAX_TRAIN_ROWS = 2_000_000


class DatasetInfo(Table):
    """What a job needs to know about the user's files. It travels with the task, because the files do not."""

    sha256: str
    """The hash of the data file."""
    example: Item
    """The first train item. A task with tools shows it as the worked example."""
    choices: tuple[str, ...] = ()
    source: str = ""
    """The text of the user's `code` file."""
    version: int = 1
    """The version of the family that loaded the task. A task of version 1 keeps its items, prompt and call format."""
    test_sha256: str | None = None
    dev_sha256: str | None = None
    requested_eval_items: int | None = None
    """The task file's own `eval_items`, which sets the size of the held-out splits if there is a test file."""
    worked: bool = False
    """Whether the answers show their working before the final answer."""
    lists_choices: bool = True
    """Whether the system prompt lists the choices."""
    notes: tuple[str, ...] = ()
    """Sentences that tell the user what was inferred."""


class ReadOptions(Table):
    """The options that decide which items a file gives."""

    file: str = Field(min_length=1)
    test_file: str | None = Field(default=None, min_length=1)
    """A file whose rows are the whole test split."""
    dev_file: str | None = Field(default=None, min_length=1)
    """A file whose rows are the dev split."""
    prompt: tuple[str, ...] = Field(default=("prompt",), min_length=1)
    """The column or columns that make up the prompt."""
    answer: str = "answer"
    """The column that holds the answer."""
    group_by: str | None = None
    """A column whose equal values must stay in one split."""
    keep: tuple[str, ...] = ()
    """More columns to keep in each item, under "row"."""
    grader: str = "exact"
    """A built-in grader, or the name of a function in the `code` file. It is inferred if the task file names none."""
    choices: tuple[str, ...] = Field(default=(), max_length=MAX_CHOICES)
    decimal: Literal[".", ","] | None = None
    """The decimal mark of numeric answers. By default it is inferred from the file."""
    encoding: str | None = None
    quoted: bool = True
    """Set this to false if the quotation marks in a CSV file are plain text."""
    train_rows: int | None = Field(default=None, ge=8, le=MAX_TRAIN_ROWS)
    """The most train rows that a job gets. By default it gets them all."""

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
    list_choices: bool | None = None
    """Whether the system prompt lists the choices. By default it does if they are few, or if sft is not allowed."""
    found: DatasetInfo | None = None
    """`Dataset.settle` fills this in when the task is loaded."""

    def read_options(self) -> ReadOptions:
        return ReadOptions(**self.model_dump(include=set(ReadOptions.model_fields)))

    # This alias keeps code written for version 0.1.0 working.
    reading = read_options
