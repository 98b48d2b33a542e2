"""Asks every provider that has rented machines for a home which of them still exist."""

from typing import Any

from trainwright.errors import TrainwrightError
from trainwright.registry import Registry
from trainwright.scheduler.provider import create_provider
from trainwright.store.home import Home
from trainwright.store.pods import providers_with_pods


async def list_pods(home: Home, registry: Registry, *, down: bool) -> list[dict[str, Any]]:
    """Return the home's pods in every cloud, whichever provider the settings select now.

    A provider that rents machines stores its config in the home, as the fact `provider:NAME`.
    """
    pods = []
    for name, has_live_pods in providers_with_pods(home.database).items():
        try:
            plugin = registry.get("provider", name)
            config = plugin.Config.model_validate_json(home.fact(f"provider:{name}") or "{}")
            pods += await create_provider(plugin, config, home, registry).pods(down=down)
        except TrainwrightError:
            # A cloud whose pods have all ended is asked only in case one appeared late, so it may be out of reach.
            if has_live_pods:
                raise
    return pods
