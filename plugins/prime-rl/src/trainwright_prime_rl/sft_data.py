"""Writes tokenised demonstrations as a data set for prime-rl's `sft` command.

prime-rl packs samples into rows of a fixed length, and its batch size counts rows. The last sample of each row is
padded so that the row is exactly full, which makes every step train on the demonstrations that the job meant for it.

An exported job carries a copy of this module, so it uses only the standard library.
"""

import json
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

DATA_FOLDER = "data"
BATCHES_FILE = "batches.toml"
"""The part of prime-rl's config that depends on the lengths of the samples."""

_PREFERRED_ROW_TOKENS = 4096


class TokenisedTurn(Protocol):
    """One of the turns that `Transcript.replay` returns."""

    @property
    def prompt_ids(self) -> Sequence[int]: ...

    @property
    def sampled_ids(self) -> Sequence[int]: ...


class Sample(NamedTuple):
    """The tokens of one demonstration."""

    tokens: Sequence[int]
    replies: Sequence[tuple[int, int]]
    """The start and the end of each run of tokens that the model writes. Only those tokens carry loss."""


def sample_of(turns: Sequence[TokenisedTurn], context_tokens: int) -> Sample:
    """Join the turns of one transcript, in which each prompt extends the turn before it.

    Raises ValueError if the result is longer than `context_tokens`.
    """
    tokens = array("I", [*turns[-1].prompt_ids, *turns[-1].sampled_ids])
    if len(tokens) > context_tokens:
        raise ValueError(
            f"a demonstration has {len(tokens)} tokens, and the task's context_tokens is {context_tokens}: "
            "shorten the demonstration, or raise that limit"
        )
    return Sample(tokens, [(len(turn.prompt_ids), len(turn.prompt_ids) + len(turn.sampled_ids)) for turn in turns])


def write_dataset(batches: Sequence[Sequence[Sample]], folder: Path) -> None:
    """Write the data set and BATCHES_FILE to `folder`. `batches` holds equally many samples for each step."""
    # A step gets as few rows as fit the preferred length, because each row is a separate pass through the model.
    for rows_per_step in range(1, len(batches[0]) + 1):
        rows = [batch[index::rows_per_step] for batch in batches for index in range(rows_per_step)]
        row_tokens = max(map(_input_tokens, rows))
        if row_tokens <= _PREFERRED_ROW_TOKENS:
            break
    (folder / DATA_FOLDER).mkdir(exist_ok=True)
    with (folder / DATA_FOLDER / "train.jsonl").open("w", encoding="utf-8") as file:
        for row in rows:
            file.writelines(_json_line(sample, padding=0) for sample in row[:-1])
            file.write(_json_line(row[-1], padding=row_tokens - _input_tokens(row)))
    (folder / BATCHES_FILE).write_text(f"[data]\nbatch_size = {rows_per_step}\nseq_len = {row_tokens}\n")


def _input_tokens(row: Sequence[Sample]) -> int:
    # A sample's last token is only a target, so it takes no place in the row.
    return sum(len(sample.tokens) - 1 for sample in row)


def _json_line(sample: Sample, padding: int) -> str:
    """Return a sample in the form that `TokenRenderer` reads."""
    message = {"role": "assistant", "tokens": list(sample.tokens), "replies": sample.replies, "padding": padding}
    return json.dumps({"messages": [message]}) + "\n"
