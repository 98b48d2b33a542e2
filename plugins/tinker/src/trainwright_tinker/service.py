"""A session on Tinker."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator
from typing import Literal

import tinker
from tinker_cookbook.completers import TinkerTokenCompleter, TokenCompleter

from trainwright import Checkpoint, Policy, Run
from trainwright_tinker.account import prices_of
from trainwright_tinker.calls import SDK_ERRORS, TimeLimitedCompleter, call_tinker
from trainwright_tinker.chat import TokenizedChat, load_renderer
from trainwright_tinker.config import TinkerConfig
from trainwright_tinker.nonblocking import run_in_daemon_thread
from trainwright_tinker.pointers import remote_path
from trainwright_tinker.policy import TinkerPolicy

TEMPERATURE = 1.0
"""Tinker's losses use the model's unscaled probabilities, so any other temperature would bias the importance ratio."""

_CLOSE_TIMEOUT_SECONDS = 10


class TinkerService:
    """One session on Tinker. Its async methods raise InfrastructureFault if Tinker reports an error."""

    def __init__(self, config: TinkerConfig) -> None:
        self._config = config
        self.prices = prices_of(config)
        self._renderer = load_renderer(config)
        self.client = tinker.ServiceClient(base_url=config.base_url, user_metadata={"recipe_name": "trainwright"})

    def make_policy(self, completer: TokenCompleter) -> Policy:
        """Return a policy for one episode."""
        return TinkerPolicy(completer, TokenizedChat(self._renderer), self._config, self.prices)

    async def load_completer(self, checkpoint: Checkpoint) -> TokenCompleter:
        """Return a completer that samples from a checkpoint's weights."""
        path = remote_path(checkpoint, "sampler")
        create = functools.partial(self.client.create_sampling_client, model_path=path)
        sampling_client = await call_tinker(self._config, f"load {checkpoint.name} from {path}", create)
        completer = TinkerTokenCompleter(sampling_client, self._config.max_tokens, TEMPERATURE)
        return TimeLimitedCompleter(completer, self._config.timeout_seconds)

    async def load_training_client(self, run: Run) -> tinker.TrainingClient:
        """Return a training client for the run's next step.

        A resumed run loads its last weights and optimizer state. A warm start loads the weights of the earlier run and
        begins with a new optimizer. Any other run gets a new adapter.
        """
        last = run.checkpoint(len(run.steps))
        if last.step or last.path.exists():
            path = remote_path(last, "state")
            action = f"load {last.name} from {path}"
            create = functools.partial(self.client.create_training_client_from_state_with_optimizer, path)
        elif run.start:
            path = remote_path(run.start, "state")
            action = f"load {run.start.name} from {path}"
            create = functools.partial(self.client.create_training_client_from_state, path)
        else:
            config = self._config
            seed = run.seed("adapter") % 2**31
            action = f"create an adapter for {config.model}"
            # vLLM cannot serve an adapter of the output layer.
            create = functools.partial(
                self.client.create_lora_training_client, config.model, config.lora_rank, seed, train_unembed=False
            )
        training_client: tinker.TrainingClient = await call_tinker(self._config, action, create)
        return training_client


@contextlib.asynccontextmanager
async def connect(config: TinkerConfig) -> AsyncIterator[TinkerService]:
    """Open a session on Tinker, and close it on exit."""
    service = TinkerService(config)
    status: Literal["success", "errored"] = "errored"
    try:
        yield service
        status = "success"
    finally:
        with contextlib.suppress(TimeoutError, *SDK_ERRORS):  # A session that is not closed expires by itself.
            async with asyncio.timeout(_CLOSE_TIMEOUT_SECONDS):
                await run_in_daemon_thread(lambda: service.client.close(status).result())
