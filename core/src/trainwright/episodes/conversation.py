"""The agent's part of an episode: six tools, limited attempts, nudges and a turn limit."""

import asyncio
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from trainwright.episodes import instructions
from trainwright.episodes.agent import profile_of
from trainwright.episodes.record import Baseline
from trainwright.episodes.workspace import INSTRUCTIONS, Workspace
from trainwright.jobs.job import Job
from trainwright.portable.dialects import AGENT_DIALECTS
from trainwright.portable.rollout import ToolError, perform
from trainwright.portable.tools import Tool
from trainwright.portable.turns import Message, Policy
from trainwright.probe.problem import Problem, Verdict
from trainwright.settings.schema import EpisodeSettings
from trainwright.tasks.task import Task

Probe = Callable[[Mapping[str, str]], Verdict]


class Desk:
    """The tools. Their docstrings are what the agent reads."""

    def __init__(self, workspace: Workspace, probe: Probe, max_attempts: int) -> None:
        self._workspace, self._probe, self._max_attempts = workspace, probe, max_attempts
        self.baselines: Sequence[Baseline] = ()
        self.submissions: list[tuple[Problem, ...]] = []
        self.job: Job | None = None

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
        return "\n".join(sorted(self._workspace.files))

    def get_baseline_scores(self) -> str:
        """Each untrained model's score."""
        return json.dumps({baseline.model.name: round(baseline.mean, 3) for baseline in self.baselines})

    def submit_job(self) -> str:
        """Check the job and train it."""
        verdict = self._probe({name: text for name, text in self._workspace.files.items() if name != INSTRUCTIONS})
        self.submissions.append(verdict.problems)
        self.job = verdict.job
        if verdict.ok:
            return "Accepted."
        left = self._max_attempts - len(self.submissions)
        return "\n".join([f"Refused. Attempts left: {left}.", *(f"- {problem}" for problem in verdict.problems)])

    def invoke(self, name: str, arguments: dict[str, Any]) -> str:
        try:
            return str(getattr(self, name)(**arguments))
        except ValueError as error:
            if name == "submit_job":  # The probe reports by its verdict, so this is not the agent's mistake.
                raise
            raise ToolError(str(error)) from None

    @property
    def closed(self) -> str | None:
        if self.job:
            return "submitted"
        return "max_attempts" if len(self.submissions) >= self._max_attempts else None


_NAMES = ("read_file", "write_file", "edit_file", "list_files", "get_baseline_scores", "submit_job")
TOOLS = tuple(Tool.of(getattr(Desk, name)) for name in _NAMES)


async def converse(
    policy: Policy,
    desk: Desk,
    task: Task,
    limits: EpisodeSettings,
    on_message: Callable[[Message], None] = lambda _: None,
    before_turn: Callable[[], None] = lambda: None,
) -> str:
    """Let the agent work until it is done, and say why it stopped."""
    profile = profile_of(policy)
    dialect = AGENT_DIALECTS[profile.dialect]
    messages: list[Message] = []

    def say(message: Message) -> None:
        messages.append(message)
        on_message(message)

    system = instructions.BRIEF_SYSTEM if profile.brief else instructions.SYSTEM
    say({"role": "system", "content": dialect.system(system, TOOLS)})
    say({"role": "user", "content": instructions.brief(task) if profile.brief else desk.read_file(INSTRUCTIONS)})
    nudges = 0
    for number in range(min(limits.max_turns, profile.max_turns or limits.max_turns)):
        before_turn()
        turn = await policy.act(list(messages), dialect.offered(TOOLS))
        if turn.stop_reason == "context" and not turn.text:
            return "context"
        turn = dialect.read(turn, TOOLS, number)
        say(dialect.said(turn))
        if turn.stop_reason != "stop" and profile.ends_when_cut:
            return turn.stop_reason
        calls = iter(perform(turn.calls, TOOLS, desk.invoke))
        for request in turn.calls:
            # In a thread, since the probe blocks.
            say(dialect.result(request, (await asyncio.to_thread(calls.__next__)).result))
            if desk.closed:
                return desk.closed
        if not turn.calls:
            if nudges == limits.max_nudges:
                return "stalled"
            nudges += 1
            cut = "Your reply was cut off. " if turn.stop_reason == "length" else ""
            say({"role": "user", "content": cut + instructions.NUDGE})
    return "max_turns"
