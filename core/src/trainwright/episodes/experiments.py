"""The experiments of an episode, from the agent's side: what it may still run, and what it is told about the results.

A reply depends only on the order of the agent's calls, and never on when a job ends. The same calls therefore get the
same replies, which is what lets an interrupted episode be replayed.
"""

import asyncio
import json
import math
import random
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from trainwright.jobs.folder import DEV_TRANSCRIPTS, METRICS
from trainwright.jobs.job import Job
from trainwright.jobs.result import Result, Trained
from trainwright.json_lines import read_json_lines
from trainwright.records.episode import tokens_charged
from trainwright.rollout.loop import ToolError
from trainwright.rollout.messages import Message
from trainwright.rollout.tools import clip_text
from trainwright.stored import Stored
from trainwright.tasks.family import Item
from trainwright.tasks.task import Task

FAILURES_SHOWN = 3
_CHARACTERS_A_MESSAGE = 500
_POINTS_OF_THE_CURVE = 32


class DevTranscript(Stored):
    """The parts of an evaluation's transcript that an agent may be shown."""

    item: Item
    score: float
    stop_reason: str
    messages: tuple[Message, ...]


@dataclass(frozen=True)
class ExperimentResult:
    """An experiment's result on the dev split, with its training reward at each step and its transcripts."""

    result: Result
    training_rewards: Sequence[float] = ()
    transcripts: Sequence[DevTranscript] = ()

    @classmethod
    def read(cls, result: Result, folder: Path) -> Self:
        """Complete a result from the files in the experiment's folder."""
        rewards = [step["reward"] for step in read_json_lines(folder / METRICS)]
        return cls(result, rewards, [DevTranscript(**line) for line in read_json_lines(folder / DEV_TRANSCRIPTS)])

    @property
    def lost(self) -> bool:
        """Whether the experiment failed through no fault of the agent's. It then does not count against any limit."""
        return bool(self.result.fault and not self.result.fault.is_the_agents)

    def curve(self) -> dict[int, float]:
        """Return the training reward by step, at evenly spaced steps if there are many."""
        stride = math.ceil(len(self.training_rewards) / _POINTS_OF_THE_CURVE) or 1
        return {step: round(reward, 3) for step, reward in enumerate(self.training_rewards, 1) if step % stride == 0}

    def failures(self) -> list[dict[str, Any]]:
        """Describe the first few dev items that the model failed."""
        failed = [transcript for transcript in self.transcripts if transcript.score < 1]
        return [_describe_failure(transcript) for transcript in failed[:FAILURES_SHOWN]]


RunExperiment = Callable[[int, Job], Coroutine[Any, Any, ExperimentResult]]
"""Trains the experiment with this number, and scores it on the dev split."""


async def pretend_experiment(number: int, job: Job) -> ExperimentResult:
    """Return a random result for a rehearsal, in which no job runs."""
    score = round(random.Random(f"{job.hash} {number}").random(), 2)
    return ExperimentResult(Result(scores=(score,), trained=Trained(seconds=0, tokens=0), simulated=True))


