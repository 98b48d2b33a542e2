"""Checks job.toml."""

import re
from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError

from trainwright.inputs.tables import Key, complaints, flatten, nearest
from trainwright.inputs.text import Unreadable, parse
from trainwright.jobs.job import JobSettings
from trainwright.jobs.prime_rl import Option, allow_list, excluded
from trainwright.jobs.training import InnerTrainer, limits_under
from trainwright.probe.problem import Problem
from trainwright.tasks.task import Task

FILE = "job.toml"
_MAX_WEIGHT = 1000

_Finding = tuple[str, str, str]
"""A code, a dotted key and a message."""


def defaults(task: Task) -> dict[str, Any]:
    """What a job.toml that gives only its base model means for this task."""
    fixed = JobSettings(base_model="").model_dump(exclude={"system_prompt", "rubric", "prime_rl"})
    return parse(task.job_toml(**fixed | {"max_turns": task.limits.max_turns, "max_tokens": task.limits.max_tokens}))


class JobFile:
    """The problems of a job.toml. In `settings`, defaults stand in for bad values, so that other checks can go on."""

    def __init__(self, text: str, task: Task, trainer: InnerTrainer) -> None:
        task = task.model_copy(update={"limits": limits_under(trainer, task.limits)})
        self._text, self._task, self._trainer = text, task, trainer
        self.problems: list[Problem] = []
        self.settings = JobSettings(**defaults(task))
        try:
            table = parse(text)
        except Unreadable as error:
            self.problems.append(Problem(code="syntax", message=str(error), file=FILE, line=error.line))
            return
        self.problems += [self.problem(*finding) for finding in self._check(table)]

    def problem(self, code: str, key: str, message: str) -> Problem:
        return Problem(code=code, message=f"{key[:100]}: {message}", file=FILE, line=_line_of(key, self._text))

    def _check(self, table: dict[str, Any]) -> Iterator[_Finding]:
        names = [model.name for model in self._task.models]
        if (chosen := table.pop("base_model", None)) not in names:
            given = "is required" if chosen is None else f"{repr(chosen)[:100]} is not allowed"
            yield "base_model", "base_model", f"{given}; choose from {', '.join(names)}"
            chosen = names[0]
        if isinstance(table.get("prime_rl"), dict):
            yield from self._check_prime_rl(table)
        base = defaults(self._task) | {"base_model": chosen}
        try:
            JobSettings.model_validate(base | table)
        except ValidationError as error:
            for key, message in complaints(JobSettings, error):
                yield "unknown_key" if message.startswith("unknown key") else "bad_value", ".".join(key), message
                table.pop(key[0], None)
        for name, ceiling in self._task.limits.ceilings().items():
            if (value := getattr(JobSettings.model_validate(base | table), name)) > ceiling:
                yield "outside_limits", name, f"{value} is above this task's limit of {ceiling:g}"
                del table[name]
        self.settings = JobSettings.model_validate(base | table)
        for name, weight in self.settings.rubric.items():
            if abs(weight) > _MAX_WEIGHT:
                yield "outside_limits", f"rubric.{name}", f"a weight must be from -{_MAX_WEIGHT} to {_MAX_WEIGHT}"
        for name, message in _cannot_learn(self.settings):
            yield "cannot_learn", name, message
        most = self._task.limits.most_tokens(self.settings.steps, self.settings.batch_size)
        if most > (budget := self._task.token_budget):
            message = f"steps x batch_size x the context is {most} tokens, and the compute budget is {budget}"
            yield "outside_limits", "steps", message

    def _check_prime_rl(self, table: dict[str, Any]) -> Iterator[_Finding]:
        """Leaves the accepted keys in `table`, flattened, and moves those that repeat a top-level key there."""
        given = {".".join(key): value for key, value in flatten(table["prime_rl"]) if value != {}}
        allowed, table["prime_rl"] = allow_list(self._task.limits), {}
        for key, value in given.items():
            if refusal := self._refuse(key, given, allowed):
                yield refusal[0], f"prime_rl.{key}", refusal[1]
            elif not (twin := allowed[key].same_as):
                table["prime_rl"][key] = value
            elif table.setdefault(twin, value) != value:
                yield "contradiction", f"prime_rl.{key}", f"{value} contradicts {twin} = {table[twin]}; keep only one"

    def _refuse(self, key: str, given: dict[str, Any], allowed: dict[str, Option]) -> tuple[str, str] | None:
        honours, value = self._trainer.honours, given[key]
        if key not in allowed:
            return "unknown_key", f"is not on the allow-list; {nearest(key, allowed.keys() & honours.keys())}"
        if key not in honours:
            return "unsupported", f"the {self._trainer.name} trainer cannot honour this key; remove it"
        if not allowed[key].admits(value):
            return "outside_limits", f"should be {allowed[key]}, not {repr(value)[:60]}"
        if (known := honours[key]) is not None and value not in known:
            return "unsupported", f"the {self._trainer.name} trainer has {' or '.join(known)}, not {value}"
        if reason := excluded(key, given, allowed):
            return "contradiction", reason
        return None


def _cannot_learn(settings: JobSettings) -> Iterator[tuple[str, str]]:
    if settings.group_size == 1:
        yield "group_size", "a group of 1 has nothing to be compared with; use 2 or more"
    elif settings.batch_size % settings.group_size:
        yield "batch_size", f"{settings.batch_size} is not a multiple of group_size = {settings.group_size}"
    if settings.temperature < 0.01:
        yield "temperature", "below 0.01 every rollout of a group is the same; try 1.0"
    if settings.learning_rate == 0:
        yield "learning_rate", "must be above 0"
    warmup, decay, floor = (f"trainer.scheduler.{name}" for name in ("warmup_steps", "decay_steps", "min_lr"))
    warm_steps, decay_steps = settings.prime_rl.get(warmup, 0), settings.prime_rl.get(decay, 0)
    if warm_steps > settings.steps:
        yield f"prime_rl.{warmup}", f"a warm-up of {warm_steps} is longer than the run's {settings.steps} steps"
    elif warm_steps + decay_steps > settings.steps:
        yield f"prime_rl.{decay}", f"warm-up and decay together are longer than the run's {settings.steps} steps"
    if settings.prime_rl.get(floor, 0) > settings.learning_rate:
        yield f"prime_rl.{floor}", f"is above learning_rate = {settings.learning_rate:g}"


def _line_of(dotted: str, text: str) -> int | None:
    """The line that sets a key, or failing that the nearest table around it."""

    def split(name: str) -> Key:
        return tuple(part.strip(" \t\"'") for part in name.split("."))

    key, table = split(dotted), split("")[:0]
    best: tuple[int, int | None] = (0, None)
    for number, line in enumerate(text.split("\n"), 1):
        if header := re.match(r"\s*\[+([^\[\]]+)\]", line):
            found = table = split(header[1])
        elif "=" in line:
            found = table + split(line.partition("=")[0])
        else:
            continue
        shared = min(len(found), len(key))
        if found[:shared] == key[:shared] and shared > best[0]:
            best = (shared, number)
    return best[1]
