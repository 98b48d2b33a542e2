"""Measures whether the outer loop of docs/examples/laptop.toml improves the agent.

Usage: python tests/benchmarks/laptop.py HOME

If the benchmark is interrupted, run it again with the same HOME to resume it.

This comparison was fixed before any outer run on real jobs:
- There are three outer seeds. All begin from the same imitation of the search agent, called the initial agent.
- Each final checkpoint is compared with the initial agent in paired episodes, on the test split, with a training seed
  that no run has used.
- On the training families, the reward must rise by 0.05 and the trained models must show an uplift. Both intervals must
  lie above zero.
- The held-out family, triage, is measured in the same way but has no target.
- The best-of-N baseline draws as many jobs from the search grid as the run trained, at random, and keeps the job with
  the best training reward.
"""

import asyncio
import itertools
import json
import random
import statistics
import sys
from pathlib import Path

import trainwright as tw
from trainwright import evidence

EXAMPLES = Path(__file__).parents[2] / "docs/examples"
OUTER_SEEDS = (1, 2, 3)
UNUSED_TRAINING_SEED = 1000
TRAINING_FAMILY_EPISODES = 24
TRIAGE_EPISODES = 12
RANDOM_SEARCHES = 1000


def open_engine(home, *overrides):
    return tw.Engine(tw.load_settings(EXAMPLES / "laptop.toml", [f"home={home}", *overrides]))


def load_tasks(engine, specs):
    """Load tasks with the same limit on job length as in the outer loop."""
    return [engine.task(str(spec)).shortened(engine.settings.outer.max_job_steps) for spec in specs]


def find_real_run(runs, seed):
    """Return the id of the run with this outer seed that trains real jobs, or None."""
    for run_id in runs.matching():
        settings = runs.settings(run_id)
        if settings["provider"]["type"] == "local" and settings["seed"] == seed:
            return run_id
    return None


async def train_agent(home, seed):
    """Start or resume the run with this outer seed. Step 0 of the home's first run is the initial agent."""
    async with open_engine(home) as engine:
        all_runs = engine.home.runs.matching()
        run_to_resume = find_real_run(engine.home.runs, seed)
    overrides = [f"seed={seed}"]
    if all_runs and all_runs[0] != run_to_resume:
        overrides.append(f"outer.start_from={all_runs[0]}:0")

    async with open_engine(home, *overrides) as engine:
        run = await engine.train(run_to_resume)
        episode_ids = [episode_id for step in run["steps"] for episode_id in step["episode_ids"]]
        episodes = [engine.home.episodes.get(episode_id) for episode_id in episode_ids]
    distinct_jobs = {(episode.task.name, episode.job_hash) for episode in episodes if episode.passed}
    rewards = [f"{step['mean_reward']:.3f}" for step in run["steps"]]
    print(f"seed {seed}, {len(distinct_jobs)} distinct jobs:", *rewards, flush=True)
    return {**run, "distinct_jobs": len(distinct_jobs)}


def search_grid(engine):
    """Return each point of the search agent's grid, as a config that allows that point only."""
    axes = engine.settings.agent.model_extra
    return [
        {key: [value] for key, value in zip(axes, values, strict=True)} for values in itertools.product(*axes.values())
    ]


async def play_grid_point(engine, task, point, training_seed):
    search_agent = engine.registry.get("agent", "search")
    agent = search_agent(search_agent.Config(**point))
    return await engine.run_episode(task, agent.policy(engine.family(task), task, 0), training_seed)


def random_search_winners(rewards, jobs_per_search):
    """Simulate many random searches over the grid's rewards, and return the index of each search's best point."""
    rng = random.Random(0)
    winners = []
    for _ in range(RANDOM_SEARCHES):
        candidates = rng.sample(range(len(rewards)), jobs_per_search)
        winners.append(max(candidates, key=lambda index: rewards[index]))
    return winners


async def best_of_n(home, job_count):
    """Return the mean test reward and test score of the job that a random search with `job_count` jobs picks."""
    test_episodes = []
    async with open_engine(home) as engine, open_engine(home, "eval.split=test") as test_engine:
        grid = search_grid(engine)
        tasks = load_tasks(engine, engine.settings.outer.tasks)
        training_seed = engine.settings.outer.training_seed
        jobs_per_task = min(len(grid), round(job_count / len(tasks)))
        for task in tasks:
            episodes = await tw.together(play_grid_point(engine, task, point, training_seed) for point in grid)
            winners = random_search_winners([episode.reward for episode in episodes], jobs_per_task)
            distinct_winners = sorted(set(winners))
            retested = await tw.together(
                play_grid_point(test_engine, task, grid[index], UNUSED_TRAINING_SEED) for index in distinct_winners
            )
            test_episode_of = dict(zip(distinct_winners, retested, strict=True))
            test_episodes += [test_episode_of[index] for index in winners]
    return {
        "reward": statistics.fmean(episode.reward for episode in test_episodes),
        "post": statistics.fmean(episode.post for episode in test_episodes),
    }


def format_estimate(estimate):
    low, high = estimate["interval"]
    return f"{estimate['mean']:+.3f} ({low:+.3f} to {high:+.3f})"


def print_comparison(label, comparison):
    before, after = comparison["first"], comparison["second"]
    print(
        f"{label}: reward {before['reward']['mean']:.3f} -> {after['reward']['mean']:.3f},",
        f"{format_estimate(comparison['difference']['reward'])};",
        f"post {before['post']['mean']:.3f} -> {after['post']['mean']:.3f};",
        f"uplift {format_estimate(after['uplift'])}",
        flush=True,
    )


async def compare_with_initial_agent(home, runs):
    """Return each run's comparison on the training families and on triage, under keys such as "triage 1"."""
    comparisons = {}
    async with open_engine(home, "eval.split=test") as engine:
        initial_agent = f"{engine.home.runs.matching()[0]}:0"
        task_sets = [
            ("trained", engine.settings.outer.tasks, TRAINING_FAMILY_EPISODES),
            ("triage", [EXAMPLES / "laptop/triage.task.toml"], TRIAGE_EPISODES),
        ]
        for name, specs, episodes in task_sets:
            tasks = load_tasks(engine, specs)
            for seed, run in zip(OUTER_SEEDS, runs, strict=True):
                comparison = await evidence.compare(
                    engine, initial_agent, run["id"], tasks, episodes=episodes, training_seed=UNUSED_TRAINING_SEED
                )
                print_comparison(f"{name}, seed {seed}", comparison)
                comparisons[f"{name} {seed}"] = comparison
    return comparisons


async def main(home):
    runs = [await train_agent(home, seed) for seed in OUTER_SEEDS]
    results = await compare_with_initial_agent(home, runs)
    for job_count in sorted({run["distinct_jobs"] for run in runs}):
        best = await best_of_n(home, job_count)
        print(f"best of {job_count}: reward {best['reward']:.3f}, post {best['post']:.3f}", flush=True)
        results[f"best of {job_count}"] = best
    Path(home, "results.json").write_text(json.dumps({"runs": runs, **results}, indent=1))

    for seed in OUTER_SEEDS:
        comparison = results[f"trained {seed}"]
        reward_gain = comparison["difference"]["reward"]
        assert reward_gain["mean"] >= 0.05
        assert reward_gain["interval"][0] > 0
        assert comparison["second"]["uplift"]["interval"][0] > 0


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
