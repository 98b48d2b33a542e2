"""Predicts what an agent costs on Tinker, before the home has measured any of its episodes."""

from trainwright import Range
from trainwright_tinker.config import Prices, TinkerConfig

_TURNS_A_JOB = Range(1, 6, 15)
_TOKENS_A_REPLY = Range(1, 800, 3000)
_CACHED_SHARE = Range(1, 0.5, 0)
"""The share of a prompt that Tinker has cached, in the cheap, the expected and the dear case."""
_TOKENS_A_TOOL_REPLY = 200
_GB_A_CHECKPOINT_A_RANK = Range(0, 0.25, 1)
"""This includes the optimizer's state. The low end is for checkpoints that are deleted at once."""


def episode_usd(config: TinkerConfig, prices: Prices, prompt_tokens: int, jobs: int) -> Range:
    """Return the cost of a short, a typical and a long conversation, each with the update that trains on it."""

    def cost(turns: float, reply_tokens: float, cached_share: float, prompt: int) -> float:
        usd, length = 0.0, min(prompt, config.context_tokens)
        for _ in range(int(turns)):
            reply = min(int(reply_tokens), config.max_tokens, config.context_tokens - length)
            usd += prices.turn_cost(length, int(cached_share * length), reply)
            length += reply + _TOKENS_A_TOOL_REPLY
            if length >= config.context_tokens:
                break
        return usd + prices.update_cost(min(length - _TOKENS_A_TOOL_REPLY, config.context_tokens))

    # The count of a prompt's tokens is itself an estimate.
    return Range(
        cost(_TURNS_A_JOB.low, _TOKENS_A_REPLY.low, _CACHED_SHARE.low, prompt_tokens // 4),
        cost(jobs * _TURNS_A_JOB.expected, _TOKENS_A_REPLY.expected, _CACHED_SHARE.expected, prompt_tokens),
        cost(jobs * _TURNS_A_JOB.high, _TOKENS_A_REPLY.high, _CACHED_SHARE.high, prompt_tokens * 3 // 2),
    )


def storage_usd(config: TinkerConfig, steps: int) -> Range:
    """Return the cost of keeping the checkpoints of this many steps, and the one before them, for a month."""
    return _GB_A_CHECKPOINT_A_RANK * (config.lora_rank * (steps + 1 if steps else 0) * config.storage_price)
