"""Tokenises conversations. Supervised training and the evaluator share this, so that they show the same tokens."""

import functools
from collections.abc import Callable
from pathlib import Path

import transformers

from trainwright import Transcript
from trainwright_prime_rl.checkpoints import read_json


def transcript_factory(weights: Path) -> Callable[[], Transcript]:
    """Load a model's tokenizer, and return a function that makes an empty transcript."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(weights)
    generation_config = read_json(weights / "generation_config.json") or read_json(weights / "config.json")
    return functools.partial(Transcript, tokenizer, generation_config.get("eos_token_id"))
