"""The agent's part of an episode: turns, nudges and their limits."""

from collections.abc import Callable

from trainwright.episodes import instructions
from trainwright.episodes.agent import profile_of
from trainwright.episodes.desk import Desk
from trainwright.episodes.workspace import INSTRUCTIONS
from trainwright.portable.dialects import AGENT_DIALECTS
from trainwright.portable.rollout import ToolError, checked
from trainwright.portable.turns import Message, Policy
from trainwright.settings.schema import EpisodeSettings
from trainwright.tasks.task import Task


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
    say({"role": "system", "content": dialect.system(system, desk.tools)})
    say({"role": "user", "content": instructions.brief(task) if profile.brief else desk.read_file(INSTRUCTIONS)})
    nudges = 0
    for number in range(task.max_jobs * min(limits.max_turns, profile.max_turns or limits.max_turns)):
        before_turn()
        turn = await policy.act(list(messages), dialect.offered(desk.tools))
        if turn.stop_reason == "context" and not turn.text:
            return "context"
        turn = dialect.read(turn, desk.tools, number)
        say(dialect.said(turn))
        if turn.stop_reason != "stop" and profile.ends_when_cut:
            return turn.stop_reason
        for index, request in enumerate(turn.calls):
            try:
                reply = await desk.invoke(request.name, checked(request, index, desk.tools))
            except ToolError as error:
                reply = error.reply
            say(dialect.result(request, reply))
            if desk.closed:
                return desk.closed
        if not turn.calls:
            if nudges == limits.max_nudges:
                return "stalled"
            nudges += 1
            cut = "Your reply was cut off. " if turn.stop_reason == "length" else ""
            say({"role": "user", "content": cut + instructions.NUDGE})
    return "max_turns"
