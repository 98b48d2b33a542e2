"""The tools with which an agent edits its workspace, runs experiments and submits a job.

The agent reads the docstring of each tool, and trained agents have learnt those texts, so change them with care.
"""

import asyncio
import inspect
import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, ClassVar

from trainwright.episodes.experiments import Experiments, RunExperiment
from trainwright.episodes.workspace import INSTRUCTIONS, Workspace
from trainwright.errors import ConfigError
from trainwright.inputs.tables import validate as validate_table
from trainwright.jobs.hyperparameters import Hyperparameters
from trainwright.jobs.job import JOB_FILE, Job
from trainwright.jobs.problem import Problem, Verdict
from trainwright.records.episode import Baseline, Profile
from trainwright.rollout.loop import ToolError, perform_call
from trainwright.rollout.messages import ToolCall
from trainwright.rollout.tools import Tool
from trainwright.tasks.family import Family
from trainwright.tasks.task import Task

Validate = Callable[[Mapping[str, str]], Awaitable[Verdict]]
"""Validates the files of a workspace."""

FILE_TOOLS = ("read_file", "write_file", "edit_file", "list_files")
WORK_HAS_ENDED = "your work on this task has ended"
_NO_EXPERIMENT = -1


class AgentTools:
    """The tools of an agent that may train a single job."""

    names: ClassVar[tuple[str, ...]] = (*FILE_TOOLS, "get_baseline_scores", "submit_job")

    def __init__(self, workspace: Workspace, validate: Validate, max_attempts: int) -> None:
        self._workspace = workspace
        self._validate = validate
        self._max_attempts = max_attempts
        self.tools = self.describe()
        self.baselines: Sequence[Baseline] = ()
        self.submissions: list[tuple[Problem, ...]] = []
        """The problems of each attempt to submit."""
        self.job: Job | None = None
        """The job that was accepted."""
        self.chosen: int | None = None
        """The number of the experiment whose job that is."""

    @classmethod
    def describe(cls) -> tuple[Tool, ...]:
        """Return the tools as the agent is shown them."""
        return tuple(Tool.of(getattr(cls, name)) for name in cls.names)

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
        return self._record_submission(await self._validate_workspace())

    @property
    def stop_reason(self) -> str | None:
        """Why the agent's work is over: "submitted" or "max_attempts". None while the agent may go on."""
        if self.job:
            return "submitted"
        return "max_attempts" if len(self.submissions) >= self._max_attempts else None

    async def call(self, name: str, arguments: Mapping[str, Any]) -> str:
        """Run a tool and return its reply. A mistake of the agent's gives a reply that starts with "error:"."""
        return (await perform_call(ToolCall(name, arguments), 0, self.tools, self._run_tool)).result

    async def finish(self, *, submit_best: bool = False, wait: bool = True) -> None:
        """End the agent's work. With `submit_best`, its best experiment is submitted if it has submitted nothing.

        `wait` says whether the experiments that are still running may finish first.
        """

    async def _run_tool(self, name: str, arguments: dict[str, Any]) -> str:
        self._refuse_if_over()
        tool = getattr(self, name)
        if inspect.iscoroutinefunction(tool):
            return str(await tool(**arguments))
        try:
            return str(await asyncio.to_thread(tool, **arguments))  # Saving a file waits for the disk.
        except ValueError as error:
            raise ToolError(str(error)) from None

    def _refuse_if_over(self) -> None:
        if self.stop_reason:
            raise ToolError(WORK_HAS_ENDED)

    async def _validate_workspace(self) -> Verdict:
        return await self._validate(
            {name: text for name, text in self._workspace.files.items() if name != INSTRUCTIONS}
        )

    def _record_submission(self, verdict: Verdict) -> str:
        self._refuse_if_over()  # A client may have made another submission while this one was being validated.
        self.submissions.append(verdict.problems)
        self.job = verdict.job
        if verdict.ok:
            return "Accepted."
        return _list_problems(f"Refused. Attempts left: {self._max_attempts - len(self.submissions)}.", verdict)


