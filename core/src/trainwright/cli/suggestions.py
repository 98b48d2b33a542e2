"""The next steps that several commands suggest."""

from trainwright import defaults
from trainwright.cli.context import CommandContext
from trainwright.records.episode import Episode


def suggest_after_episode(context: CommandContext, episode: Episode) -> None:
    """Suggest resuming an episode that has no reward, and otherwise looking at it."""
    if episode.reward is None:
        context.suggest("continue the episode once the cause is fixed", "run", "--resume", episode.id)
    else:
        context.suggest("see this episode in a browser", defaults.VIEW_COMMAND)