class Experiments:
    """Starts experiments within the task's limits. They are numbered from 1, and every ToolError is for the agent."""

    def __init__(self, task: Task, run_experiment: RunExperiment, *, brief: bool) -> None:
        self._task = task
        self._run_experiment = run_experiment
        self._brief = brief
        self.jobs: dict[int, Job] = {}
        self._running: dict[int, asyncio.Task[ExperimentResult]] = {}
        self._reported: dict[int, ExperimentResult] = {}
        """The results that the agent has asked for. Only these affect what it has left."""

    def number_of(self, job: Job) -> int | None:
        """Return the number of the experiment that has this job, if there is one."""
        return next((number for number, other in self._counted_jobs().items() if other.hash == job.hash), None)

    def check_room_for(self, job: Job) -> None:
        """Raise ToolError if the task's number of jobs or its compute budget does not allow one more job."""
        remaining = self._remaining()
        if remaining["jobs_left"] < 1:
            raise ToolError(f"all {self._task.max_jobs} jobs are used: name an experiment in submit_job")
        tokens = tokens_charged(self._task, job.settings, None)
        if tokens > remaining["tokens_left"]:
            message = f"it may train on {tokens} tokens, and {remaining['tokens_left']} are left: lower steps"
            if len(self._reported) < len(self.jobs):
                message += ", or call get_results to free what running jobs hold"
            raise ToolError(message)

    def start(self, job: Job) -> str:
        """Start an experiment in the background, and return the reply to the agent."""
        if earlier := self.number_of(job):
            raise ToolError(f"this job is experiment {earlier}: change something first")
        self.check_room_for(job)
        number = len(self.jobs) + 1
        self.jobs[number] = job
        self._running[number] = asyncio.create_task(self._run_experiment(number, job))
        return json.dumps({"experiment": number, **self._remaining()})

    async def result(self, number: int) -> ExperimentResult:
        """Wait for an experiment to end, and return its result."""
        if number not in self.jobs:
            raise ToolError(f"there is no experiment {number}; you have run {len(self.jobs)}")
        self._reported[number] = await asyncio.shield(self._running[number])
        return self._reported[number]

    async def report(self, number: int | None) -> str:
        """Describe one experiment. Without a number, describe those not yet reported, or else all of them."""
        if not self.jobs:
            raise ToolError("no experiment has been run: call run_experiment")
        unreported = [other for other in self.jobs if other not in self._reported]
        numbers = [number] if number is not None else unreported or list(self.jobs)
        results = [self._describe(number, await self.result(number)) for number in numbers]
        return json.dumps({"results": results, **self._remaining()}, ensure_ascii=False)

    async def best(self, *, wait: bool) -> int | None:
        """Return the number of the experiment with the highest dev score. Without `wait`, only finished ones count."""
        numbers = [number for number in self.jobs if wait or self._running[number].done()]
        means = {number: (await self.result(number)).result.mean for number in numbers}
        scores = {number: mean for number, mean in means.items() if mean is not None}
        return max(scores, key=scores.__getitem__, default=None)

    async def cancel_running(self) -> None:
        """Cancel the experiments that are still running, which stops their jobs."""
        for running in self._running.values():
            running.cancel()
        await asyncio.gather(*self._running.values(), return_exceptions=True)

    def _counted_jobs(self) -> dict[int, Job]:
        lost = {number for number, experiment in self._reported.items() if experiment.lost}
        return {number: job for number, job in self.jobs.items() if number not in lost}

    def _remaining(self) -> dict[str, int]:
        jobs = self._counted_jobs()
        results = {number: experiment.result for number, experiment in self._reported.items()}
        used = sum(tokens_charged(self._task, job.settings, results.get(number)) for number, job in jobs.items())
        return {"jobs_left": self._task.max_jobs - len(jobs), "tokens_left": self._task.token_budget - used}

    def _describe(self, number: int, experiment: ExperimentResult) -> dict[str, Any]:
        result = experiment.result
        if result.fault or result.mean is None:
            error = result.fault.message if result.fault else ""
            if experiment.lost:
                error += " (This was not your doing, and it does not count.)"
            return {"experiment": number, "error": error}
        summary = {"experiment": number, "dev_score": round(result.mean, 3)}
        if self._brief:
            return summary
        return summary | {
            "tokens": tokens_charged(self._task, self.jobs[number].settings, result),
            "training_reward_by_step": experiment.curve(),
            "failed_dev_items": experiment.failures(),
        }


def _describe_failure(transcript: DevTranscript) -> dict[str, Any]:
    return {
        "transcript": [_as_line(message) for message in transcript.messages if message["role"] != "system"],
        "stop_reason": transcript.stop_reason,
        "expected": clip_text(str(transcript.item.get("answer", "")), _CHARACTERS_A_MESSAGE),
    }


def _as_line(message: Message) -> str:
    functions = [call["function"] for call in message.get("tool_calls", ())]
    calls = [f"{function['name']}({function['arguments']})" for function in functions]
    return clip_text(" ".join([f"{message['role']}:", message["content"], *calls]), _CHARACTERS_A_MESSAGE)
