"""Agents that follow a script and use no model. They have the usual tools, and their episodes are marked scripted."""

import json
import random
import re
import tomllib
from collections.abc import Sequence

from pydantic import Field

from trainwright import Agent, Family, Message, Policy, Profile, Table, Task, Tool, ToolCall, Turn
from trainwright_agents.experiments import ExperimentScores, Script, hill_climb


class ScriptedPolicy:
    """Makes one call from a script in each turn, and sends the tool's reply back to the script."""

    def __init__(self, profile: Profile, script: Script) -> None:
        self.profile = profile
        self._script = script
        self._started = False

    async def act(self, messages: Sequence[Message], tools: Sequence[Tool]) -> Turn:
        try:
            call = self._script.send(messages[-1]["content"]) if self._started else next(self._script)
        except StopIteration:
            return Turn("The script has ended.")
        self._started = True
        return Turn(calls=(call,))


class ReferenceAgent(Agent):
    """Writes the family's reference job. If the task allows experiments, it tries variations and submits the best."""

    name = "reference"

    def policy(self, family: Family, task: Task, seed: int) -> Policy:
        def script() -> Script:
            files = family.reference(task)
            for path, content in files.items():
                yield ToolCall("write_file", {"path": path, "content": content})
            if task.max_jobs > 1:
                yield from hill_climb(task, files["job.toml"])
            else:
                yield ToolCall("submit_job")

        return ScriptedPolicy(Profile(name=self.name, scripted=True), script())


class SearchAgent(Agent):
    """A random search over the settings of the family's starter job.

    If the task allows experiments, the agent draws new settings for each experiment and submits the best.
    """

    name = "search"

    class Config(Table):
        """The values to draw from. Values above the task's limits are skipped."""

        learning_rates: tuple[float, ...] = Field(default=(0.00003, 0.0001, 0.0003, 0.001, 0.003), min_length=1)
        """The learning rates to draw from."""
        temperatures: tuple[float, ...] = Field(default=(0.7, 1.0, 1.3), min_length=1)
        """The sampling temperatures to draw from."""
        rubric_weights: tuple[float, ...] = Field(default=(0.0, 0.5, 1.0), min_length=1)
        """The weights to draw from, for each rubric function except the first."""

    def policy(self, family: Family, task: Task, seed: int) -> Policy:
        profile = Profile(name=self.name, scripted=True, workspace="starter")
        return ScriptedPolicy(profile, self._script(family, task, random.Random(seed)))

    def _script(self, family: Family, task: Task, rng: random.Random) -> Script:
        starter = family.starter(task)
        job_toml = starter["job.toml"]
        workspace_job_toml = yield ToolCall("read_file", {"path": "job.toml"})
        if workspace_job_toml != job_toml:
            for path, content in starter.items():
                yield ToolCall("write_file", {"path": path, "content": content})
        search_space = self._search_space(task, job_toml)
        scores = ExperimentScores()
        for _ in range(task.max_jobs):
            for key, values in search_space.items():
                match = re.search(rf"^{re.escape(key)} = .*$", job_toml, re.MULTILINE)
                if values and match:
                    new_line = f"{key} = {_toml_value(rng.choice(values))}"
                    yield ToolCall("edit_file", {"path": "job.toml", "old": match[0], "new": new_line})
                    job_toml = job_toml.replace(match[0], new_line)
            if task.max_jobs > 1:
                yield ToolCall("run_experiment")
        if task.max_jobs > 1:
            yield from scores.collect()
        yield scores.submit_call()

    def _search_space(self, task: Task, job_toml: str) -> dict[str, Sequence[float | str]]:
        """Return the values to draw from for each key of job.toml. A key with no values is left unchanged."""
        space: dict[str, Sequence[float | str]] = {
            "base_model": [model.name for model in task.models] if len(task.models) > 1 else [],
            "learning_rate": [rate for rate in self.config.learning_rates if rate <= task.limits.max_learning_rate],
            "temperature": [value for value in self.config.temperatures if value <= task.limits.max_temperature],
        }
        rubric_functions = list(tomllib.loads(job_toml).get("rubric", {}))
        # The first rubric function keeps its weight, so that a correct answer is always rewarded.
        for name in rubric_functions[1:]:
            space[name] = self.config.rubric_weights
        return space


def _toml_value(value: float | str) -> str:
    """Format a value as TOML. Numbers never get an exponent, so a model trained on these calls sees one format."""
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    digits = f"{value:.15f}".rstrip("0")
    return f"{digits}0" if digits.endswith(".") else digits
