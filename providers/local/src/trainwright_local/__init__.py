"""The `local` provider runs each job in a subprocess on this machine, one job at a time on each GPU."""

from collections.abc import Callable

from trainwright import Provider, hookimpl
from trainwright_local.provider import LocalProvider

__all__ = ["LocalProvider"]


@hookimpl
def register_providers(register: Callable[[type[Provider]], None]) -> None:
    register(LocalProvider)
