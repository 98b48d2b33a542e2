"""Lets a program that calls the tools by itself, such as a coding agent, work under the limits of the chat loop.

Trainwright sees only such a program's tool calls, so each call counts as a turn, and the trajectory holds only those.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any, Protocol, cast

from trainwright.episodes.agent_tools import WORK_HAS_ENDED
from trainwright.episodes.services import Services
from trainwright.episodes.session import TIME_LIMIT, EpisodeSession
from trainwright.episodes.time_limit import expiring_after
from trainwright.episodes.trajectory import Trajectory
from trainwright.jobs.result import Progress
from trainwright.log import redact
from trainwright.rollout.dialects import DIALECTS
from trainwright.rollout.loop import ToolError
from trainwright.rollout.messages import Policy, ToolCall, Turn
from trainwright.scheduler.budget import AgentMeter

_TOOLS_THAT_ONLY_WAIT = ("get_baseline_scores", "get_results")


class ExternalPolicy(Protocol):
    """The policy of an agent whose profile is `external`. `Profile.external` describes the method."""

    async def play(self, session: EpisodeSession, call: Callable[[str, Mapping[str, Any]], Awaitable[str]]) -> str: ...


async def play_external(session: EpisodeSession, policy: Policy, services: Services) -> None:
    """Let a program do the agent's work in a session, until it submits, leaves or reaches a limit."""
    meter = AgentMeter(services.home, session.payer, services.costs_of(session.record.agent))
    if not session.record.agent.detached:  # No cap of ours can stop a program that someone else has started.
        meter.admit_program()
    meter.charge(0, 0, None)
    session.update()
    turns = _Turns(session)
    limits = (services.settings.episode.max_seconds, getattr(policy, "max_seconds", None))

    async def play() -> None:
        reason = await cast(ExternalPolicy, policy).play(session, turns.take)
        await turns.wait_for_calls()
        turns.stop(reason)

    async def keep_time() -> None:
        await session.call("get_baseline_scores")  # This waits for the baselines, whose time is not the agent's.
        time_limit = asyncio.timeout(None)
        try:
            with expiring_after(time_limit, min(filter(None, limits), default=None)):
                async with time_limit:
                    await turns.stopped.wait()
        except TimeoutError:
            turns.stop(TIME_LIMIT)

    tasks = [asyncio.create_task(work) for work in (play(), keep_time(), turns.stopped.wait())]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        turns.stop(None)
        for task in tasks:
            task.cancel()
        outcomes = await asyncio.gather(*tasks, turns.wait_for_calls(), return_exceptions=True)
    for outcome in (turns.failure, *outcomes):
        if isinstance(outcome, Exception):
            raise outcome


class _Turns:
    """Counts, orders and records the calls of one program, which may make several at once."""

    def __init__(self, session: EpisodeSession) -> None:
        self._session = session
        record, limits = session.record, session.settings.episode
        self._max_turns = record.task.max_jobs * min(limits.max_turns, record.agent.max_turns or limits.max_turns)
        self._trajectory = Trajectory(Path(record.path, "trajectory.jsonl"))
        self._trajectory.add({"role": "user", "content": session.instructions})
        self._in_order = asyncio.Lock()
        self._calls: set[asyncio.Task[str]] = set()
        self.stopped = asyncio.Event()
        self.failure: Exception | None = None
        """What went wrong in a call through no fault of the agent's."""

    async def take(self, name: str, arguments: Mapping[str, Any]) -> str:
        """Run a tool as one turn, and return its reply. A call that changes anything ends even if its caller leaves."""
        number = self._session.record.turns + 1
        if self.stopped.is_set() or number > self._max_turns:
            return self._refusal
        self._session.update(turns=number)
        self._session.report_progress(Progress(stage="agent", step=number))
        call = asyncio.create_task(self._run_and_record(ToolCall(name, arguments, f"call_{number}")))
        self._calls.add(call)
        call.add_done_callback(self._after_call)
        try:
            await asyncio.wait([call])
        finally:
            if name in _TOOLS_THAT_ONLY_WAIT:
                call.cancel()
        return self._refusal if call.cancelled() else call.result()

    def stop(self, reason: str | None) -> None:
        """End the agent's work and cancel its calls, unless it has ended already."""
        if self.stopped.is_set():
            return
        self.stopped.set()
        self._session.update(stop_reason=self._session.stop_reason or reason)
        for call in self._calls:
            call.cancel()

    async def wait_for_calls(self) -> None:
        if self._calls:
            await asyncio.wait(self._calls)

    @property
    def _refusal(self) -> str:
        if self.failure:
            return ToolError(f"the episode has failed, which was not your doing: {redact(str(self.failure))}").reply
        reason = self._session.record.stop_reason
        return ToolError(f"{WORK_HAS_ENDED} ({reason})" if reason else WORK_HAS_ENDED).reply

    async def _run_and_record(self, call: ToolCall) -> str:
        reply = ToolError("the call was cancelled").reply
        try:
            reply = await self._run(call)
        except Exception as error:
            self.failure = self.failure or error
            reply = self._refusal
        finally:
            native = DIALECTS["native"]
            self._trajectory.add(native.said(Turn(calls=(call,))))
            self._trajectory.add(native.result(call, reply))
        return reply

    async def _run(self, call: ToolCall) -> str:
        async with self._in_order:
            if call.name not in _TOOLS_THAT_ONLY_WAIT:
                return await self._session.call(call.name, call.arguments)
        return await self._session.call(call.name, call.arguments)

    def _after_call(self, call: asyncio.Task[str]) -> None:
        self._calls.discard(call)
        if self.failure or self._session.record.passed or self._session.stop_reason == "max_attempts":
            self.stop(None)
        elif self._session.record.turns == self._max_turns and not self._calls:
            self.stop("max_turns")
