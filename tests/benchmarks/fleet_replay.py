"""Plays whole episodes on the mock, at the scale of ai-trains-ai, with 40 episodes a step.

Usage: `fleet_replay.py async|sync [STEPS]`.
`async` keeps 120 episodes in flight, and `sync` waits for each batch. Every figure about pods is simulated.
"""

import asyncio
import json
import resource
import sys
import tempfile
import time

import trainwright as tw

BATCH = 40
IN_FLIGHT = 120
# There is one type of GPU, with a pace of 1, so that jobs take the mock's 8 to 17 minutes.
CLOUD = {"type": "mock", "speed": 5000, "gpus": {"NVIDIA A40": {"usd_per_hour": 0.49, "memory_gb": 48}}}


async def replay(home, mode, steps):
    async with tw.Engine(tw.Settings(home=home, provider=CLOUD)) as engine:
        task = engine.task("calc_chain:standard")
        # The time limit is raised, because the slowest jobs would otherwise be cut short.
        task = task.model_copy(update={"limits": task.limits.model_copy(update={"train_seconds": 4200})})

        async def play(seeds):
            for seed in seeds:
                episode = await engine.run_episode(task, engine.policy(task, seed), seed)
                assert (episode.status, episode.cached) == ("completed", False), episode.error

        await engine.baselines(task)
        await engine.rehearse(task, engine.policy(task, 0))
        if mode == "async":
            seeds = iter(range(steps * BATCH))
            await asyncio.gather(*(play(seeds) for _ in range(IN_FLIGHT)))
        else:
            for first in range(0, steps * BATCH, BATCH):
                await asyncio.gather(*(play([seed]) for seed in range(first, first + BATCH)))
        mock = engine.registry.get("provider", "mock")
        folder = engine.home.path / "providers/mock"
    return mock(engine.settings.config_for(mock, "provider"), folder).backend().statement()


if __name__ == "__main__":
    mode = sys.argv[1]
    steps = int(sys.argv[2]) if len(sys.argv) > 2 else 54
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as home:
        bill = asyncio.run(replay(home, mode, steps))
        seconds = time.monotonic() - began
        usage = resource.getrusage(resource.RUSAGE_SELF)
    figures = {
        "job_share": bill["job_seconds"] / bill["billed_seconds"],
        "real_seconds": seconds,
        "ms_an_episode": 1000 * seconds / (steps * BATCH),
        "cpu_ms_an_episode": 1000 * (usage.ru_utime + usage.ru_stime) / (steps * BATCH),
        "peak_mb": usage.ru_maxrss / 1024,
    }
    print(json.dumps({"mode": mode, "episodes": steps * BATCH, **bill, **figures}))
