"""Times `trainwright run` in three new homes, and checks that each episode improves the small model.

Usage: python tests/benchmarks/first_episode.py [OPTIONS FOR trainwright run]

Each home has its own eval seed, and each episode has a different training seed.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time


def run_in_new_home(seed, options):
    """Play one episode, and return its JSON summary."""
    command = [sys.executable, "-m", "trainwright", "run", "--json", "--seed", str(seed), *options]
    with tempfile.TemporaryDirectory() as folder:
        return json.loads(subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=True).stdout)


def main(options):
    uplifts = []
    for seed in range(3):
        started = time.perf_counter()
        episode = run_in_new_home(seed, options)
        total_seconds = time.perf_counter() - started
        low, high = episode["uplift_ci"]
        print(
            f"seed {episode['seed']}: {episode['pre']:.3f} -> {episode['post']:.3f},",
            f"uplift {episode['uplift']:+.3f} [{low:+.3f}, {high:+.3f}],",
            f"{episode['train_seconds']:.0f} s of training, {total_seconds:.0f} s in all",
        )
        assert (episode["eval_items"], episode["simulated"]) == (128, False)
        assert low > 0
        uplifts.append(episode["uplift"])
    mean_uplift = statistics.fmean(uplifts)
    print(f"mean uplift {mean_uplift:+.3f}")
    assert mean_uplift >= 0.15


if __name__ == "__main__":
    main(sys.argv[1:])
