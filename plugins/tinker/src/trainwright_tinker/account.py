"""What must be known before anything is spent on Tinker: a key, and the prices."""

import os

from trainwright import ConfigError
from trainwright_tinker.config import Prices, TinkerConfig


def check_key() -> None:
    key = os.environ.get("TINKER_API_KEY", "")
    if not key.strip() and not os.environ.get("TINKER_CREDENTIAL_CMD"):
        raise ConfigError("Tinker needs a key. Run `export TINKER_API_KEY=...`, or put that line in .env")
    if not (key.isascii() and key.isprintable()) or " " in key:
        raise ConfigError("TINKER_API_KEY holds characters that no API key has")


def prices_of(config: TinkerConfig) -> Prices:
    """Tinker reports tokens and no dollars, so without prices no budget could hold."""
    if config.usd_per_million:
        return config.usd_per_million
    cause = "this is not Tinker's own server"
    if not (config.base_url or os.environ.get("TINKER_BASE_URL")):
        from tinker_cookbook.utils.cost_estimation import fetch_model_pricing

        cause = f"Tinker's price list could not be fetched, or lacks {config.model}"
        if rates := fetch_model_pricing(config.model):
            return Prices(
                prefill=rates.prefill_usd_per_million,
                cached_prefill=rates.cached_prefill_usd_per_million,
                sample=rates.sample_usd_per_million,
                train=rates.train_usd_per_million,
            )
    raise ConfigError(f"no budget could hold, since {cause}: set prefill, sample and train in [outer.usd_per_million]")
