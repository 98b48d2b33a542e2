"""Tests how demonstrations are laid out in prime-rl's rows."""

import json
import tomllib

import pytest

import trainwright as tw
from trainwright_prime_rl.sft_data import Sample, sample_of, write_dataset


@pytest.mark.parametrize(
    "lengths, rows_per_step", [([[5, 9], [3, 3]], 1), ([[3000, 9, 2000], [2, 2, 2]], 3), ([[9000, 4], [4, 4]], 2)]
)
def test_every_row_is_exactly_full_so_no_sample_moves_to_another_step(folder, lengths, rows_per_step):
    write_dataset(
        [[Sample([step] * length, [(1, 2)]) for length in batch] for step, batch in enumerate(lengths)], folder
    )
    data = tomllib.loads((folder / "batches.toml").read_text())["data"]
    assert data["batch_size"] == rows_per_step
    position = 0
    for line in (folder / "data/train.jsonl").read_text().splitlines():
        (message,) = json.loads(line)["messages"]
        row = position // data["seq_len"]
        position += len(message["tokens"]) - 1 + message["padding"]
        assert (position - 1) // data["seq_len"] == row
        assert row // rows_per_step == message["tokens"][0]
    assert position == len(lengths) * rows_per_step * data["seq_len"]


def test_a_demonstration_that_is_too_long_is_refused_and_not_cut():
    with pytest.raises(ValueError, match="has 3 tokens"):
        sample_of([tw.Turn(prompt_ids=(1, 2), sampled_ids=(3,))], context_tokens=2)
