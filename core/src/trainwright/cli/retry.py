"""`trainwright retry`."""

import click

from trainwright.cli.context import CommandContext
from trainwright.cli.options import provider_option, shared_options
from trainwright.cli.reports import episode_report
from trainwright.cli.suggestions import suggest_after_episode


@click.command()
@click.argument("id", default="latest")
@provider_option
@shared_options
@click.pass_obj
def retry(context: CommandContext, id: str) -> int:
    """Rerun a job that failed or whose weights were deleted.

    The job of the episode ID, by default the latest, runs as a new episode. The old episode keeps its record.
    """
    episode = context.run(lambda engine: engine.retry(id))
    context.emit(episode.summary(), episode_report(episode))
    suggest_after_episode(context, episode)
    return 0 if episode.status == "completed" else 1
