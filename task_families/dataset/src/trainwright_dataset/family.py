"""The `dataset` family: its prompt, grading, limits and starter job."""

import json
import math
import random
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from trainwright import ConfigError, Family, Item, Level, Rollout, Solution, Table, Task, four_levels
from trainwright_dataset.config import BUILT_IN_GRADERS, DatasetConfig, DatasetInfo
from trainwright_dataset.graders import matches, plain
from trainwright_dataset.rows import RowReader
from trainwright_dataset.splits import Splits, file_hash, load_splits, read_items
from trainwright_dataset.summary import summarize
from trainwright_dataset.user_code import build_environment, load_definitions, read_code

_DEFAULT_EVAL_ITEMS = 256
_MAX_INFERRED_CHOICES = 64
_MAX_CONTEXT_TOKENS = 16_384
_ANSWER_INSTRUCTIONS = {
    "exact": "Give only the answer.",
    "numeric": "Give only the number.",
    "choice": "Answer with one of: {choices}.",
}
_GRADING_RULES = {
    "exact": "1 if the answer is exactly right, whatever its case and spacing.",
    "numeric": "1 if the answer is one number, within {tolerance:g} of the right one.",
    "choice": "1 if the answer is the right one of the choices, and nothing more.",
}


def _make_levels() -> dict[str, Level]:
    """Return the levels. They differ only in their models, because the user's file sets the difficulty."""
    levels = {}
    for name, level in four_levels("Teach the model to answer these questions.", calls=(0, 0, 0, 0)).items():
        if name != "hard":
            limits = level.limits.model_copy(update={"max_steps": 100})
            levels[name] = level.model_copy(update={"limits": limits})
    return levels


class Dataset(Family):
    """A family whose items are the rows of a CSV, TSV or JSON Lines file.

    Load its task with `Engine.task` first. The constructor raises ConfigError if the options have not been completed
    in that way.
    """

    name = "dataset"
    Config = DatasetConfig
    config: DatasetConfig
    levels = _make_levels()

    def __init__(self, config: Table | None = None) -> None:
        super().__init__(config)
        if self.config.found is None:
            raise ConfigError("a dataset is read from a task file: load that file with Engine.task")
        self._info = self.config.found
        self._user_definitions = load_definitions(self._info.source)
        self._grader_options = {"tolerance": self.config.tolerance, "choices": list(self._info.choices)}
        self.tools = [self._user_definitions[name] for name in self.config.tools]
        self.system_prompt = _system_prompt(self.config, self._info)
        if self.config.grader in BUILT_IN_GRADERS:
            self.grading = _GRADING_RULES[self.config.grader].format(tolerance=self.config.tolerance)
        else:
            self.grading = f"From 0 to 1, by the user's function:\n\n```python\n{self._info.source}\n```"

    @classmethod
    def settle(cls, written: dict[str, Any], folder: Path) -> dict[str, Any]:
        """Read the user's files, and complete the task's label, limits, `eval_items` and options from them."""
        path = (folder / Path(str(written["options"]["file"])).expanduser()).resolve()
        options = written["options"] | {"file": str(path), "found": None}
        config = DatasetConfig(**options)
        sha256 = file_hash(path)
        source = read_code(config, folder)
        splits = load_splits(config.read_options(), sha256)
        train = [json.loads(line) for line in splits.lines["train"]]
        choices: tuple[str, ...] = ()
        if config.grader == "choice":
            choices = config.choices or _infer_choices(train)
        info = DatasetInfo(sha256=sha256, example=train[0], choices=choices, source=source)
        return {
            "label": path.stem,
            **written,
            "eval_items": _choose_eval_items(written.get("eval_items"), splits),
            "limits": _default_limits(config, info, train) | written["limits"],
            "options": options | {"found": info.model_dump(mode="json")},
        }

    def identity(self) -> dict[str, Any]:
        """Leave out the paths and `train_rows`, which do not change a baseline. `found` covers the files' contents."""
        return {key: value for key, value in super().identity().items() if key not in ("file", "code", "train_rows")}

    def split(self, name: str, count: int) -> list[Item]:
        return [json.loads(line) for line in self._splits.lines[name][:count]]

    def data(self) -> Mapping[str, str]:
        # The first train row is the worked example, so jobs do not get it as data.
        return {"data/train.jsonl": "\n".join(self._splits.lines["train"][1:]) + "\n"}

    def item(self, level: str, rng: random.Random) -> Item:
        return dict(json.loads(rng.choice(self._splits.lines["train"])))

    def example(self, level: str) -> Item:
        return dict(self._info.example)

    def grade(self, item: Item, rollout: Rollout) -> float:
        if self.config.grader in BUILT_IN_GRADERS:
            return float(matches(self.config.grader, rollout.answer, str(item["answer"]), self._grader_options))
        return float(self._user_definitions[self.config.grader](item, rollout))

    def solve(self, item: Item) -> Solution:
        if "solve" not in self._user_definitions:
            return [], item["answer"]
        solution: Solution = self._user_definitions["solve"](item)
        return solution

    def starter(self, task: Task) -> Mapping[str, str]:
        return self._job_files(task, steps=8, learning_rate=0.00001, well_formed_weight=0.0)

    def reference(self, task: Task) -> Mapping[str, str]:
        if task.models[0].dialect == "compact":
            return self._job_files(task, steps=24, learning_rate=0.0003, well_formed_weight=0.1)
        return self._job_files(task, steps=40, learning_rate=0.0001, well_formed_weight=0.1)

    def remark(self, task: Task) -> str:
        return summarize(Path(self.config.file).name, self._splits, task.eval_items)

    def questions(self, path: Path) -> Iterator[Item]:
        """Read a table that has the task's columns. A .txt or .jsonl file may hold one question on each line."""
        config = self.config
        try:
            reader = RowReader(path, config, required=[*config.prompt, *config.keep], optional=[config.answer])
            items = [parsed.item for parsed in read_items(reader, config) if "prompt" in parsed.item]
        except ConfigError:
            if path.suffix.lower() not in (".txt", ".jsonl"):
                raise
            return super().questions(path)
        return iter(items)

    @property
    def _splits(self) -> Splits:
        return load_splits(self.config.read_options(), self._info.sha256)

    def _job_files(self, task: Task, steps: int, learning_rate: float, well_formed_weight: float) -> dict[str, str]:
        return {
            "environment.py": build_environment(self.config, self._info.source, self._grader_options),
            "job.toml": task.job_toml(
                steps=steps,
                batch_size=64,
                group_size=8,
                learning_rate=learning_rate,
                temperature=1.0,
                rubric={"graded": 1.0, "well_formed": well_formed_weight},
            ),
        }


