"""Writes the data set of a supervised stage to the current folder.

The arguments are the base model's name or folder, and the most tokens that a demonstration may have.
"""

import asyncio
import contextlib
import sys
from pathlib import Path

import transformers

from .portable.carried import CarriedJob
from .portable.transcript import Transcript  # type: ignore[import-not-found]
from .sft_data import sample_of, write_dataset  # type: ignore[import-not-found]


async def main(model: str, context_tokens: int) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    try:
        ends = transformers.GenerationConfig.from_pretrained(model).eos_token_id
    except OSError:
        ends = transformers.AutoConfig.from_pretrained(model).eos_token_id
    batches = []
    with contextlib.closing(CarriedJob(Path(__file__).parent)) as job:
        async for demonstrations in job.demonstrations():
            transcripts = [Transcript(tokenizer, ends).replay(demonstration) for demonstration in demonstrations]
            batches.append([sample_of(turns, context_tokens) for turns in transcripts])
    write_dataset(batches, Path())


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], int(sys.argv[2])))
