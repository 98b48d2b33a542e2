"""Runs 500 simulated jobs on a faulty cloud, and kills the workers 20 times, once for two simulated hours.

Usage: python tests/benchmarks/fleet_chaos.py [SEED]
"""

import json
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "doubles"))

from chaos import assert_nothing_lost_or_leaked, run_with_chaos

if __name__ == "__main__":
    seed = int(sys.argv[1]) if len(sys.argv) > 1 else 0
    with tempfile.TemporaryDirectory() as home:
        report = run_with_chaos(Path(home), jobs=500, kills=20, seed=seed, outage_hours=2)
    print(json.dumps(report, indent=1))
    assert_nothing_lost_or_leaked(report, 500)
