"""Run on a rented machine after its install: can it confine a job, and do the trainer and the evaluator work?"""

import importlib
import json
import shutil
import sys
from typing import Any

from trainwright.errors import InfrastructureFault, TrainwrightError
from trainwright.registry import Registry
from trainwright.sandbox.host import Sandbox, SandboxUnavailable

_LEAST_FREE_GB = 5


def check(tables: dict[str, Any], modules: list[str], unsafe: bool) -> None:
    if (free := shutil.disk_usage(".").free / 1e9) < _LEAST_FREE_GB:
        raise InfrastructureFault(f"its disk has only {free:.1f} GB free")
    Sandbox({}, unsafe=unsafe).close()
    registry = Registry(map(importlib.import_module, modules))
    for kind, table in tables.items():
        plugin = registry.get(kind, table.pop("type"))
        print(plugin(plugin.Config(**table)).set_up(), flush=True)


if __name__ == "__main__":
    try:
        check(**json.loads(sys.argv[1]))
    except (TrainwrightError, SandboxUnavailable) as error:
        sys.exit(str(error))
