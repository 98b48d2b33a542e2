"""An episode's experiments as the agent meets them: what it may still run, and what it is told.

Nothing here depends on when a job ends, only on when the agent asks. The same calls therefore get the same replies,
which lets an interrupted episode be played again.
"""

import asyncio
import json
import random
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import Any

from trainwright.episodes.record import tokens_charged
from trainwright.jobs.bundle import Result, Trained
from trainwright.jobs.job import Job
from trainwright.jobs.prime_rl import LORA
from trainwright.portable.rollout import ToolError
from trainwright.portable.tools import clean
from trainwright.tasks.task import Task

FAILURES_SHOWN = 3
_CHARACTERS_A_MESSAGE = 500
_POINTS = 32


@dataclass(frozen=True)
class Finding:
    result: Result
    curve: Sequence[float] = ()
    transcripts: Sequence[dict[str, Any]] = ()

    @property
    def lost(self) -> bool:
        return bool(self.result.fault and not self.result.fault.is_the_agents)


Conduct = Callable[[int, Job], Coroutine[Any, Any, Finding]]
"""Trains the experiment of this number, and scores it on the dev split."""


async def pretend(number: int, job: Job) -> Finding:
    """For a rehearsal, in which no job runs. The score says nothing about the job's settings."""
    score = round(random.Random(f"{job.hash} {number}").random(), 2)
    return Finding(Result(scores=(score,), trained=Trained(seconds=0, tokens=0), simulated=True))


class Experiments:
    """Numbers count from 1. Every ToolError is written for the agent."""

    def __init__(self, task: Task, conduct: Conduct, *, brief: bool) -> None:
        self._task, self._conduct, self._brief = task, conduct, brief
        self.jobs: dict[int, Job] = {}
        self._running: dict[int, asyncio.Task[Finding]] = {}
        self._told: dict[int, Finding] = {}

    def number_of(self, job: Job) -> int | None:
        return next((number for number, other in self._counted().items() if other.hash == job.hash), None)

    def require_room(self, job: Job) -> None:
        left = self._left()
        if left["jobs_left"] < 1:
            raise ToolError(f"all {self._task.max_jobs} jobs are used: name an experiment in submit_job")
        if (most := tokens_charged(self._task, job.settings, None)) > left["tokens_left"]:
            advice = ", or call get_results to free what running jobs hold" * (len(self._told) < len(self.jobs))
            raise ToolError(f"it may train on {most} tokens, and {left['tokens_left']} are left: lower steps{advice}")

    def start(self, job: Job) -> str:
        if earlier := self.number_of(job):
            raise ToolError(f"this job is experiment {earlier}: change something first")
        if LORA in job.settings.prime_rl:
            raise ToolError("an experiment must train a LoRA adapter, since its weights travel to be scored")
        self.require_room(job)
        self.jobs[number := len(self.jobs) + 1] = job
        self._running[number] = asyncio.create_task(self._conduct(number, job))
        return json.dumps({"experiment": number, **self._left()})

    async def finding(self, number: int) -> Finding:
        if number not in self.jobs:
            raise ToolError(f"there is no experiment {number}; you have run {len(self.jobs)}")
        self._told[number] = await asyncio.shield(self._running[number])
        return self._told[number]

    async def report(self, number: int | None) -> str:
        """Of one experiment, or of those that the agent has not heard of, or else of all."""
        if not self.jobs:
            raise ToolError("no experiment has been run: call run_experiment")
        numbers = [number] if number is not None else [n for n in self.jobs if n not in self._told] or list(self.jobs)
        results = [self._described(number, await self.finding(number)) for number in numbers]
        return json.dumps({"results": results, **self._left()}, ensure_ascii=False)

    async def best(self) -> int | None:
        """By dev score, once all have ended."""
        scores = {number: (await self.finding(number)).result.mean for number in self.jobs}
        scored = {number: score for number, score in scores.items() if score is not None}
        return max(scored, key=scored.__getitem__, default=None)

    async def close(self) -> None:
        """Cancel those that still run, and with them their jobs."""
        for running in self._running.values():
            running.cancel()
        await asyncio.gather(*self._running.values(), return_exceptions=True)

    def _counted(self) -> dict[int, Job]:
        return {n: job for n, job in self.jobs.items() if n not in self._told or not self._told[n].lost}

    def _left(self) -> dict[str, int]:
        jobs, results = self._counted(), {number: finding.result for number, finding in self._told.items()}
        used = sum(tokens_charged(self._task, job.settings, results.get(number)) for number, job in jobs.items())
        return {"jobs_left": self._task.max_jobs - len(jobs), "tokens_left": self._task.token_budget - used}

    def _described(self, number: int, finding: Finding) -> dict[str, Any]:
        result = finding.result
        if result.fault or result.mean is None:
            excuse = " (This was not your doing, and it does not count.)" * finding.lost
            return {"experiment": number, "error": (result.fault.message if result.fault else "") + excuse}
        described = {"experiment": number, "dev_score": round(result.mean, 3)}
        if self._brief:
            return described
        every = -(-len(finding.curve) // _POINTS) or 1
        failed = [transcript for transcript in finding.transcripts if transcript["score"] < 1][:FAILURES_SHOWN]
        return described | {
            "tokens": tokens_charged(self._task, self.jobs[number].settings, result),
            "training_reward_by_step": {n: round(r, 3) for n, r in enumerate(finding.curve, 1) if n % every == 0},
            "failed_dev_items": list(map(_failure, failed)),
        }


def _failure(transcript: dict[str, Any]) -> dict[str, Any]:
    def said(message: dict[str, Any]) -> str:
        calls = [f"{c['function']['name']}({c['function']['arguments']})" for c in message.get("tool_calls", ())]
        return clean(" ".join([f"{message['role']}:", message["content"], *calls]), _CHARACTERS_A_MESSAGE)

    return {
        "transcript": [said(message) for message in transcript["messages"] if message["role"] != "system"],
        "stop_reason": transcript["stop_reason"],
        "expected": clean(str(transcript["item"].get("answer", "")), _CHARACTERS_A_MESSAGE),
    }
