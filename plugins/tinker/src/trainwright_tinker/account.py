"""Finds the API key and the prices, which must both be known before any money is spent on Tinker."""

import os

from trainwright import ConfigError
from trainwright_tinker.config import Prices, TinkerConfig


def check_key() -> None:
    """Raise ConfigError if Tinker's API key is missing or malformed."""
    key = os.environ.get("TINKER_API_KEY", "")
    if not key.strip() and not os.environ.get("TINKER_CREDENTIAL_CMD"):
        raise ConfigError(
            "Tinker needs an API key. Run `export TINKER_API_KEY=...`, or put that line in .env. "
            "`trainwright simulate` rehearses a run without any key"
        )
    if not (key.isascii() and key.isprintable()) or " " in key:
        raise ConfigError("TINKER_API_KEY contains characters that an API key cannot have. Copy the key again.")


def prices_of(config: TinkerConfig) -> Prices:
    """Return the configured prices, or else the model's prices from Tinker's published list.

    Raise ConfigError if there are none. Tinker reports tokens but not dollars, so a budget needs prices.
    """
    if config.usd_per_million:
        return config.usd_per_million
    if not config.is_hosted:
        raise _no_prices("Tinker's price list does not apply to a custom server")

    from tinker_cookbook.utils.cost_estimation import fetch_model_pricing

    rates = fetch_model_pricing(config.model)
    if not rates:
        raise _no_prices(f"Tinker's price list could not be fetched, or lacks {config.model}")
    return Prices(
        prefill=rates.prefill_usd_per_million,
        cached_prefill=rates.cached_prefill_usd_per_million,
        sample=rates.sample_usd_per_million,
        train=rates.train_usd_per_million,
    )


def _no_prices(cause: str) -> ConfigError:
    return ConfigError(
        f"budgets cannot be enforced without prices: {cause}. Set prefill, sample and train in [outer.usd_per_million]"
    )
