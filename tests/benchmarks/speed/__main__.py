"""Times four workloads beside the fastest configuration of each peer, on the CPU or on an NVIDIA GPU.

Usage: python tests/benchmarks/speed DATA FOLDER [WORKLOAD ...] [--random-qwen]

The workloads are `long`, `short`, `sft` and `scoring`, and public_data.py describes DATA. The benchmark needs an idle
machine, `pip install trl==1.20.0`, and `llama-server` on the PATH for that peer. Build it for this CPU, because
conda-forge's build uses no AVX and is many times slower.

FOLDER keeps the trials that choose each peer's configuration. The compared runs are always new: Trainwright's, each
peer's, and Trainwright's again.
"""

import argparse
import asyncio
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
sys.path[:0] = SEARCH_PATH = [str(HERE), str(HERE.parent), str(HERE.parents[1] / "doubles")]

import metered  # noqa: E402
import peer_evaluators  # noqa: E402
import public_data  # noqa: E402
import torch  # noqa: E402
import trl_trainer  # noqa: E402
from workloads import workloads  # noqa: E402

import trainwright as tw  # noqa: E402
from random_models import save_random_qwen  # noqa: E402

OURS = {"type": "metered"}
ON_GPU = torch.cuda.is_available()
TRIAL_ITEMS = 256 if ON_GPU else 64
MAX_PEAK_GB = 4
OPENMP_DEFAULT_SPINS = "300000"


class Run(NamedTuple):
    seconds: float
    scores: tuple[float, ...]
    flops: float = 0
    peak_gb: float = 0

    def __str__(self):
        return f"{self.seconds:.1f} s, score {statistics.fmean(self.scores):.3f}"


def matrix_throughput(dtype):
    """Return the operations per second of large matrix products, as the median of several short measurements."""
    device, size = ("cuda", 8192) if ON_GPU else ("cpu", 1024)
    matrix, rates = torch.randn(size, size, dtype=getattr(torch, dtype), device=device), []
    for _ in range(15):
        started, count = time.perf_counter(), 0
        while time.perf_counter() - started < 0.2:
            (matrix @ matrix)[0, 0].item()
            count += 1
        rates.append(count * 2 * size**3 / (time.perf_counter() - started))
    return statistics.median(rates)


async def run_once(workload, side, model, *, trial=False):
    """Run the workload in a new home, with `side` as the config table of its trainer or its evaluator."""
    with tempfile.TemporaryDirectory() as home:
        task_file = Path(home, "task.json")
        os.environ["METER_FOLDER"] = home
        # The torch plugin shortens OpenMP's spinning for every process. The peers get their usual setting.
        os.environ.pop("GOMP_SPINCOUNT", None)
        if side["type"] != OURS["type"]:
            os.environ["GOMP_SPINCOUNT"] = OPENMP_DEFAULT_SPINS
        written = workload.task | ({"models": [model]} if model else {})
        if trial:
            written["eval_items"] = 2 if workload.trial_steps else TRIAL_ITEMS
        task_file.write_text(json.dumps(written))

        role = "inner" if workload.trial_steps else "evaluator"
        settings = tw.Settings(home=home, eval={"seed": "benchmark"}, **{"evaluator": OURS, role: side})
        async with tw.Engine(settings, registry=tw.Registry([metered, peer_evaluators, trl_trainer])) as engine:
            task = engine.task(str(task_file))
            if workload.trial_steps:
                files = workload.files(engine.family(task), task, workload.trial_steps if trial else None)
                verdict = await engine.validate_files(task, files)
                assert verdict.ok, verdict.problems
                episode = await engine.run_job(task, verdict.job, 0, author="benchmark")
                assert episode.status == "completed", (episode.error, Path(episode.path, "job.log").read_text())
                seconds, scores = episode.train_seconds, episode.result.scores
            else:
                result = (await engine.score_base_model(task, task.models[0], "hidden")).result
                seconds, scores = result.eval_seconds, result.scores
        return Run(
            seconds, scores, **(json.loads(Path(home, role).read_text()) if side["type"] == OURS["type"] else {})
        )


