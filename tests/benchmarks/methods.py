"""Trains with `grpo`, with `sft`, and with `sft` and then `grpo`, for the same time, and scores each on the test split.

Usage: python tests/benchmarks/methods.py DATA HOME SECONDS NAME

NAME is `calc_chain`, `banking77` or a domain of CLINC150. See public_data.py for DATA. Use an idle machine.
"""

import asyncio
import sys
import tomllib
from pathlib import Path

import public_data
import tomlkit

import trainwright as tw

MANY_STEPS = 5000
"""More steps than any stage has time for, so that `max_seconds` ends each stage."""
SFT = {"method": "sft", "batch_size": 16, "learning_rate": 1e-3}
GRPO_AFTER_SFT = {"method": "grpo", "batch_size": 32, "group_size": 8, "learning_rate": 5e-5}
SFT_LORA = {"prime_rl": {"trainer": {"model": {"lora": {"rank": 32}}}}}
SHARE_FOR_SFT = 2 / 3


def load_task(engine, data, home, name):
    limits = {"max_steps": 2 * MANY_STEPS, "train_seconds": 7200}
    written = {"family": name, "methods": ["sft", "grpo"], "limits": limits}
    if name != "calc_chain":
        rows = public_data.find(data, name, home / "data")
        options = {"file": str(rows.train), "test_file": str(rows.test), "prompt": rows.prompt, "answer": rows.answer}
        written |= {"family": "dataset", "options": options}
    path = home / f"{name}.task.toml"
    path.write_text(tomlkit.dumps(written))
    return engine.task(str(path))


def jobs(family, task, seconds):
    """Yield the name and the files of each job. GRPO alone has the settings of the family's own reference job."""
    files = dict(family.reference(task.model_copy(update={"methods": ("grpo",)})))
    reference = tomllib.loads(files["job.toml"])

    def job(top_level, *stages):
        tables = [keys | {"steps": MANY_STEPS, "max_seconds": share * seconds} for keys, share in stages]
        return files | {"job.toml": tomlkit.dumps(reference | top_level | {"stage": tables})}

    yield "grpo", job({}, ({"method": "grpo"}, 1))
    yield "sft", job(SFT_LORA, (SFT, 1))
    yield "sft, then grpo", job(SFT_LORA, (SFT, SHARE_FOR_SFT), (GRPO_AFTER_SFT, 1 - SHARE_FOR_SFT))


async def main(data, home, seconds, name):
    home.mkdir(parents=True, exist_ok=True)
    async with tw.Engine(tw.Settings(home=home, eval={"split": "test"})) as engine:
        task = load_task(engine, data, home, name)
        for method, files in jobs(engine.family(task), task, seconds):
            verdict = await engine.validate_files(task, files)
            assert verdict.ok, verdict.problems
            episode = await engine.run_job(task, verdict.job, 0, author="benchmark")
            assert episode.status == "completed", episode.error
            low, high = tw.wilson_interval(episode.result.scores)
            steps = len(tw.read_json_lines(Path(episode.path, "metrics.jsonl")))
            print(
                f"{name}, {method}: {episode.pre:.3f} -> {episode.post:.3f} ({low:.3f} to {high:.3f})",
                f"on {len(episode.result.scores)} items, after {steps} steps in {episode.train_seconds:.0f} s",
                flush=True,
            )


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve(), float(sys.argv[3]), sys.argv[4]))