def _system_prompt(config: DatasetConfig, info: DatasetInfo) -> str:
    template = _ANSWER_INSTRUCTIONS.get(config.grader, _ANSWER_INSTRUCTIONS["exact"])
    instruction = template.format(choices=", ".join(info.choices))
    if not config.system_prompt:
        return instruction
    if config.grader == "choice":
        return f"{config.system_prompt} {instruction}"
    return config.system_prompt


def _infer_choices(train: list[Item]) -> tuple[str, ...]:
    """Return the distinct answers of the train split, with one spelling for each."""
    spellings = {plain(answer): answer for answer in sorted({item["answer"] for item in train})}
    if len(spellings) > _MAX_INFERRED_CHOICES:
        raise ConfigError(
            f'there are over {_MAX_INFERRED_CHOICES} different answers: list choices, or set grader = "exact"'
        )
    return tuple(spellings[key] for key in sorted(spellings))


def _choose_eval_items(requested: int | None, splits: Splits) -> int:
    if requested is None:
        return min(_DEFAULT_EVAL_ITEMS, splits.max_eval_items)
    if requested > splits.max_eval_items:
        raise ConfigError(f"eval_items: this file allows at most {splits.max_eval_items}: lower it, or add rows")
    return requested


def _default_limits(config: DatasetConfig, info: DatasetInfo, train: list[Item]) -> dict[str, int]:
    """Return limits that fit the longest train answer, and a prompt 1.5 times as long as the longest train prompt.

    Lengths are counted in bytes, which is safe because a token is at least one byte.
    """
    longest_prompt = max(len(item["prompt"].encode()) for item in train)
    longest_answer = max(len(item["answer"].encode()) for item in train)
    if config.tools:
        turns, reply_tokens = 6, max(longest_answer, 48) + 16
    else:
        turns, reply_tokens = 1, min(longest_answer + 8, 1024)
    preamble = f"{config.system_prompt} {info.example} {info.choices}"
    preamble_tokens = len(preamble.encode()) + 128 + 512 * len(config.tools)
    tool_result_tokens = (turns - 1) * 128
    needed = int(preamble_tokens + 1.5 * longest_prompt + turns * reply_tokens + tool_result_tokens)
    context_tokens = min(_MAX_CONTEXT_TOKENS, 128 * math.ceil(needed / 128))
    return {"max_turns": turns, "max_tokens": reply_tokens, "context_tokens": context_tokens}
