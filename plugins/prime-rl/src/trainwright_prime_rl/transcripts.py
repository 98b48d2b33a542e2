"""Tokenises conversations. Supervised training and the evaluator share this, so that they show the same tokens."""

import functools
from collections.abc import Callable
from pathlib import Path

from trainwright import Model, Transcript
from trainwright_models import load_tokenizer
from trainwright_prime_rl.checkpoints import read_json


def transcript_factory(weights: Path) -> Callable[[], Transcript]:
    """Load a model's tokenizer, and return a function that makes an empty transcript."""
    tokenizer = load_tokenizer(Model(name=str(weights.absolute()), dialect="compact"))
    generation_config = read_json(weights / "generation_config.json") or read_json(weights / "config.json")
    return functools.partial(Transcript, tokenizer, generation_config.get("eos_token_id"))