class ExperimentTools(AgentTools):
    """The tools of an agent that may run experiments before it submits."""

    names = (*FILE_TOOLS, "get_baseline_scores", "run_experiment", "get_results", "submit_job")

    def __init__(self, workspace: Workspace, validate: Validate, max_attempts: int, experiments: Experiments) -> None:
        super().__init__(workspace, validate, max_attempts)
        self._experiments = experiments

    async def run_experiment(self) -> str:
        """Check the job and start training it. It returns at once."""
        verdict = await self._validate_workspace()
        return self._experiments.start(verdict.job) if verdict.job else _list_problems("Refused.", verdict)

    async def get_results(self, experiment: int = _NO_EXPERIMENT) -> str:
        """Wait for one experiment, or for all, and give their dev scores."""
        return await self._experiments.report(None if experiment == _NO_EXPERIMENT else experiment)

    async def submit_job(self, experiment: int = _NO_EXPERIMENT) -> str:
        """Give an experiment as your answer, or without one the workspace."""
        if experiment != _NO_EXPERIMENT:
            return await self._submit_experiment(experiment)
        verdict = await self._validate_workspace()
        if verdict.job:
            if number := self._experiments.number_of(verdict.job):
                return await self._submit_experiment(number)
            self._experiments.check_room_for(verdict.job)
        return self._record_submission(verdict)

    async def finish(self, *, submit_best: bool = False, wait: bool = True) -> None:
        try:
            if submit_best and not self.job and (number := await self._experiments.best(wait=wait)):
                self.submissions.append(())
                self.job, self.chosen = self._experiments.jobs[number], number
        finally:
            await self._experiments.cancel_running()

    async def _submit_experiment(self, number: int) -> str:
        if (await self._experiments.result(number)).lost:
            raise ToolError(f"experiment {number} could not be run, which was not your doing: choose or run another")
        reply = self._record_submission(Verdict(job=self._experiments.jobs[number]))
        self.chosen = number
        return reply


class HyperparameterTools(AgentTools):
    """The single tool of an agent that is too small to edit files. It trains one job, whatever `max_jobs` is."""

    names = ("submit_job",)

    def __init__(self, workspace: Workspace, validate: Validate, max_attempts: int, family: Family, task: Task) -> None:
        super().__init__(workspace, validate, max_attempts)
        self._family = family
        self._task = task

    async def submit_job(  # type: ignore[override]
        self, stages: str, steps_percent: int, learning_rate: float, rank: int, rubric_weight: float
    ) -> str:
        """Train."""
        values = dict(
            zip(Hyperparameters.model_fields, (stages, steps_percent, learning_rate, rank, rubric_weight), strict=True)
        )
        try:
            hyperparameters = validate_table(Hyperparameters, values, lambda _: "submit_job")
        except ConfigError as error:
            raise ToolError(str(error)) from None
        job_file = hyperparameters.job_files(self._family, self._task)[JOB_FILE]
        await asyncio.to_thread(self._workspace.write, JOB_FILE, job_file)
        return self._record_submission(await self._validate_workspace())


def tools_for(
    family: Family,
    task: Task,
    agent: Profile,
    workspace: Workspace,
    validate: Validate,
    max_attempts: int,
    run: RunExperiment,
) -> AgentTools:
    """Return the tools that a task offers an agent. `run` is used only if the task allows experiments."""
    if agent.interface == "hyperparameters":
        return HyperparameterTools(workspace, validate, max_attempts, family, task)
    if task.max_jobs == 1:
        return AgentTools(workspace, validate, max_attempts)
    return ExperimentTools(workspace, validate, max_attempts, Experiments(task, run, brief=agent.brief))


def describe_tools_for(task: Task) -> tuple[Tool, ...]:
    """Return the tools that a task offers, without starting an episode."""
    return (AgentTools if task.max_jobs == 1 else ExperimentTools).describe()


def _list_problems(heading: str, verdict: Verdict) -> str:
    return "\n".join([heading, *(f"- {problem}" for problem in verdict.problems)])
