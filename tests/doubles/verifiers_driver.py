"""Runs a compiled job's rollouts with the real verifiers library, in a Python environment without Trainwright.

Usage: verifiers_driver.py RL_TOML MODEL_URL TOKENIZER ITEM_COUNT MODE

MODE chooses how verifiers reaches the model:
- `chat` uses the chat client, as an evaluation does.
- `tokens` uses the training client, in this process.
- `served` uses the training client in an environment server's processes, as prime-rl does.

The last line of the output is a JSON list with a summary of each rollout.
"""

import asyncio
import importlib.util
import itertools
import json
import multiprocessing
import sys
import tomllib
from pathlib import Path

import verifiers.v1 as vf
from pydantic import TypeAdapter
from verifiers.v1.utils.loaders import load_environment, load_taskset, resolve_env_config


async def run_in_process(config, tasks, **model_context):
    env = load_environment(config)
    async with env.serving():
        slots = [slot for task in tasks for slot in env.slots(task, n=1)]
        return await asyncio.gather(*(env.run_slot(slot, vf.ModelContext(**model_context)) for slot in slots))


async def run_in_env_server(config, tasks, **model_context):
    from verifiers.v1.serve import EnvClient, env_config_data, serve_env

    spawn = multiprocessing.get_context("spawn")
    addresses = spawn.Queue()
    # The server exits when the driver's end of this pipe closes.
    driver_end, server_end = spawn.Pipe()
    options = {"address": "tcp://127.0.0.1:0", "address_queue": addresses, "death_pipe": server_end}
    server = spawn.Process(
        target=serve_env, kwargs={**options, "max_workers": 2, "config_data": env_config_data(config)}
    )
    server.start()
    with driver_end:
        client = EnvClient(address=addresses.get(timeout=120))
        await client.wait_for_server_startup(timeout=120)
        runs = [client.run(task_data=task.data.model_dump(mode="json"), **model_context) for task in tasks]
        return await asyncio.gather(*runs)


def summarise(trace):
    return {
        "agent": trace.agent.name,
        "errors": [error.message for error in trace.errors],
        "reward": trace.reward,
        "metrics": trace.metrics,
        "answer": trace.info.get("answer"),
        "stop": trace.info.get("stop"),
        "samples": len(trace.branches),
        "trained_on": [
            token for branch in trace.branches for token in itertools.compress(branch.token_ids, branch.sampled_mask)
        ],
    }


def main(config_path, url, tokenizer, item_count, mode):
    assert not importlib.util.find_spec("trainwright")
    orchestrator = tomllib.loads(Path(config_path).read_text())["orchestrator"]
    config = resolve_env_config(orchestrator["train"]["source"][0]["env"])
    tasks = list(itertools.islice(load_taskset(config.taskset).load(), int(item_count)))
    client = {"type": "eval", "base_url": url, "api_key_var": "NO_SUCH_KEY"}
    if mode != "chat":
        client |= {"type": "train", "renderer": orchestrator["renderer"], "renderer_model_name": tokenizer}
    model_context = {
        "model": "scripted",
        "client": TypeAdapter(vf.ClientConfig).validate_python(client),
        "sampling": vf.SamplingConfig(**orchestrator["train"]["sampling"]),
    }
    run_tasks = run_in_env_server if mode == "served" else run_in_process
    episodes = asyncio.run(run_tasks(config, tasks, **model_context))
    print(json.dumps([summarise(trace) for episode in episodes for trace in episode.traces]))


if __name__ == "__main__":
    main(*sys.argv[1:])
