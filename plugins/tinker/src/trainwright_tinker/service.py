"""The connection to Tinker. Weights stay on Tinker, and a checkpoint in the home is a small file with their paths."""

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
from trainwright_tinker.chat import TokenizedChat, load_renderer
from trainwright_tinker.config import TinkerConfig
from trainwright_tinker.nonblocking import run_in_daemon_thread
from trainwright_tinker.policy import SDK_ERRORS, TinkerPolicy

TEMPERATURE = 1.0
"""Tinker's losses use the model's unscaled probabilities, so any other temperature would bias the importance ratio."""

_PATHS_FILE = "tinker.json"
_CLOSE_TIMEOUT_SECONDS = 10


def save_remote_paths(run: Run, step: int, paths: Mapping[str, str]) -> None:
    """Write a step's checkpoint in the home. `paths` says where Tinker stored the state and the sampler weights."""
    with run.saving(step) as folder:
        (folder / _PATHS_FILE).write_text(json.dumps(paths, indent=1), "utf-8")


def _remote_path(checkpoint: Checkpoint, kind: Literal["state", "sampler"]) -> str:
    paths = json.loads((checkpoint.path / _PATHS_FILE).read_bytes())
    return str(paths[f"{kind}_path"])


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
        path = _remote_path(checkpoint, "sampler")
        with _as_infrastructure_fault(f"load {checkpoint.name} from {path}"):
            future = await run_in_daemon_thread(lambda: self.client.create_sampling_client(model_path=path))
            sampling_client = await future
        return TinkerTokenCompleter(sampling_client, self._config.max_tokens, TEMPERATURE)

    async def load_training_client(self, run: Run) -> tinker.TrainingClient:
        """Return a training client for the run's next step.

        A resumed run loads its last weights and optimizer state. A warm start loads the weights of the earlier run and
        begins with a new optimizer. Any other run gets a new adapter.
        """
        last = run.checkpoint(len(run.steps))
        if last.step or last.path.exists():
            path = _remote_path(last, "state")
            action = f"load {last.name} from {path}"
            create = functools.partial(self.client.create_training_client_from_state_with_optimizer, path)
        elif run.start:
            path = _remote_path(run.start, "state")
            action = f"load {run.start.name} from {path}"
            create = functools.partial(self.client.create_training_client_from_state, path)
        else:
            config = self._config
            seed = run.seed("adapter") % 2**31
            action = f"create an adapter for {config.model}"
            create = functools.partial(self.client.create_lora_training_client, config.model, config.lora_rank, seed)
        with _as_infrastructure_fault(action):
            future = await run_in_daemon_thread(create)
            training_client: tinker.TrainingClient = await future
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


async def export_adapter(config: TinkerConfig, checkpoint: Checkpoint, folder: Path) -> None:
    """Download a checkpoint's weights into `folder` as a PEFT adapter. Raise InfrastructureFault if that fails."""
    path = _remote_path(checkpoint, "state")

    def download_and_convert() -> None:
        with tempfile.TemporaryDirectory() as scratch:
            downloaded = weights.download(tinker_path=path, output_dir=f"{scratch}/raw", base_url=config.base_url)
            base_model = config.model.partition(":")[0]
            weights.build_lora_adapter(base_model=base_model, adapter_path=downloaded, output_path=f"{scratch}/peft")
            shutil.copytree(f"{scratch}/peft", folder, dirs_exist_ok=True)

    with _as_infrastructure_fault(f"export {checkpoint.name} from {path}"):
        await run_in_daemon_thread(download_and_convert)


@contextlib.contextmanager
def _as_infrastructure_fault(action: str) -> Iterator[None]:
    try:
        yield
    except (*SDK_ERRORS, WeightsError) as error:
        raise InfrastructureFault(redact(f"Tinker could not {action}: {error}")) from error
