"""Measures whether the agent of docs/examples/mixed.toml beats the best fixed job on tasks that it has never seen.

Usage: python tests/benchmarks/mixed.py HOME

Add the CLINC150 tasks to the suite first. If the benchmark is interrupted, run it with the same HOME to resume it.

This comparison was fixed before any held-out task had been run:
- There are three outer seeds. The last checkpoint of each gives its likeliest job for each held-out task.
- Every job is scored on the test split, and is trained with a seed that no outer run has used.
- Each agent is compared with the best fixed job in 6 pairs of episodes for each task, each with its own training seed.
  The mean lead must be at least 0.03, and the interval of every agent's lead must lie above zero.
- Each agent is compared with 2 random searches for each task. They share one training seed, so that no job is trained
  twice. The agents' mean reward must match that of a search with 4 jobs.
- With that training seed and shuffled facts, no agent's lead over the best fixed job may have an interval above zero.
"""

import asyncio
import json
import statistics
import sys
from pathlib import Path

import trainwright as tw
from trainwright import evidence

EXAMPLES = Path(__file__).parents[2] / "docs/examples"
OUTER_SEEDS = (1, 2, 3)
COMPARISONS = {
    "fixed": ("best-fixed", {"episodes": 6}),
    "shuffled": ("best-fixed", {"episodes": 8, "training_seed": 1000, "shuffle_facts": True}),
    "search": ("best-of:4", {"episodes": 2, "training_seed": 1000}),
}


def open_engine(home, *overrides):
    return tw.Engine(tw.load_settings(EXAMPLES / "mixed.toml", [f"home={home}", *overrides]))


async def train_agent(home, seed):
    """Start or resume the run with this outer seed, and return its id."""
    async with open_engine(home, f"seed={seed}") as engine:
        runs = engine.home.runs
        earlier = next((run for run in runs.matching() if runs.settings(run)["seed"] == seed), None)
        return (await engine.train(earlier))["id"]


async def compare_with_baselines(home, runs):
    """Return each kind of comparison, for each run."""
    results = {name: [] for name in COMPARISONS}
    async with open_engine(home, "eval.split=test") as engine:
        tasks = [engine.task(str(path)) for path in sorted(EXAMPLES.glob("mixed/held_out/*.task.toml"))]
        for name, (baseline, options) in COMPARISONS.items():
            for run in runs:
                comparison = await evidence.compare(engine, baseline, run, tasks, **options)
                results[name].append(comparison)
                Path(home, "results.json").write_text(json.dumps(results))
                print(name, run, describe(comparison), flush=True)
    return results


def describe(comparison):
    lead = comparison["difference"]["reward"]
    low, high = lead["interval"]
    rewards = " to ".join(f"{comparison[side]['reward']['mean']:.3f}" for side in ("first", "second"))
    return f"reward {rewards}, lead {lead['mean']:+.3f} ({low:+.3f} to {high:+.3f}) {comparison['search'] or ''}"


def check_targets(results):
    leads = [comparison["difference"]["reward"] for comparison in results["fixed"]]
    assert statistics.fmean(lead["mean"] for lead in leads) >= 0.03
    assert all(lead["interval"][0] > 0 for lead in leads)
    reward = statistics.fmean(comparison["second"]["reward"]["mean"] for comparison in results["search"])
    assert reward >= results["search"][0]["search"]["rewards"][4 - 1]
    assert all(comparison["difference"]["reward"]["interval"][0] <= 0 for comparison in results["shuffled"])


async def main(home):
    runs = [await train_agent(home, seed) for seed in OUTER_SEEDS]
    check_targets(await compare_with_baselines(home, runs))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
