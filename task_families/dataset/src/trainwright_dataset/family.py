"""The `dataset` family: its prompt, its grading and its splits."""

import json
import random
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from trainwright import ConfigError, Family, Item, Level, Rollout, Solution, Table, Task, four_levels, wait_for
from trainwright_dataset import jobs
from trainwright_dataset.answers import (
    AnswerFormat,
    infer_choices,
    infer_grader,
    read_items,
    survey_answers,
    survey_rows,
)
from trainwright_dataset.config import BUILT_IN_GRADERS, DatasetConfig, DatasetInfo
from trainwright_dataset.graders import Grader
from trainwright_dataset.limits import default_limits
from trainwright_dataset.rows import RowReader, content_hash, locate_files, short_name
from trainwright_dataset.splits import DEFAULT_EVAL_ITEMS, FileHashes, Splits, load_splits
from trainwright_dataset.summary import summarize
from trainwright_dataset.user_code import load_definitions, read_code

_VERSION = 2
_VERSION_1_TRAIN_ROWS = 20_000
_MAX_STEPS = 100_000
_MAX_CHOICES_LISTED_BY_DEFAULT = 20
_ANSWER_INSTRUCTIONS = {
    "exact": "Give only the answer.",
    "numeric": "Give only the number.",
    "choice": "Give only the label.",
    "json": "Give only the JSON.",
}
_WORKED_INSTRUCTION = "Work step by step. End with #### and the answer."
_GRADING_RULES = {
    "exact": "1 if the answer is exactly right, whatever its case and spacing.",
    "numeric": "1 if the reply gives one number as its answer, within {tolerance:g} of the right one.",
    "choice": "1 if the answer is the right one of the choices, and nothing more.",
    "json": "The share of the fields, in the reply's JSON or the right JSON, that are equal in both.",
}


def _make_levels() -> dict[str, Level]:
    """Return the levels. They differ only in their models, because the user's file sets the difficulty."""
    usual = four_levels("Teach the model to answer these questions.", calls=(0, 0, 0, 0))
    return {name: level.with_limits(max_steps=_MAX_STEPS) for name, level in usual.items() if name != "hard"}


