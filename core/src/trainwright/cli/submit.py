"""`trainwright submit`."""

from pathlib import Path

import click

from trainwright.cli.context import CliContext
from trainwright.cli.options import folder_argument, provider_option, seed_option, shared_options, task_options
from trainwright.cli.reports import episode_report
from trainwright.cli.suggestions import suggest_after_episode


@click.command()
@folder_argument
@task_options
@provider_option
@seed_option
@shared_options
@click.pass_obj
def submit(context: CliContext, folder: Path) -> int:
    """Train a workspace's job, and score it on the hidden items.

    This is recorded as an episode with one attempt. The exit code is 1 if the job is invalid or gets no reward.
    """
    settings = context.settings_for_workspace(folder)
    episode = context.run(lambda engine: engine.submit(engine.task(), folder, engine.settings.seed), settings)
    context.emit(episode.summary(), episode_report(episode))
    if episode.status == "invalid":
        context.suggest("check the workspace after you have edited it", "validate", str(folder))
    else:
        suggest_after_episode(context, episode)
    return 0 if episode.passed and episode.reward is not None else 1
