"""Runs a vLLM server for the length of one evaluation."""

import asyncio
import contextlib
import json
import tempfile
import time
import uuid
from collections.abc import AsyncIterator
from pathlib import Path

import openai

from trainwright import InfrastructureFault, Limits
from trainwright_prime_rl.checkpoints import is_whole_model, validate_adapter
from trainwright_prime_rl.config import VllmConfig
from trainwright_prime_rl.failures import last_exception, read_log_tail
from trainwright_prime_rl.installation import Installation
from trainwright_prime_rl.processes import ProcessTree, find_free_port

# vLLM accepts only certain values for --max-lora-rank.
_MAX_LORA_RANK_CHOICES = (8, 16, 32, 64, 128, 256, 320, 512)
_POLL_SECONDS = 0.2
_REQUEST_TIMEOUT_SECONDS = 600
_LOG_LINES_ON_FAILURE = 60


class _StartupError(Exception):
    """The server did not start, or it started without the model that is to be scored."""


@contextlib.asynccontextmanager
async def run_vllm_server(
    installation: Installation, base_weights: Path, trained: Path | None, limits: Limits, config: VllmConfig
) -> AsyncIterator[tuple[openai.AsyncOpenAI, str]]:
    """Start a server, and yield a client together with the name under which the model is served.

    `trained` holds a PEFT adapter or a whole model. If it is None, the base model is served.
    If the server or a request fails, this prints the end of the server's log and raises InfrastructureFault.
    """
    # The name is random, so that another server that takes the port first cannot be mistaken for this one.
    served_name = f"scored-{uuid.uuid4().hex}"
    port = find_free_port()
    command = [str(installation.bin_folder / "vllm"), "serve", *_model_arguments(base_weights, trained, served_name)]
    command += ["--host", "127.0.0.1", "--port", str(port), "--seed", "0", "--generation-config", "vllm"]
    command += ["--max-model-len", str(limits.context_tokens)]
    command += ["--gpu-memory-utilization", str(config.gpu_memory_utilization)]
    environment = {**installation.environment, "VLLM_BATCH_INVARIANT": "1" if config.batch_invariant else "0"}
    client = openai.AsyncOpenAI(
        base_url=f"http://127.0.0.1:{port}/v1",
        api_key="none",
        timeout=_REQUEST_TIMEOUT_SECONDS,
        http_client=openai.DefaultAsyncHttpxClient(trust_env=False),
    )
    with tempfile.NamedTemporaryFile() as log_file:
        log_path = Path(log_file.name)
        try:
            with ProcessTree(command, log_path.parent, environment, log_file) as tree:
                async with client:
                    await _wait_until_serving(client, served_name, tree, config.start_seconds)
                    yield client, served_name
        except (openai.APIError, _StartupError) as error:
            log_text = read_log_tail(log_path)
            print("\n".join(log_text.splitlines()[-_LOG_LINES_ON_FAILURE:]), flush=True)
            message = f"vLLM failed: {error}"
            if cause := last_exception(log_text):
                message += f" ({cause})"
            raise InfrastructureFault(message) from error


def _model_arguments(base_weights: Path, trained: Path | None, served_name: str) -> list[str]:
    """Return the arguments of `vllm serve` that load the model to be scored and serve it as `served_name`."""
    if trained is None or is_whole_model(trained):
        return [str(trained or base_weights), "--served-model-name", served_name]
    rank = validate_adapter(trained, base_weights)
    if rank > _MAX_LORA_RANK_CHOICES[-1]:
        raise InfrastructureFault(
            f"vLLM serves adapters up to rank {_MAX_LORA_RANK_CHOICES[-1]}, and this adapter has rank {rank}. "
            "Score it with the torch evaluator"
        )
    max_rank = min(choice for choice in _MAX_LORA_RANK_CHOICES if choice >= rank)
    # vLLM serves the base model beside the adapter, so the base model needs a different name.
    arguments = [str(base_weights), "--served-model-name", "base", "--enable-lora", "--max-lora-rank", str(max_rank)]
    # The adapter is given as JSON, because the short form NAME=PATH cannot hold a comma or an equals sign.
    arguments += ["--lora-modules", json.dumps({"name": served_name, "path": str(trained)})]
    return arguments


async def _wait_until_serving(client: openai.AsyncOpenAI, served_name: str, tree: ProcessTree, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    polling_client = client.with_options(max_retries=0, timeout=5)
    while (status := tree.wait()) is None:
        with contextlib.suppress(openai.APIError):
            models = await polling_client.models.list()
            if served_name not in [model.id for model in models.data]:
                raise _StartupError("the server does not list the model that is to be scored")
            return
        if time.monotonic() > deadline:
            raise _StartupError(
                f"the server did not start within {seconds:g} s. "
                "If this machine is only slow, raise evaluator.start_seconds"
            )
        await asyncio.sleep(_POLL_SECONDS)
    raise _StartupError(f"the server ended with status {status}")
