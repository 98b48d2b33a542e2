"""Commands for one episode: by an agent, or by hand."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from trainwright.cli.context import CommandContext
from trainwright.cli.options import agent_options, provider_option, seed_option, shared_options, task_options
from trainwright.cli.reports import episode_report
from trainwright.engine import Engine
from trainwright.episodes.workspace import INSTRUCTIONS
from trainwright.records.episode import Episode

_Command = TypeVar("_Command", bound=Callable[..., Any])
_FOLDER = click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))


@click.command()
@task_options
@agent_options
@click.option("--resume", is_flag=False, flag_value="latest", metavar="[ID]", help="Go on with an episode.")
@provider_option
@seed_option
@shared_options
@click.pass_obj
def run(call: CommandContext, resume: str | None) -> int:
    """Run one episode: write a job, train it, score it."""

    async def work(engine: Engine) -> Episode:
        if resume:
            return await engine.resume_episode(resume)
        task, seed = engine.task(), engine.settings.seed
        return await engine.run_episode(task, engine.policy(task, seed), seed)

    episode = call.run(work)
    call.emit(episode.summary(), episode_report(episode))
    return int(episode.reward is None)


@click.command()
@_FOLDER
@task_options
@click.option("--starter", is_flag=True, help="A working job instead of a skeleton.")
@shared_options
@click.pass_obj
def init(call: CommandContext, folder: Path, starter: bool) -> None:
    """Write a workspace to edit by hand."""

    async def work(engine: Engine) -> None:
        engine.init(engine.task(), folder, starter=starter)

    call.run(work)
    call.emit({"path": str(folder.resolve())}, f"Wrote {folder}. Start with {folder / INSTRUCTIONS}.")


@click.command()
@_FOLDER
@task_options
@shared_options
@click.pass_obj
def validate(call: CommandContext, folder: Path) -> int:
    """Probe a workspace, and list its problems."""
    verdict = call.run(lambda engine: engine.validate(engine.task(), folder))
    problems = [problem.model_dump() for problem in verdict.problems]
    text = "\n".join(f"{problem} [{problem.code}]" for problem in verdict.problems)
    call.emit({"ok": verdict.ok, "problems": problems}, text or "The workspace is valid.")
    return int(not verdict.ok)


@click.command()
@_FOLDER
@task_options
@provider_option
@seed_option
@shared_options
@click.pass_obj
def submit(call: CommandContext, folder: Path) -> int:
    """Train and score a workspace."""
    episode = call.run(lambda engine: engine.submit(engine.task(), folder, engine.settings.seed))
    call.emit(episode.summary(), episode_report(episode))
    return int(episode.reward is None or not episode.passed)
