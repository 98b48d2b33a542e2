"""Turns a loaded taskset into what a task needs, and tries it in the sandbox before anything is spent on it."""

import copy
import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from trainwright import ConfigError, Guest, InfrastructureFault, Item, Rollout, installed_libraries, wait_for
from trainwright_verifiers.config import TasksetInfo, TasksetOptions
from trainwright_verifiers.pruning import imported_packages, without_tasks
from trainwright_verifiers.scoring import SandboxedTaskset
from trainwright_verifiers.splits import HELD_OUT_SPLITS, hash_of_splits
from trainwright_verifiers.templates import render

if TYPE_CHECKING:
    from trainwright_verifiers.loading import LoadedTaskset

ENVIRONMENT_FILE = "environment.py"
TRAIN_FILE = "data/train.jsonl"
_MOST_CHARACTERS = 4_000_000
_TRIED_ITEMS = 4
_FEWEST_TRAIN_ITEMS = 8
_SHORTEST_TELLING_TEXT = 8


def inspect_taskset(
    taskset: "LoadedTaskset", splits: Mapping[str, Sequence[Item]], options: TasksetOptions, guest: Guest
) -> TasksetInfo:
    """Describe a taskset. Raises ConfigError if its tools and rewards do not work in the sandbox."""
    package = _package_without_tasks(taskset, guest)
    train = splits["train"]
    field = options.answer or "answer"
    has_field = all(isinstance(item["data"].get(field), str | int | float) for item in train)
    if options.answer and not has_field:
        raise ConfigError(f"options: answer: not every task's data has text or a number under {field!r}")

    empty, answered = _try_rewards(guest, _environment(taskset, package, None), train, field if has_field else None)
    low, high = options.reward_range or (0.0, max(1.0, sum(max(0.0, weight) for weight in taskset.weights.values())))
    if low >= high:
        raise ConfigError("options: reward_range: the first number must be below the second")
    is_right_reply = has_field and all(after > before for before, after in zip(empty, answered, strict=True))
    if options.answer and not is_right_reply:
        raise ConfigError(f"options: answer: replying with {field} earns no more than an empty reply")

    answer_field = field if is_right_reply else None
    files = _environment(taskset, package, answer_field)
    notes = []
    if (low, high) != (0, 1):
        notes.append(f"A reward of {low:g} counts as a score of 0, and a reward of {high:g} as 1.")
    if len(train) < _FEWEST_TRAIN_ITEMS:
        notes.append(f"A job needs {_FEWEST_TRAIN_ITEMS} different tasks, so it must make its own.")
    if leaked := _count_visible_answers(package, splits, field):
        notes.append(
            f"The code and data of the tools and rewards, which a job can read, hold the prompt or the answer of "
            f"{leaked} held-out tasks. A job that trains on them will score too high."
        )
    return TasksetInfo(
        files=files,
        libraries=guest.libraries[1:],
        tasks_hash=hash_of_splits(taskset),
        example=with_answer(train[0], answer_field),
        tools=taskset.tools,
        rewards=tuple(taskset.weights),
        reward_range=(low, high),
        answer_field=answer_field,
        has_solve=taskset.has_solve,
        notes=tuple(notes),
    )


def with_answer(item: Item, answer_field: str | None) -> Item:
    """Return the item with a right reply under "answer" if one is known, and otherwise without that key."""
    answer = {"answer": item["data"][answer_field]} if answer_field else {}
    return {key: value for key, value in item.items() if key != "answer"} | answer


def train_file(items: Sequence[Item]) -> dict[str, str]:
    return {TRAIN_FILE: "".join(json.dumps(item["data"]) + "\n" for item in items)}


def _package_without_tasks(taskset: "LoadedTaskset", guest: Guest) -> dict[str, str]:
    importable = installed_libraries(guest.libraries).modules
    if taskset.module in importable:
        raise ConfigError(f"libraries: a job could import {taskset.module}, which makes this task's hidden items")
    package = {}
    for name, text in without_tasks(taskset.files, taskset.classes, (taskset.task_class, taskset.data_class)).items():
        if text is None:
            raise ConfigError(f"the taskset's tools or rewards need {name}, but a job can hold only text files")
        needed = imported_packages(text) if name.endswith(".py") else set()
        if missing := sorted(needed - importable - {taskset.module}):
            raise ConfigError(f"the taskset's {name} imports {missing[0]}: add libraries = {json.dumps(missing)}")
        package[name] = text
    if (size := sum(map(len, package.values()))) > _MOST_CHARACTERS:
        raise ConfigError(
            f"the taskset's tools and rewards need {size} characters of files, of {_MOST_CHARACTERS} allowed"
        )
    return package


def _environment(taskset: "LoadedTaskset", package: Mapping[str, str], answer_field: str | None) -> dict[str, str]:
    source = render(
        "taskset.py",
        module=taskset.module,
        taskset_class=taskset.classes[0],
        task_module=taskset.task_module,
        task_class=taskset.task_class,
        data_module=taskset.data_module,
        data_class=taskset.data_class,
        config=repr(taskset.config_json),
        answer=f"self.data.{answer_field}" if answer_field else "None",
    )
    return {**package, ENVIRONMENT_FILE: source}


def _try_rewards(
    guest: Guest, files: Mapping[str, str], train: Sequence[Item], answer_field: str | None
) -> tuple[list[float], list[float]]:
    """Return the rewards of an empty reply and of the presumed answer, on a few train items."""
    items = train[:_TRIED_ITEMS]
    sandbox = SandboxedTaskset(guest, {**files, **train_file(items)})

    def reward(item: Item, reply: str) -> float:
        return float(wait_for(sandbox.reward(copy.deepcopy(item), Rollout(reply, "answer"))))

    try:
        replies = [str(item["data"][answer_field]) if answer_field else "no idea" for item in items]
        return [reward(item, "") for item in items], list(map(reward, items, replies))
    except InfrastructureFault as fault:
        raise ConfigError(str(fault)) from None
    finally:
        sandbox.close()


def _count_visible_answers(package: Mapping[str, str], splits: Mapping[str, Sequence[Item]], field: str) -> int:
    visible = "\n".join(package.values())
    shared = {str(text) for item in splits["train"] for text in (item["prompt"], item["data"].get(field))}

    def is_visible(item: Item) -> bool:
        texts = {item["prompt"], str(item["data"].get(field))} - shared
        return any(len(text) >= _SHORTEST_TELLING_TEXT and text in visible for text in texts)

    return sum(is_visible(item) for name in HELD_OUT_SPLITS for item in splits[name])
