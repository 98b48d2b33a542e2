"""The `dataset` family makes a task from the user's own file of questions and answers.

graders.py and environment.py.txt are copied into the starter job. Changing either one, even a comment, changes what
the agent sees and the keys of stored jobs.
"""

from collections.abc import Callable

from trainwright import Family, hookimpl
from trainwright_dataset.config import DatasetConfig, DatasetInfo, ReadOptions
from trainwright_dataset.family import Dataset
from trainwright_dataset.splits import Splits

__all__ = ["Dataset", "DatasetConfig", "DatasetInfo", "ReadOptions", "Splits"]

# These aliases keep the imports of version 0.1.0 working.
Found = DatasetInfo
Stock = Splits


@hookimpl
def register_task_families(register: Callable[[type[Family]], None]) -> None:
    register(Dataset)
