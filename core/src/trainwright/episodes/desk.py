"""The agent's tools. Their docstrings are what it reads."""

import asyncio
import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from trainwright.episodes.agent import Profile
from trainwright.episodes.experiments import Conduct, Experiments
from trainwright.episodes.record import Baseline
from trainwright.episodes.workspace import INSTRUCTIONS, Workspace
from trainwright.jobs.job import Job
from trainwright.portable.rollout import ToolError
from trainwright.portable.tools import Tool
from trainwright.probe.problem import Problem, Verdict
from trainwright.settings.schema import EpisodeSettings
from trainwright.tasks.task import Task

Probe = Callable[[Mapping[str, str]], Verdict]

_FILE_TOOLS = ("read_file", "write_file", "edit_file", "list_files")


class Desk:
    names: ClassVar[tuple[str, ...]] = (*_FILE_TOOLS, "get_baseline_scores", "submit_job")

    def __init__(self, workspace: Workspace, probe: Probe, max_attempts: int) -> None:
        self._workspace, self._probe, self._max_attempts = workspace, probe, max_attempts
        self.tools = tuple(Tool.of(getattr(type(self), name)) for name in self.names)
        self.baselines: Sequence[Baseline] = ()
        self.submissions: list[tuple[Problem, ...]] = []
        self.job: Job | None = None
        self.chosen: int | None = None

    def read_file(self, path: str) -> str:
        """Read a file."""
        return self._workspace.read(path)

    def write_file(self, path: str, content: str) -> str:
        """Create or replace a file."""
        self._workspace.write(path, content)
        return "ok"

    def edit_file(self, path: str, old: str, new: str) -> str:
        """Replace text that occurs once."""
        self._workspace.edit(path, old, new)
        return "ok"

    def list_files(self) -> str:
        """List the files."""
        return "\n".join(self._workspace.names)

    def get_baseline_scores(self) -> str:
        """Each untrained model's score."""
        return json.dumps({baseline.model.name: round(baseline.mean, 3) for baseline in self.baselines})

    async def submit_job(self) -> str:
        """Check the job and train it."""
        return self._rule(await self._verdict())

    async def invoke(self, name: str, arguments: dict[str, Any]) -> str:
        tool = getattr(self, name)
        if inspect.iscoroutinefunction(tool):
            return str(await tool(**arguments))
        try:
            return str(await asyncio.to_thread(tool, **arguments))
        except ValueError as error:
            raise ToolError(str(error)) from None

    async def close(self, *, submit_best: bool = False) -> None:
        """The agent's work has ended."""

    @property
    def closed(self) -> str | None:
        if self.job:
            return "submitted"
        return "max_attempts" if len(self.submissions) >= self._max_attempts else None

    async def _verdict(self) -> Verdict:
        files = {name: text for name, text in self._workspace.files.items() if name != INSTRUCTIONS}
        return await asyncio.to_thread(self._probe, files)

    def _rule(self, verdict: Verdict) -> str:
        self.submissions.append(verdict.problems)
        self.job = verdict.job
        left = self._max_attempts - len(self.submissions)
        return "Accepted." if verdict.ok else _refusal(f"Refused. Attempts left: {left}.", verdict)


class ExperimentDesk(Desk):
    names = (*_FILE_TOOLS, "get_baseline_scores", "run_experiment", "get_results", "submit_job")

    def __init__(self, workspace: Workspace, probe: Probe, max_attempts: int, experiments: Experiments) -> None:
        super().__init__(workspace, probe, max_attempts)
        self._experiments = experiments

    async def run_experiment(self) -> str:
        """Check the job and start training it. It returns at once."""
        verdict = await self._verdict()
        return self._experiments.start(verdict.job) if verdict.job else _refusal("Refused.", verdict)

    async def get_results(self, experiment: int = -1) -> str:
        """Wait for one experiment, or for all, and give their dev scores."""
        return await self._experiments.report(None if experiment == -1 else experiment)

    async def submit_job(self, experiment: int = -1) -> str:
        """Give an experiment as your answer, or without one the workspace."""
        if experiment != -1:
            return await self._choose(experiment)
        if (verdict := await self._verdict()).job:
            if number := self._experiments.number_of(verdict.job):
                return await self._choose(number)
            self._experiments.require_room(verdict.job)
        return self._rule(verdict)

    async def close(self, *, submit_best: bool = False) -> None:
        try:
            if submit_best and not self.job and (number := await self._experiments.best()):
                await self._choose(number)
        finally:
            await self._experiments.close()

    async def _choose(self, number: int) -> str:
        if (await self._experiments.finding(number)).lost:
            raise ToolError(f"experiment {number} could not be run, which was not your doing: choose or run another")
        self.chosen = number
        return self._rule(Verdict(job=self._experiments.jobs[number]))


def desk_for(
    task: Task, agent: Profile, workspace: Workspace, probe: Probe, limits: EpisodeSettings, conduct: Conduct
) -> Desk:
    if task.max_jobs == 1:
        return Desk(workspace, probe, limits.max_attempts)
    return ExperimentDesk(workspace, probe, limits.max_attempts, Experiments(task, conduct, brief=agent.brief))


def _refusal(heading: str, verdict: Verdict) -> str:
    return "\n".join([heading, *(f"- {problem}" for problem in verdict.problems)])
