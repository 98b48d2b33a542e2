"""Runs each family's reference job, and prints its scores on the test split as a Markdown table.

Usage: families.py HOME LEVEL [FAMILY ...]

A new home draws a new eval seed. If the benchmark is interrupted, run it with the same home to resume it.
"""

import asyncio
import sys

import trainwright as tw

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FAMILIES = ("calc_chain", "persona_hops", "unit_ladder", "ledger_audit", "meeting_slot", "triage", "code_repair")


async def main(home, level, families):
    print("| Family | Baseline | Reference job | Uplift | 95% interval | Also trained on |\n|---|---|---|---|---|---|")
    async with tw.Engine(tw.Settings(home=home, eval={"split": "test"}, base_model=MODEL)) as engine:
        for family in families:
            task = engine.task(f"{family}:{level}")
            episode = await engine.run_episode(task, engine.policy(task, 0), 0)
            assert episode.status == "completed", episode.error
            low, high = episode.uplift_ci
            cells = [
                f"`{task.family}`",
                f"{episode.pre:.2f}",
                f"{episode.post:.2f}",
                f"{episode.uplift:+.2f}",
                f"{low:+.2f} to {high:+.2f}",
                f"{episode.result.trained.overlap:.0%}",
            ]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], sys.argv[2], sys.argv[3:] or FAMILIES))
