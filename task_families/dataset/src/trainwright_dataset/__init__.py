"""Family `dataset`: the user's own file of questions and answers."""

import collections
import json
import random
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from trainwright import ConfigError, Family, Item, Rollout, Solution, Table, Task, four_levels, hookimpl
from trainwright_dataset.config import BUILT_IN, DatasetConfig, Found
from trainwright_dataset.graders import matches, plain
from trainwright_dataset.own_code import environment, functions_in, read_code
from trainwright_dataset.rows import Rows
from trainwright_dataset.stock import Stock, file_hash, items_of, stock_of

_USUAL_ITEMS, _MOST_CHOICES, _MOST_CONTEXT = 256, 64, 16_384
_WORDS = {
    "exact": ("Give only the answer.", "1 if the answer is exactly right, whatever its case and spacing."),
    "numeric": ("Give only the number.", "1 if the answer is one number, within {tolerance:g} of the right one."),
    "choice": ("Answer with one of: {choices}.", "1 if the answer is the right one of the choices, and nothing more."),
}


class Dataset(Family):
    name = "dataset"
    Config = DatasetConfig
    config: DatasetConfig
    levels = {
        name: level.model_copy(update={"limits": level.limits.model_copy(update={"max_steps": 100})})
        for name, level in four_levels("Teach the model to answer these questions.", calls=(0, 0, 0, 0)).items()
        if name != "hard"
    }
    """Here a level only chooses the models."""

    def __init__(self, config: Table | None = None) -> None:
        super().__init__(config)
        if self.config.found is None:
            raise ConfigError("a dataset is read from a task file, with Engine.task")
        self._found, config = self.config.found, self.config
        self._own = functions_in(self._found.source)
        self._options = {"tolerance": config.tolerance, "choices": list(self._found.choices)}
        self.tools = [self._own[name] for name in config.tools]
        told, rule = _WORDS.get(config.grader, (_WORDS["exact"][0], ""))
        told = told.format(choices=", ".join(self._found.choices))
        asked = config.system_prompt
        self.system_prompt = f"{asked} {told}" if asked and config.grader == "choice" else asked or told
        own_rule = f"From 0 to 1, by the user's function:\n\n```python\n{self._found.source}\n```"
        self.grading = rule.format(**self._options) or own_rule

    @classmethod
    def settle(cls, written: dict[str, Any], folder: Path) -> dict[str, Any]:
        path = (folder / Path(str(written["options"]["file"])).expanduser()).resolve()
        options = written["options"] | {"file": str(path), "found": None}
        config, sha256 = DatasetConfig(**options), file_hash(path)
        source, stock = read_code(config, folder), stock_of(config.reading(), sha256)
        train = list(map(json.loads, stock.lines["train"]))
        choices = config.choices or _choices(train) if config.grader == "choice" else ()
        found = Found(sha256=sha256, example=train[0], choices=choices, source=source)
        return {
            "label": path.stem,
            **written,
            "eval_items": _eval_items(written.get("eval_items"), stock),
            "limits": _limits(config, found, train) | written["limits"],
            "options": options | {"found": found.model_dump(mode="json")},
        }

    def identity(self) -> dict[str, Any]:
        return {key: value for key, value in super().identity().items() if key not in ("file", "code", "train_rows")}

    def split(self, name: str, count: int) -> list[Item]:
        return list(map(json.loads, self._stock.lines[name][:count]))

    def data(self) -> Mapping[str, str]:
        # The first row is the worked example, which is in no split.
        return {"data/train.jsonl": "\n".join(self._stock.lines["train"][1:]) + "\n"}

    def item(self, level: str, rng: random.Random) -> Item:
        return dict(json.loads(rng.choice(self._stock.lines["train"])))

    def example(self, level: str) -> Item:
        return dict(self._found.example)

    def grade(self, item: Item, rollout: Rollout) -> float:
        if self.config.grader in BUILT_IN:
            return float(matches(self.config.grader, rollout.answer, str(item["answer"]), self._options))
        return float(self._own[self.config.grader](item, rollout))

    def solve(self, item: Item) -> Solution:
        solution: Solution = self._own["solve"](item) if "solve" in self._own else ([], item["answer"])
        return solution

    def starter(self, task: Task) -> Mapping[str, str]:
        return self._job(task, steps=8, learning_rate=0.00001, rubric={"graded": 1.0, "well_formed": 0.0})

    def reference(self, task: Task) -> Mapping[str, str]:
        steps, rate = (24, 0.0003) if task.models[0].dialect == "compact" else (40, 0.0001)
        return self._job(task, steps=steps, learning_rate=rate, rubric={"graded": 1.0, "well_formed": 0.1})

    def remark(self, task: Task) -> str:
        stock, count = self._stock, task.eval_items
        answers = collections.Counter(plain(json.loads(line)["answer"]) for line in stock.lines["train"])
        left_out = [
            f"{stock.repeated} repeats" * bool(stock.repeated),
            f"{stock.conflicting} rows that give one question different answers" * bool(stock.conflicting),
            f"{stock.incomplete} without a prompt or an answer, from line {stock.first_incomplete}"
            * bool(stock.incomplete),
        ]
        sentences = [
            f"{Path(self.config.file).name}: "
            + ", ".join(f"{size} {name}" for name, size in stock.sizes.items())
            + " rows.",
            f"Left out: {'; '.join(filter(None, left_out))}." * any(left_out),
            f"Jobs get {answers.total() - 1} of the train rows." * (answers.total() < stock.sizes["train"]),
            "It was read as Windows-1252." * (stock.encoding == "cp1252"),
            f"On {count} items, a score's 95% interval is up to ±{_half_width(count):.2f}.",
            f"eval_items = {(most := _room(stock))} would make that ±{_half_width(most):.2f}." * (most > count),
            f"The commonest answer alone scores about {max(answers.values()) / answers.total():.2f}.",
        ]
        return " ".join(filter(None, sentences))

    def questions(self, path: Path) -> Iterator[Item]:
        config = self.config
        try:
            rows = Rows(path, config, [*config.prompt, *config.keep], [config.answer])
            items = [item for _, item, _ in items_of(rows, config) if "prompt" in item]
        except ConfigError:
            if path.suffix.lower() not in (".txt", ".jsonl"):
                raise
            return super().questions(path)
        return iter(items)

    @property
    def _stock(self) -> Stock:
        return stock_of(self.config.reading(), self._found.sha256)

    def _job(self, task: Task, **settings: Any) -> dict[str, str]:
        usual = {"steps": None, "batch_size": 64, "group_size": 8, "learning_rate": None, "temperature": 1.0}
        source = environment(self.config, self._found.source, self._options)
        return {"environment.py": source, "job.toml": task.job_toml(**usual | settings)}


