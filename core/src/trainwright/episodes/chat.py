"""The chat loop, which lets a policy work through an episode's tools until it submits or reaches a limit."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from trainwright.episodes.agent import profile_of
from trainwright.episodes.instructions import BRIEF_SYSTEM, NUDGE, SYSTEM
from trainwright.episodes.services import Services
from trainwright.episodes.session import TIME_LIMIT, EpisodeSession
from trainwright.episodes.time_limit import expiring_after
from trainwright.episodes.trajectory import ResumedPolicy, Trajectory
from trainwright.jobs.result import Progress
from trainwright.rollout.dialects import agent_dialect
from trainwright.rollout.loop import perform_call
from trainwright.rollout.messages import Message, Policy, Turn
from trainwright.rollout.tools import Tool
from trainwright.scheduler.budget import AgentMeter, EpisodeBudgetSpent
from trainwright.tasks.models import installed_call_formats
from trainwright.tasks.task import Task


class ToolProvider(Protocol):
    """What the chat loop needs of a session. In a rehearsal, the agent's tools play this part on their own."""

    @property
    def tools(self) -> Sequence[Tool]: ...

    @property
    def stop_reason(self) -> str | None: ...

    async def call(self, name: str, arguments: Mapping[str, Any]) -> str: ...


class _MeteredPolicy:
    """Lets a policy take each turn only when its budgets allow that."""

    def __init__(self, policy: Policy, meter: AgentMeter) -> None:
        self.profile = profile_of(policy)
        self._policy = policy
        self._meter = meter

    async def act(self, messages: Sequence[Message], tools: Sequence[Tool]) -> Turn:
        return await self._meter.take_turn(self._policy, messages, tools)


async def play_session(session: EpisodeSession, policy: Policy, services: Services) -> None:
    """Let a policy do the agent's work in a session, within its budget. Turns that are already stored cost nothing."""
    meter = AgentMeter(services.home, session.payer, services.costs_of(session.record.agent))
    policy = _MeteredPolicy(policy, meter)
    trajectory = Trajectory(Path(session.record.path, "trajectory.jsonl"))
    stored_turns = trajectory.earlier_turns
    if stored_turns:
        policy = ResumedPolicy(stored_turns, policy)
    turns = 0

    def on_message(message: Message) -> None:
        nonlocal turns
        if message["role"] == "assistant":
            turns += 1
        trajectory.add(message)

    def before_turn() -> None:
        session.report_progress(Progress(stage="agent", step=turns + 1))

    task, limits = session.record.task, services.settings.episode
    time_limit = asyncio.timeout(None)
    try:
        with meter.active(), expiring_after(time_limit, limits.max_seconds):
            async with time_limit:
                reason = await chat(policy, session, session.instructions, task, services, on_message, before_turn)
        session.update(stop_reason=reason)
    except TimeoutError:
        if not time_limit.expired():
            raise
        session.update(stop_reason=TIME_LIMIT)
    except EpisodeBudgetSpent as spent:
        session.update(stop_reason="budget", error=str(spent))
    finally:
        session.update(turns=turns, input_tokens=meter.input_tokens, output_tokens=meter.output_tokens)


async def chat(
    policy: Policy,
    session: ToolProvider,
    instructions: str,
    task: Task,
    services: Services,
    on_message: Callable[[Message], None] = lambda _: None,
    before_turn: Callable[[], None] = lambda: None,
) -> str:
    """Alternate between the policy's turns and the tools' replies, and return the reason why that stopped."""
    profile, limits = profile_of(policy), services.settings.episode
    dialect = agent_dialect(profile.dialect, installed_call_formats(services.registry))
    messages: list[Message] = []

    def add(message: Message) -> None:
        messages.append(message)
        on_message(message)

    add({"role": "system", "content": dialect.system(BRIEF_SYSTEM if profile.brief else SYSTEM, session.tools)})
    add({"role": "user", "content": instructions})
    turns_a_job = min(limits.max_turns, profile.max_turns or limits.max_turns)
    nudges = 0
    for number in range(task.max_jobs * turns_a_job):
        before_turn()
        turn = await policy.act(list(messages), dialect.offered(session.tools))
        if turn.stop_reason == "context" and not turn.text:
            return "context"
        turn = dialect.read(turn, session.tools, number)
        add(dialect.said(turn))
        if turn.stop_reason != "stop" and profile.ends_when_cut:
            return turn.stop_reason
        for index, request in enumerate(turn.calls):
            call = await perform_call(request, index, session.tools, session.call)
            add(dialect.result(request, call.result))
            if session.stop_reason:
                return session.stop_reason
        if not turn.calls:
            if nudges == limits.max_nudges:
                return "stalled"
            nudges += 1
            nudge = f"Your reply was cut off. {NUDGE}" if turn.stop_reason == "length" else NUDGE
            add({"role": "user", "content": nudge})
    return "max_turns"
