"""A connection to Tinker. A checkpoint in the home is a small file that names the weights there."""

import asyncio
import contextlib
import functools
import json
import shutil
import tempfile
from collections.abc import AsyncIterator, Iterator, Mapping
from pathlib import Path
from typing import Literal

import tinker
from tinker_cookbook import weights
from tinker_cookbook.completers import TinkerTokenCompleter, TokenCompleter
from tinker_cookbook.exceptions import WeightsError

from trainwright import Checkpoint, InfrastructureFault, Policy, Run, redact
from trainwright_tinker.account import prices_of
from trainwright_tinker.blocking import in_background
from trainwright_tinker.chat import Chat, load_renderer
from trainwright_tinker.config import TinkerConfig
from trainwright_tinker.policy import FAILURES, TinkerPolicy

TEMPERATURE = 1.0
"""Tinker's losses take the model's own probabilities, so any other would bias the importance ratio."""

_POINTER = "tinker.json"
_CLOSE_SECONDS = 10


def point_to(run: Run, step: int, paths: Mapping[str, str]) -> None:
    with run.saving(step) as folder:
        (folder / _POINTER).write_text(json.dumps(paths, indent=1), "utf-8")


def _path(checkpoint: Checkpoint, kind: Literal["state", "sampler"]) -> str:
    return str(json.loads((checkpoint.path / _POINTER).read_bytes())[f"{kind}_path"])


class Service:
    def __init__(self, config: TinkerConfig) -> None:
        self._config, self.prices, self._renderer = config, prices_of(config), load_renderer(config)
        self.client = tinker.ServiceClient(base_url=config.base_url, user_metadata={"recipe_name": "trainwright"})

    def policy(self, completer: TokenCompleter) -> Policy:
        return TinkerPolicy(completer, Chat(self._renderer), self._config, self.prices)

    async def completer(self, checkpoint: Checkpoint) -> TokenCompleter:
        path = _path(checkpoint, "sampler")
        with _explained(f"load {checkpoint.name} from {path}"):
            sampler = await (await in_background(lambda: self.client.create_sampling_client(model_path=path)))
        return TinkerTokenCompleter(sampler, self._config.max_tokens, TEMPERATURE)

    async def learner(self, run: Run) -> tinker.TrainingClient:
        """The agent as the run left it. A warm start takes the weights and begins with a new optimizer."""
        client, config, last = self.client, self._config, run.checkpoint(len(run.steps))
        learner: tinker.TrainingClient
        resumed = bool(last.step) or last.path.exists()
        if source := last if resumed else run.start:
            path = _path(source, "state")
            load = (
                client.create_training_client_from_state_with_optimizer
                if resumed
                else client.create_training_client_from_state
            )
            with _explained(f"load {source.name} from {path}"):
                learner = await (await in_background(lambda: load(path)))
        else:
            seed = run.seed("adapter") % 2**31
            make = functools.partial(client.create_lora_training_client, config.model, config.lora_rank, seed)
            with _explained(f"make an adapter for {config.model}"):
                learner = await (await in_background(make))
        return learner


@contextlib.asynccontextmanager
async def connected(config: TinkerConfig) -> AsyncIterator[Service]:
    service = Service(config)
    status: Literal["success", "errored"] = "errored"
    try:
        yield service
        status = "success"
    finally:
        with contextlib.suppress(TimeoutError, *FAILURES):  # A session that is not closed lapses by itself.
            async with asyncio.timeout(_CLOSE_SECONDS):
                await in_background(lambda: service.client.close(status).result())


async def export(config: TinkerConfig, checkpoint: Checkpoint, folder: Path) -> None:
    path = _path(checkpoint, "state")

    def fetch() -> None:
        with tempfile.TemporaryDirectory() as scratch:
            raw = weights.download(tinker_path=path, output_dir=f"{scratch}/raw", base_url=config.base_url)
            base = config.model.partition(":")[0]
            weights.build_lora_adapter(base_model=base, adapter_path=raw, output_path=f"{scratch}/peft")
            shutil.copytree(f"{scratch}/peft", folder, dirs_exist_ok=True)

    with _explained(f"export {checkpoint.name} from {path}"):
        await in_background(fetch)


@contextlib.contextmanager
def _explained(doing: str) -> Iterator[None]:
    try:
        yield
    except (*FAILURES, WeightsError) as error:
        raise InfrastructureFault(redact(f"Tinker could not {doing}: {error}")) from error
