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
    """The file of rows to train on. The splits that have no file of their own also come from it."""
    test_file: str | None = Field(default=None, min_length=1)
    """A file whose rows are the whole test split."""
    dev_file: str | None = Field(default=None, min_length=1)
    """A file whose rows are the dev split."""
    prompt: tuple[str, ...] = Field(default=("prompt",), min_length=1)
    """The column that holds the prompt. If this is a list, each of its columns becomes a `name: value` line."""
    answer: str = "answer"
    """The column that holds the answer."""
    group_by: str | None = None
    """A column of `file`, such as a customer or a document. Rows with the same value stay in the same split."""
    keep: tuple[str, ...] = ()
    """More columns, which `code` can read from `task["row"]`."""
    grader: str = "exact"
    """A built-in grader, or the name of a function in `code`. By default, it is inferred from the answers."""
    choices: tuple[str, ...] = Field(default=(), max_length=MAX_CHOICES)
    """The labels of the grader `choice`.

    By default, they are the answers in `file`. A row of `file` that has another label is refused.
    """
    decimal: Literal[".", ","] | None = None
    """The decimal mark of numeric answers. By default it is inferred from the file."""
    encoding: str | None = None
    """The file's encoding, such as `cp1251`. By default, UTF-8, UTF-16, UTF-32 and Windows-1252 are detected."""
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
    """A Python file that defines your own grader or tools."""
    tools: tuple[str, ...] = ()
    """The names of the functions in `code` that the model may call."""
    tolerance: float = Field(default=0, ge=0)
    """How far a reply may be from the answer under the grader `numeric`."""
    system_prompt: str | None = Field(default=None, max_length=4000)
    """The small model's system prompt.

    The default depends on the grader. The listed labels, and the instruction for worked answers, are added to it.
    """
    list_choices: bool | None = None
    """Whether the system prompt lists the labels.

    By default, it does if there are up to 20 labels, or if the task does not allow `sft`.
    """
    found: DatasetInfo | None = None
    """`Dataset.settle` fills this in when the task is loaded."""

    def read_options(self) -> ReadOptions:
        return ReadOptions(**self.model_dump(include=set(ReadOptions.model_fields)))

    # This alias keeps code written for version 0.1.0 working.
    reading = read_options
