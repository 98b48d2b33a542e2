"""Puts a time limit on calls to Tinker. Its SDK waits for hours, or for ever, if a request stalls."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tenacity
import tinker
from tinker_cookbook.completers import StopCondition, TokenCompleter, TokensWithLogprobs
from tinker_cookbook.exceptions import WeightsError

from trainwright import InfrastructureFault, redact
from trainwright_tinker.config import TinkerConfig
from trainwright_tinker.nonblocking import run_in_daemon_thread

SDK_ERRORS = (tinker.TinkerError, ValueError)
"""What the SDK raises when a request fails. It reports some of the server's errors as ValueError."""


class TimeLimitedCompleter(TokenCompleter):
    """Raises TimeoutError if a reply takes longer than `seconds`."""

    def __init__(self, completer: TokenCompleter, seconds: float) -> None:
        self._completer = completer
        self._seconds = seconds

    async def __call__(
        self, model_input: tinker.ModelInput, stop: StopCondition, *, max_tokens: int | None = None
    ) -> TokensWithLogprobs:
        async with asyncio.timeout(self._seconds):
            return await self._completer(model_input, stop, max_tokens=max_tokens)


def retrying_stalls(config: TinkerConfig) -> tenacity.AsyncRetrying:
    """Return a function that calls another again after each TimeoutError, as often as the config allows."""
    attempts = tenacity.stop_after_attempt(config.retries + 1)
    return tenacity.AsyncRetrying(retry=tenacity.retry_if_exception_type(TimeoutError), stop=attempts, reraise=True)


async def call_tinker(config: TinkerConfig, action: str, request: Callable[[], Any]) -> Any:
    """Wait for the future that `request` returns. It must be safe to repeat. Raises InfrastructureFault."""

    async def attempt() -> Any:
        async with asyncio.timeout(config.timeout_seconds):
            return await (await run_in_daemon_thread(request))

    with as_infrastructure_fault(action):
        return await retrying_stalls(config)(attempt)


@contextlib.contextmanager
def as_infrastructure_fault(action: str) -> Iterator[None]:
    """Report the SDK's errors as a failure to do `action`."""
    try:
        yield
    except TimeoutError:
        advice = "Check the network and Tinker's status, or raise outer.timeout_seconds"
        raise InfrastructureFault(f"Tinker could not {action}: it did not answer in time. {advice}") from None
    except (*SDK_ERRORS, WeightsError) as error:
        raise InfrastructureFault(redact(f"Tinker could not {action}: {error}")) from error
