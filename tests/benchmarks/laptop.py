"""Does the outer loop of docs/examples/laptop.toml learn? Give it a folder for the home; run again, it goes on.

The comparison was fixed before any outer run on real jobs:
- three outer seeds, all from one imitation of the search agent, which is "the start";
- each final checkpoint against the start, in pairs, on the test split and on a training seed that no run has used;
- the targets, over the training families, each with its interval above zero: reward up by 0.05, and an uplift;
- triage is measured the same way, and has no target;
- best-of-N is the job with the best training reward among as many as the run trained, drawn at random from the grid.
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
FRESH_TRAINING_SEED = 1000
EPISODES, TRIAGE_EPISODES = 24, 12


def engine_of(home, *overrides):
    return tw.Engine(tw.load_settings(EXAMPLES / "laptop.toml", [f"home={home}", *overrides]))


async def train(home, seed):
    """The home's first run holds the start."""
    async with engine_of(home) as engine:
        runs = engine.home.runs
        first = runs.matching()[:1]
        real = [run for run in runs.matching() if runs.settings(run)["provider"]["type"] == "local"]
        earlier = next((run for run in real if runs.settings(run)["seed"] == seed), None)
    origin = [f"outer.start_from={run}:0" for run in first if run != earlier]
    async with engine_of(home, f"seed={seed}", *origin) as engine:
        run = await engine.train(earlier)
        episodes = [engine.home.episodes.get(id) for step in run["steps"] for id in step["episode_ids"]]
    jobs = {(episode.task.name, episode.job_hash) for episode in episodes if episode.passed}
    print(
        f"seed {seed}, {len(jobs)} distinct jobs:", *(f"{step['mean_reward']:.3f}" for step in run["steps"]), flush=True
    )
    return {**run, "distinct_jobs": len(jobs)}


async def play(engine, task, point, seed):
    search = engine.registry.get("agent", "search")
    only = search(search.Config(**{key: [value] for key, value in point}))
    return await engine.run_episode(task, only.policy(engine.family(task), task, 0), seed)


def tasks_of(engine, specs):
    return [engine.task(str(spec)).shortened(engine.settings.outer.max_job_steps) for spec in specs]


async def best_of(home, count):
    """The reward and score on the test split of the job that a search picks, as a mean over many searches."""
    async with engine_of(home) as engine, engine_of(home, "eval.split=test") as testing:
        axes = [[(key, value) for value in values] for key, values in engine.settings.agent.model_extra.items()]
        grid, tasks, found = list(itertools.product(*axes)), tasks_of(engine, engine.settings.outer.tasks), []
        for task in tasks:
            tried = await tw.together(play(engine, task, point, engine.settings.outer.training_seed) for point in grid)
            rng, size = random.Random(0), min(len(grid), round(count / len(tasks)))
            picks = [max(rng.sample(range(len(grid)), size), key=lambda n: tried[n].reward) for _ in range(1000)]
            scored = await tw.together(play(testing, task, grid[n], FRESH_TRAINING_SEED) for n in sorted(set(picks)))
            found += [dict(zip(sorted(set(picks)), scored, strict=True))[n] for n in picks]
    return {name: statistics.fmean(getattr(episode, name) for episode in found) for name in ("reward", "post")}


def shown(found):
    return "{:+.3f} ({:+.3f} to {:+.3f})".format(found["mean"], *found["interval"])


async def main(home):
    runs, results = [await train(home, seed) for seed in OUTER_SEEDS], {}
    async with engine_of(home, "eval.split=test") as engine:
        start = f"{engine.home.runs.matching()[0]}:0"
        trained, triage = engine.settings.outer.tasks, [EXAMPLES / "laptop/triage.task.toml"]
        for name, specs, count in (("trained", trained, EPISODES), ("triage", triage, TRIAGE_EPISODES)):
            for seed, run in zip(OUTER_SEEDS, runs, strict=True):
                results[f"{name} {seed}"] = found = await evidence.compare(
                    engine, start, run["id"], tasks_of(engine, specs), episodes=count, training_seed=FRESH_TRAINING_SEED
                )
                before, after, gain = found["first"], found["second"], found["difference"]["reward"]
                print(
                    f"{name}, seed {seed}: reward {before['reward']['mean']:.3f} -> {after['reward']['mean']:.3f},",
                    f"{shown(gain)}; post {before['post']['mean']:.3f} -> {after['post']['mean']:.3f};",
                    f"uplift {shown(after['uplift'])}",
                    flush=True,
                )
    for count in sorted({run["distinct_jobs"] for run in runs}):
        results[f"best of {count}"] = best = await best_of(home, count)
        print(f"best of {count}: reward {best['reward']:.3f}, post {best['post']:.3f}", flush=True)
    Path(home, "results.json").write_text(json.dumps({"runs": runs, **results}, indent=1))
    for found in (results[f"trained {seed}"] for seed in OUTER_SEEDS):
        gain = found["difference"]["reward"]
        assert gain["mean"] >= 0.05 and gain["interval"][0] > 0 and found["second"]["uplift"]["interval"][0] > 0


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