async def fastest_peers(workload, model, folder):
    """Return the fastest configuration of each peer, after any trials that `folder` does not have yet."""
    path = folder / f"{workload.name}{'-random' if model else ''}-trials.json"
    seconds = json.loads(path.read_text()) if path.exists() else {}
    for peer in workload.peers:
        if json.dumps(peer) not in seconds:
            seconds[json.dumps(peer)] = (await run_once(workload, peer, model, trial=True)).seconds
            path.write_text(json.dumps(seconds))
        print(f"  trial of {peer}: {seconds[json.dumps(peer)]:.1f} s", flush=True)
    slowest_first = sorted(workload.peers, key=lambda peer: -seconds[json.dumps(peer)])
    return list({peer["type"]: peer for peer in slowest_first}.values())


async def compare(workload, model, folder, throughput):
    """Print the comparison, and return the requirements that it misses."""
    print(workload.name, flush=True)
    peers = await fastest_peers(workload, model, folder)
    # Scoring is compared at 16 bits where the peers have them too. A CPU's default of float32 must be ahead as well.
    in_bfloat16 = not (workload.trial_steps or ON_GPU) and workload.peers[0]["dtype"] == "bfloat16"
    first = await run_once(workload, OURS | {"dtype": "bfloat16"} if in_bfloat16 else OURS, model)
    theirs = [await run_once(workload, peer, model) for peer in peers]
    second = await run_once(workload, OURS, model)

    seconds = first.seconds if in_bfloat16 else (first.seconds + second.seconds) / 2
    peak_gb = max(first.peak_gb, second.peak_gb)
    share = first.flops / seconds / throughput
    runs = f"{first}; {'in float32' if in_bfloat16 else 'again'} {second}"
    print(f"  Trainwright: {runs}; {share:.0%} of the matrix throughput, {peak_gb:.2f} GB")
    misses = [f"{workload.name} took {peak_gb:.1f} GB"] if peak_gb >= MAX_PEAK_GB and not (model or ON_GPU) else []
    for peer, run in zip(peers, theirs, strict=True):
        ratio, (low, high) = run.seconds / seconds, tw.paired_interval(first.scores, run.scores)
        print(f"  {peer}: {run}; ratio {ratio:.2f}; our score differs by {low:+.3f} to {high:+.3f}", flush=True)
        if in_bfloat16:
            print(f"    the ratio in float32 is {run.seconds / second.seconds:.2f}", flush=True)
            ratio = min(ratio, run.seconds / second.seconds)
        if ratio < workload.required:
            misses.append(f"{workload.name} is {ratio:.2f} times as fast as {peer['type']}, not {workload.required}")
        if high < 0:
            misses.append(f"{workload.name} scores lower than under {peer['type']}")
    return misses


async def main(arguments):
    os.environ["PYTHONPATH"] = os.pathsep.join(SEARCH_PATH)  # The runner imports the peers too.
    data, folder = arguments.data.resolve(), arguments.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    gsm8k, banking77 = public_data.gsm8k(data), public_data.banking77(data)
    model = save_random_qwen(folder / "model", [gsm8k.train, banking77.train]) if arguments.random_qwen else None

    rates = {dtype: matrix_throughput(dtype) for dtype in ("float32", "bfloat16")}
    print("matrix throughput:", ", ".join(f"{rate / 1e9:.0f} GFLOP/s in {dtype}" for dtype, rate in rates.items()))
    throughput = max(rates.values())
    dtypes = [dtype for dtype, rate in rates.items() if rate > throughput / 2]

    misses = []
    for workload in workloads(gsm8k, banking77, dtypes, on_gpu=ON_GPU, random_weights=arguments.random_qwen):
        if workload.name in arguments.workloads or not arguments.workloads:
            misses += await compare(workload, model, folder, throughput)
    sys.exit("\n".join(misses) or None)


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("data", type=Path)
parser.add_argument("folder", type=Path)
parser.add_argument("workloads", nargs="*")
parser.add_argument("--random-qwen", action="store_true", help="use random weights in the shape of Qwen3-0.6B")
asyncio.run(main(parser.parse_args()))
