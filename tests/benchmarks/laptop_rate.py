"""Compares outer learning rates for docs/examples/laptop.toml on the mock provider. The rewards are simulated.

Usage: python tests/benchmarks/laptop_rate.py HOME RATE [RATE ...]

Every run begins from the same imitation of the search agent, which is step 0 of the first run.
"""

import asyncio
import sys
from pathlib import Path

import trainwright as tw

CONFIG = Path(__file__).parents[2] / "docs/examples/laptop.toml"
# The simulated jobs are short and the simulated clock is slow, because a fast clock would take CPU time from the agent.
QUICK_MOCK = "provider={type='mock', speed=50, job_minutes=[0.2, 0.2], job_overhead_minutes=0.1, pod_boot_minutes=0.1}"


async def main(home, learning_rates):
    first_run_id = None
    for rate in learning_rates:
        overrides = [f"home={home}", QUICK_MOCK, f"outer.learning_rate={rate}", "outer.steps=8"]
        if first_run_id is not None:
            overrides.append(f"outer.start_from={first_run_id}:0")
        async with tw.Engine(tw.load_settings(CONFIG, overrides)) as engine:
            run = await engine.train()
        if first_run_id is None:
            first_run_id = run["id"]
        rewards = [f"{step['mean_reward']:.2f}" for step in run["steps"]]
        print(f"{rate}:", *rewards, flush=True)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], sys.argv[2:]))
