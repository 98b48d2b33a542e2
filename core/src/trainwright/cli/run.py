"""`trainwright run`."""

import click

from trainwright.cli.context import CommandContext
from trainwright.cli.options import agent_options, provider_option, seed_option, shared_options, task_options
from trainwright.cli.reports import episode_report
from trainwright.cli.suggestions import suggest_after_episode
from trainwright.engine import Engine
from trainwright.records.episode import Episode


@click.command()
@task_options
@agent_options
@click.option(
    "--resume",
    is_flag=False,
    flag_value="latest",
    metavar="[ID]",
    help="Resume the interrupted episode ID, or by default the latest episode.",
)
@provider_option
@seed_option
@shared_options
@click.pass_obj
def run(context: CommandContext, resume: str | None) -> int:
    """Play one episode, from writing a job to scoring it.

    An agent writes a training job for a small model. The job is trained, and the model is scored on hidden items.
    """

    async def play_episode(engine: Engine) -> Episode:
        if resume:
            return await engine.resume_episode(resume)
        task, seed = engine.task(), engine.settings.seed
        return await engine.run_episode(task, engine.policy(task, seed), seed)

    episode = context.run(play_episode)
    context.emit(episode.summary(), episode_report(episode))
    suggest_after_episode(context, episode)
    return 1 if episode.reward is None else 0
