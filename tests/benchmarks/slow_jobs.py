"""Measures how `outer.past_limit` treats slow jobs, with the cookbook's real loop, a fake Tinker and the mock cloud.

Usage: python tests/benchmarks/slow_jobs.py PAST_LIMIT PODS [STEPS]

A tenth of the agent's jobs are four times as long as the rest. Every figure is simulated.
"""

import asyncio
import json
import logging
import os
import random
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "doubles"))
os.environ["TINKER_TELEMETRY"] = "0"

import pytest

import trainwright as tw
from fake_tinker import FakeTinker
from toy_agent import SUBMISSION, make_agent, xml
from toy_models import SMOL

SHORT_STEPS, LONG_STEPS, LONG_SHARE = 100, 400, 0.1
TASK = "family = 'calc_chain'\nmethods = ['sft']\neval_items = 16\n[limits]\nmax_steps = 400\ntrain_seconds = 20000\n"


def replies(count):
    """Return the agent's replies. The learning rates differ, so that the jobs of one group are not the same job."""
    rng = random.Random(0)
    for number in range(count):
        steps = LONG_STEPS if rng.random() < LONG_SHARE else SHORT_STEPS
        job = f'[[stage]]\nmethod = "sft"\nsteps = {steps}\nbatch_size = 40\nlearning_rate = 0.00{10 + number % 8}'
        yield xml("write_file", path="job.toml", content=f'base_model = "{SMOL}"\n{job}') + SUBMISSION


async def measure(folder, past_limit, pods, steps):
    agent = make_agent(folder)
    (folder / "task.toml").write_text(TASK)
    FakeTinker(pytest.MonkeyPatch(), agent).replies = list(replies(400 * steps))
    outer = {"type": "tinker", "model": agent, "renderer": "qwen3_5_disable_thinking", "brief": True, "steps": steps}
    outer |= {"past_limit": past_limit, "usd_per_million": {"prefill": 0, "sample": 0, "train": 0}}
    outer |= {"base_url": "http://127.0.0.1:1"}
    provider = {"type": "mock", "speed": 300, "max_pods": pods, "ladder": [{"gpu": "NVIDIA A40"}]}
    task, budget = str(folder / "task.toml"), {"episode_usd": 100}
    settings = tw.Settings(home=folder / "home", task=task, outer=outer, provider=provider, budget=budget)
    async with tw.Engine(settings) as engine:
        await engine.baselines(engine.task())
        run = await engine.train()
        groups = [group for step in run["steps"] for group in step["groups"]]
        trained = {id for group in groups if group["trained"] for id in group["episode_ids"]}
        episodes = [episode for episode in engine.home.episodes.matching() if episode.settings]
        assert episodes, "no job was valid"
        usd = engine.home.ledger.total_usd(simulated=True)
        first, last = engine.home.database.rows("SELECT MIN(began), MAX(ended) FROM pod_spans")[0]

    def share_left_out(job_steps):
        ids = [episode.id for episode in episodes if episode.settings.steps == job_steps]
        return f"{sum(id not in trained for id in ids)} of {len(ids)}"

    return {
        "short jobs left out": share_left_out(SHORT_STEPS),
        "long jobs left out": share_left_out(LONG_STEPS),
        "highest staleness": max(group["staleness"] for group in groups if group["trained"]),
        "hours": round((last - first) / 3600, 1),
        "usd": round(usd),
    }


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    past_limit, pods, steps = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]) if len(sys.argv) > 3 else 12
    with tempfile.TemporaryDirectory() as scratch:
        print(past_limit, pods, json.dumps(asyncio.run(measure(Path(scratch), past_limit, pods, steps))))
