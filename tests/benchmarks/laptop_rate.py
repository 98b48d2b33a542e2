"""Tunes the outer learning rate of docs/examples/laptop.toml on the mock provider. The rewards are simulated.

Give it a folder for the home, and the rates. All start from one imitation of the search agent.
"""

import asyncio
import sys
from pathlib import Path

import trainwright as tw

CONFIG = Path(__file__).parents[2] / "docs/examples/laptop.toml"
# Short jobs on a slow clock: a fast one would take the agent's processor time.
QUICK_MOCK = "provider={type='mock', speed=50, job_minutes=[0.2, 0.2], job_overhead_minutes=0.1, pod_boot_minutes=0.1}"


async def main(home, rates):
    start = []
    for rate in rates:
        overrides = [
            f"home={home}",
            QUICK_MOCK,
            f"outer.learning_rate={rate}",
            "outer.steps=8",
            *start,
        ]
        async with tw.Engine(tw.load_settings(CONFIG, overrides)) as engine:
            run = await engine.train()
        start = start or [f"outer.start_from={run['id']}:0"]
        print(f"{rate}:", *(f"{step['mean_reward']:.2f}" for step in run["steps"]), flush=True)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], sys.argv[2:]))
