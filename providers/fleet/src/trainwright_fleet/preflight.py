"""Checks a rented machine after its installation: the disk, the sandbox, the trainer and the evaluator."""

import importlib
import json
import shutil
import sys
from typing import Any

from trainwright import InfrastructureFault, Registry, TrainwrightError, check_sandbox

_MIN_FREE_GB = 5


def check(tables: dict[str, dict[str, Any]], modules: list[str], unsafe: bool) -> None:
    """Raise TrainwrightError if this machine cannot run jobs. `tables` has a config table for each kind of plugin."""
    free_gb = shutil.disk_usage(".").free / 1e9
    if free_gb < _MIN_FREE_GB:
        raise InfrastructureFault(f"the disk has only {free_gb:.1f} GB free, and a job needs {_MIN_FREE_GB} GB")
    check_sandbox(unsafe_no_sandbox=unsafe)
    registry = Registry(map(importlib.import_module, modules))
    for kind, table in tables.items():
        print(registry.build(kind, table).set_up(), flush=True)


if __name__ == "__main__":
    try:
        check(**json.loads(sys.argv[1]))
    except TrainwrightError as error:
        sys.exit(str(error))