class Dataset(Family):
    """A family whose items are the rows of the user's files, or of a Hugging Face data set.

    Load its task with `Engine.task` first. The constructor raises ConfigError if the options have not been completed
    in that way.
    """

    name = "dataset"
    version = _VERSION
    Config = DatasetConfig
    config: DatasetConfig
    levels = _make_levels()
    methods = ("sft", "grpo")

    def __init__(self, config: Table | None = None) -> None:
        super().__init__(config)
        if self.config.found is None:
            raise ConfigError("a dataset is read from a task file: load that file with Engine.task")
        info = self._info = self.config.found
        self._user_definitions = load_definitions(info.source)
        # A model that was trained on a task of version 1 expects the call format and the labels of that version.
        is_current = info.version > 1
        self._format = AnswerFormat(info.worked, info.choices, is_version_1=not is_current)
        self._written_choices = self._format.written_choices()
        self._grader = Grader(self.config.grader, self.config.tolerance, info.worked, self._written_choices)
        self.tools = [self._user_definitions[name] for name in self.config.tools]
        self.plain_replies = is_current and not self.tools
        self.choices = tuple(self._written_choices) if is_current and not info.worked else ()
        self.has_official_test = bool(self.config.test_file)
        self.system_prompt = _system_prompt(self.config, info, list(self._written_choices))
        if self.config.grader in BUILT_IN_GRADERS:
            self.grading = _GRADING_RULES[self.config.grader].format(tolerance=self.config.tolerance)
        else:
            self.grading = f"From 0 to 1, by the user's function:\n\n```python\n{info.source}\n```"

    @classmethod
    def settle(cls, written: dict[str, Any], folder: Path) -> dict[str, Any]:
        """Read the user's files, and complete the task's label, limits, `eval_items` and options from them."""
        options: dict[str, Any] = locate_files(written["options"], folder) | {"found": None}
        config = DatasetConfig(**options)
        test_sha256, dev_sha256 = (
            location and content_hash(location) for location in (config.test_file, config.dev_file)
        )
        hashes = FileHashes(content_hash(config.file), test_sha256, dev_sha256)
        source = read_code(config, folder, written.get("libraries", ()))
        survey = survey_answers(config.file, config.read_options(), hashes.train)
        notes = []
        if "grader" not in options:
            options["grader"], reason = infer_grader(survey, config, has_tolerance=config.tolerance > 0)
            notes.append(f"The grader is {options['grader']}, because {reason}.")
            config = DatasetConfig(**options)
        if survey.worked:
            notes.append("The answers show their working, which is trained on. Only the final answer is graded.")
        methods = tuple(written.get("methods", ["grpo"]))
        if methods == cls.methods and (obstacle := _obstacle_to_sft(config, source)):
            methods = ("grpo",)
            notes.append(f"Jobs cannot use sft, because {obstacle}.")

        choices = (config.choices or infer_choices(survey)) if config.grader == "choice" else ()
        lists_choices = config.list_choices
        if lists_choices is None:
            lists_choices = len(choices) <= _MAX_CHOICES_LISTED_BY_DEFAULT or "sft" not in methods
        requested = written.get("eval_items")
        split_size = requested if config.test_file else None
        answer_format = AnswerFormat(survey.worked, choices)
        splits = load_splits(config.read_options(), answer_format, hashes, split_size)
        info = DatasetInfo(
            sha256=hashes.train,
            example=json.loads(splits.lines["train"][0]),
            choices=choices,
            source=source,
            version=_VERSION,
            test_sha256=hashes.test,
            dev_sha256=hashes.dev,
            requested_eval_items=split_size,
            worked=survey.worked,
            lists_choices=lists_choices,
            notes=tuple(notes),
        )
        system_prompt = _system_prompt(config, info, list(answer_format.written_choices()))
        return {
            "label": Path(short_name(config.file)).stem,
            **written,
            "methods": methods,
            "eval_items": _choose_eval_items(requested, splits),
            "limits": default_limits(config, splits, system_prompt, info.worked, written["limits"]) | written["limits"],
            "options": options | {"found": info.model_dump(mode="json")},
        }

    def identity(self) -> dict[str, Any]:
        """Leave out the paths and `train_rows`, which do not change a baseline. `found` covers the files' contents."""
        left_out = ("file", "test_file", "dev_file", "code", "train_rows")
        identity = {key: value for key, value in super().identity().items() if key not in left_out}
        identity["found"].pop("notes", None)
        if self._format.is_version_1 and self.config.grader != "numeric":
            identity["version"] = 1  # Such a task is scored exactly as it was, so its stored results still hold.
        return identity

    def split(self, name: str, count: int) -> list[Item]:
        lines = self._splits.lines[name]
        return [json.loads(line) for line in (lines if name == "test" and self.has_official_test else lines[:count])]

    def data(self) -> Mapping[str, str]:
        files = {jobs.TRAIN_FILE: "\n".join(self._job_lines) + "\n"}
        if self._written_choices and not self._format.is_version_1:
            files[jobs.CHOICES_FILE] = json.dumps(self._written_choices, ensure_ascii=False, indent=0) + "\n"
        return files

    def train_answers(self) -> Sequence[str]:
        return [json.loads(line)["answer"] for line in self._job_lines]

    def item(self, level: str, rng: random.Random) -> Item:
        return dict(json.loads(rng.choice(self._splits.lines["train"])))

    def example(self, level: str) -> Item:
        return dict(self._info.example)

    def grade(self, item: Item, rollout: Rollout) -> float:
        if self.config.grader in BUILT_IN_GRADERS:
            return self._grader.score(item, rollout.answer)
        return float(wait_for(self._user_definitions[self.config.grader](item, rollout)))

    def read_answer(self, reply: str) -> str | None:
        """Return the reply's label in the user's spelling, its number, its JSON or its final answer, or else None."""
        if self._format.is_version_1:
            return reply  # Such a model was never restricted to the labels, and its replies were shown as they were.
        return self._grader.read(reply)

    def solve(self, item: Item) -> Solution:
        if "solve" not in self._user_definitions:
            return [], item.get("reply", item["answer"])
        solution: Solution = wait_for(self._user_definitions["solve"](item))
        return solution

    def starter(self, task: Task) -> Mapping[str, str]:
        return self._job_files(jobs.starter_settings(task))

    def reference(self, task: Task) -> Mapping[str, str]:
        return self._job_files(jobs.reference_settings(task, self._job_lines, self.system_prompt))

    def remark(self, task: Task) -> str:
        return summarize(self.config, self._info, self._splits, len(self._job_lines), task.eval_items)

    def questions(self, path: Path) -> Iterator[Item]:
        """Read a file that has the task's columns. A .txt or .jsonl file may also hold one question on each line."""
        options = self.config.read_options()
        reader = RowReader(str(path), options, needs_answers=False)
        try:
            survey = survey_rows(reader, options)
        except ConfigError:
            if path.suffix.lower() not in (".txt", ".jsonl"):
                raise
            return super().questions(path)
        mark = (options.decimal or survey.decimal_mark()) if options.grader == "numeric" else None
        return iter([row.item for row in read_items(reader, options, self._format, mark) if "prompt" in row.item])

    @property
    def _splits(self) -> Splits:
        info = self._info
        hashes = FileHashes(info.sha256, info.test_sha256, info.dev_sha256)
        options = self.config.read_options()
        if self._format.is_version_1:
            options = options.model_copy(update={"train_rows": options.train_rows or _VERSION_1_TRAIN_ROWS})
        return load_splits(options, self._format, hashes, info.requested_eval_items)

    @property
    def _job_lines(self) -> list[str]:
        """The train rows that jobs get. They do not get the first row if it is shown as the worked example."""
        lines = self._splits.lines["train"]
        return (lines if self.plain_replies else lines[1:])[: self.config.train_rows]

    def _job_files(self, settings: str) -> dict[str, str]:
        environment = jobs.build_environment(self.config, self._info, self._user_definitions)
        return {"environment.py": environment, "job.toml": settings}


def _system_prompt(config: DatasetConfig, info: DatasetInfo, choices: Sequence[str]) -> str:
    parts = [config.system_prompt] if config.system_prompt else []
    if info.worked:
        parts.append(_WORKED_INSTRUCTION)
    if choices and info.lists_choices:
        parts.append(f"Answer with one of: {', '.join(choices)}.")
    return " ".join(parts) or _ANSWER_INSTRUCTIONS.get(config.grader, _ANSWER_INSTRUCTIONS["exact"])


def _obstacle_to_sft(config: DatasetConfig, source: str) -> str | None:
    """Return the reason why the rows cannot become demonstrations, if there is one."""
    definitions = load_definitions(source)
    if config.tools and "solve" not in definitions:
        return "the code has no function solve that shows how to use the tools"
    if callable(definitions.get("demonstrations")):
        return "the code uses the name demonstrations"
    return None


def _choose_eval_items(requested: int | None, splits: Splits) -> int:
    if requested is None:
        return min(DEFAULT_EVAL_ITEMS, splits.max_eval_items)
    if requested > splits.max_eval_items:
        raise ConfigError(f"eval_items: this file allows at most {splits.max_eval_items}: lower it, or add rows")
    return requested
