"""Agents without a model. They use the same tools as any other, and are labelled as scripted."""

import json
import random
import re
import tomllib
from collections.abc import Sequence

from pydantic import Field

from trainwright import Agent, Family, Message, Policy, Profile, Table, Task, Tool, ToolCall, Turn
from trainwright_agents.experimenting import Notes, Script, climb


class ScriptedPolicy:
    def __init__(self, profile: Profile, script: Script) -> None:
        self.profile, self._script, self._started = profile, script, False

    async def act(self, messages: Sequence[Message], tools: Sequence[Tool]) -> Turn:
        try:
            call = self._script.send(messages[-1]["content"]) if self._started else next(self._script)
        except StopIteration:
            return Turn("The script has ended.")
        self._started = True
        return Turn(calls=(call,))


class ReferenceAgent(Agent):
    """Writes the family's known-good job. With experiments, it tries variations of it, and submits the best."""

    name = "reference"

    def policy(self, family: Family, task: Task, seed: int) -> Policy:
        def script() -> Script:
            files = family.reference(task)
            for path, content in files.items():
                yield ToolCall("write_file", {"path": path, "content": content})
            if task.max_jobs > 1:
                yield from climb(task, files["job.toml"])
            else:
                yield ToolCall("submit_job")

        return ScriptedPolicy(Profile(name=self.name, scripted=True), script())


class SearchAgent(Agent):
    """Sets each of a starter's settings to a random value. With experiments, it does so for each."""

    name = "search"

    class Config(Table):
        learning_rates: tuple[float, ...] = Field(default=(0.00003, 0.0001, 0.0003, 0.001, 0.003), min_length=1)
        temperatures: tuple[float, ...] = Field(default=(0.7, 1.0, 1.3), min_length=1)
        rubric_weights: tuple[float, ...] = Field(default=(0.0, 0.5, 1.0), min_length=1)

    def policy(self, family: Family, task: Task, seed: int) -> Policy:
        profile = Profile(name=self.name, scripted=True, workspace="starter")
        return ScriptedPolicy(profile, self._script(family, task, random.Random(seed)))

    def _script(self, family: Family, task: Task, rng: random.Random) -> Script:
        starter = family.starter(task)
        text = starter["job.toml"]
        if (yield ToolCall("read_file", {"path": "job.toml"})) != text:
            for path, content in starter.items():
                yield ToolCall("write_file", {"path": path, "content": content})
        choices: dict[str, Sequence[float | str]] = {
            "base_model": [model.name for model in task.models] if len(task.models) > 1 else [],
            "learning_rate": [rate for rate in self.config.learning_rates if rate <= task.limits.max_learning_rate],
            "temperature": [value for value in self.config.temperatures if value <= task.limits.max_temperature],
        }
        # The first rubric function keeps its weight, so that the right answer always scores.
        choices |= dict.fromkeys(list(tomllib.loads(text).get("rubric", {}))[1:], self.config.rubric_weights)
        notes = Notes()
        for _ in range(task.max_jobs):
            for key, values in choices.items():
                if values and (line := re.search(rf"^{re.escape(key)} = .*$", text, re.MULTILINE)):
                    new = f"{key} = {_literal(rng.choice(values))}"
                    yield ToolCall("edit_file", {"path": "job.toml", "old": line[0], "new": new})
                    text = text.replace(line[0], new)
            if task.max_jobs > 1:
                yield ToolCall("run_experiment")
        if task.max_jobs > 1:
            yield from notes.collect()
        yield notes.submission()


def _literal(value: float | str) -> str:
    """Numbers never get an exponent, so that a model that learns from these calls sees one form."""
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    digits = f"{value:.15f}".rstrip("0")
    return f"{digits}0" if digits.endswith(".") else digits
