"""Sizes the passes through a model from the memory that is free, and shrinks them if memory runs out anyway."""

import contextlib
import gc
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch

_Result = TypeVar("_Result")

_SHARE_OF_FREE_MEMORY = 0.6
_CPU_BYTES = 1_900_000_000
"""On a CPU, the weights and the working memory get this much, or three times the weights. More would gain little."""
_LARGEST_PASS = {"cpu": 768, "mps": 2048, "cuda": 16384}
"""The number of tokens beyond which a pass gets no more efficient."""
_LOGITS_PER_CHUNK = {"cpu": 2**23, "mps": 2**25, "cuda": 2**27}
_SMALLEST_PASS = 16
_CONTAINER_FILES = (
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
)
"""For cgroups v2 and v1: the file with the limit, and the file and the key of the memory that cannot be reclaimed."""


@dataclass
class PassSizes:
    """How many tokens the model works on at once."""

    pass_tokens: int
    """The most tokens in one pass."""
    training_tokens: int
    """The most tokens in the training passes that run at once, which keep their activations in every layer."""
    cached_tokens: int
    """The most tokens whose keys and values a sampler holds."""
    checkpointed_tokens: int
    """The most tokens whose hidden states a sampler saves for training."""
    logit_rows: int
    """The most tokens whose logits exist at once."""

    @classmethod
    def for_network(cls, network: Any) -> "PassSizes":
        """Return the sizes that fit beside a loaded transformers model."""
        device, config = network.device, network.config.get_text_config()
        budget = _SHARE_OF_FREE_MEMORY * free_bytes(device)
        if device.type == "cpu":
            weights = network.get_memory_footprint()
            budget = min(budget, max(_CPU_BYTES, 3 * weights) - weights)
        values = budget / network.dtype.itemsize

        layers, width = config.num_hidden_layers, config.hidden_size
        heads = getattr(config, "num_attention_heads", 1)
        head_dim = getattr(config, "head_dim", None) or width // heads
        keys_and_values = layers * 2 * (getattr(config, "num_key_value_heads", None) or heads) * head_dim
        mlp_width = getattr(config, "intermediate_size", None)
        mlp = layers * (mlp_width if isinstance(mlp_width, int) else 4 * width)
        activations = keys_and_values + layers * (heads * head_dim + 5 * width) + 3 * mlp
        training_tokens = _round_down(values * 0.6 / activations)
        return cls(
            pass_tokens=min(training_tokens, _LARGEST_PASS[device.type]),
            training_tokens=training_tokens,
            # A token's keys and values are in the cache, and once more in the blocks or pages of a round.
            cached_tokens=_round_down(values * 0.5 / keys_and_values),
            checkpointed_tokens=_round_down(budget * 0.5 / ((layers + 1) * width * torch.float32.itemsize)),
            logit_rows=_round_down(min(_LOGITS_PER_CHUNK[device.type], budget / 64) / config.vocab_size),
        )

    def with_checkpoints(self) -> "PassSizes":
        """Return the larger sizes for training passes that keep the activations of only one layer."""
        return replace(self, pass_tokens=3 * self.pass_tokens, training_tokens=6 * self.training_tokens)

    def retrying(self, work: Callable[[], _Result], after_failure: Callable[[], None] = lambda: None) -> _Result:
        """Call `work`. If it runs out of memory, halve every size and call it again, until the sizes are tiny."""
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or self.pass_tokens <= _SMALLEST_PASS:
                    raise
            # The failed attempt's tensors can be freed only here, since the exception's traceback refers to them.
            after_failure()
            gc.collect()
            torch.cuda.empty_cache()
            self.pass_tokens //= 2
            self.training_tokens = self.pass_tokens
            self.cached_tokens //= 2
            self.checkpointed_tokens = 0
            self.logit_rows = max(1, self.logit_rows // 2)
            print(f"ran out of memory: trying again with passes of {self.pass_tokens} tokens", flush=True)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an allocation failed. On a CPU and on MPS, torch raises a plain RuntimeError for that."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return "out of memory" in str(error) or "can't allocate memory" in str(error)


def free_bytes(device: torch.device, cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Return how much more memory this process can use on the device, within its container's limit."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(device.index))
        return min(free + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device)
    free = int(psutil.virtual_memory().available)
    for limit_file, usage_file, key in _CONTAINER_FILES:
        with contextlib.suppress(OSError, ValueError, KeyError):  # The file is absent, or the limit is "max".
            usage = dict(line.split() for line in (cgroup / usage_file).read_text().splitlines())
            free = min(free, int((cgroup / limit_file).read_text()) - int(usage[key]))
    return free


def share_held_by_others(device: torch.device) -> float:
    """Return the share of the device's memory that other processes hold."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        return (total - free - torch.cuda.memory_reserved(device)) / total
    system = psutil.virtual_memory()
    return float((system.total - system.available - psutil.Process().memory_info().rss) / system.total)


def _round_down(count: float) -> int:
    """Keep only three significant bits, so that small changes in free memory do not change how a run rounds."""
    whole = max(int(count), _SMALLEST_PASS)
    dropped_bits = whole.bit_length() - 3
    return whole >> dropped_bits << dropped_bits