def _choices(train: list[Item]) -> tuple[str, ...]:
    spellings = {plain(answer): answer for answer in sorted({item["answer"] for item in train})}
    if len(spellings) > _MOST_CHOICES:
        raise ConfigError(f'there are over {_MOST_CHOICES} different answers: list choices, or set grader = "exact"')
    return tuple(spellings[key] for key in sorted(spellings))


def _room(stock: Stock) -> int:
    return min(len(lines) for name, lines in stock.lines.items() if name != "train")


def _eval_items(wanted: int | None, stock: Stock) -> int:
    if wanted is not None and wanted > _room(stock):
        raise ConfigError(f"eval_items: this file allows at most {_room(stock)}")
    return min(_USUAL_ITEMS, _room(stock)) if wanted is None else wanted


def _half_width(count: int) -> float:
    """Of Wilson's interval at a score of one half, where it is widest."""
    return float(0.98 / (count + 3.84) ** 0.5)


def _limits(config: DatasetConfig, found: Found, train: list[Item]) -> dict[str, int]:
    """Room for the longest row of the train split, and half as much again. A token is at least a byte."""
    prompt, answer = (max(len(item[key].encode()) for item in train) for key in ("prompt", "answer"))
    turns, reply = (6, max(answer, 48) + 16) if config.tools else (1, min(answer + 8, 1024))
    fixed = len(f"{config.system_prompt} {found.example} {found.choices}".encode()) + 128 + 512 * len(config.tools)
    needed = fixed + 1.5 * prompt + turns * reply + (turns - 1) * 128
    return {"max_turns": turns, "max_tokens": reply, "context_tokens": min(_MOST_CONTEXT, 128 * -(-int(needed) // 128))}


@hookimpl
def register_task_families(register: Callable[[type[Family]], None]) -> None:
    register(Dataset)
