"""Trains calc_chain's reference job as plain Python and as a verifiers environment, and compares the test scores.

Usage: environment_forms.py HOME

If the benchmark is interrupted, run it with the same home to resume it.
"""

import asyncio
import statistics
import sys
from pathlib import Path

import trainwright as tw

SEEDS = range(3)


async def main(home):
    print("| Form | Baseline | Trained, by seed | Mean | Training time |\n|---|---|---|---|---|")
    async with tw.Engine(tw.Settings(home=home, eval={"split": "test"})) as engine:
        for form in ("python", "verifiers"):
            task_file = Path(engine.home.path, f"{form}.toml")
            task_file.write_text(f'family = "calc_chain"\nenvironment = "{form}"\n')
            task = engine.task(str(task_file))
            episodes = [await engine.run_episode(task, engine.policy(task, seed), seed) for seed in SEEDS]
            assert all(episode.status == "completed" for episode in episodes), [episode.error for episode in episodes]
            scores = [episode.post for episode in episodes]
            cells = [
                f"`{form}`",
                f"{episodes[0].pre:.2f}",
                ", ".join(f"{score:.2f}" for score in scores),
                f"{statistics.fmean(scores):.2f}",
                f"{statistics.fmean(episode.train_seconds for episode in episodes):.0f} s",
            ]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
