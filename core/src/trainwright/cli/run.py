"""`trainwright run`."""

import click

from trainwright.cli.context import CommandContext
from trainwright.cli.options import agent_options, provider_option, seed_option, shared_options, task_options
from trainwright.cli.reports import episode_report
from trainwright.engine import Engine
from trainwright.records.episode import Episode


@click.command()
@task_options
@agent_options
@click.option(
    "--resume", is_flag=False, flag_value="latest", metavar="[ID]", help="Resume this episode, or the latest."
)
@provider_option
@seed_option
@shared_options
@click.pass_obj
def run(context: CommandContext, resume: str | None) -> int:
    """Run one episode: write a job, train it, score it."""

    async def play_episode(engine: Engine) -> Episode:
        if resume:
            return await engine.resume_episode(resume)
        task, seed = engine.task(), engine.settings.seed
        return await engine.run_episode(task, engine.policy(task, seed), seed)

    episode = context.run(play_episode)
    context.emit(episode.summary(), episode_report(episode))
    return 1 if episode.reward is None else 0
