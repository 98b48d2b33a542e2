"""`trainwright show`."""

import click

from trainwright.cli.context import CommandContext, existing_home
from trainwright.cli.options import shared_options
from trainwright.cli.reports import episode_report, run_report
from trainwright.errors import TrainwrightError
from trainwright.store.home import Home

_ADVICE = "`trainwright runs` lists the ids"


@click.command()
@click.argument("id")
@shared_options
@click.pass_obj
def show(context: CommandContext, id: str) -> None:
    """Show the details of an episode or a run.

    ID is any unique part of an id. "latest" means the latest run, or the latest episode in a home without runs.
    """
    with existing_home(context.settings()) as home:
        if home and id == "latest":
            id = _latest_id(home)
        runs = [home.runs.summary(run) for run in home.runs.matching(id)] if home else []
        episodes = home.episodes.matching(id, limit=2) if home else []
    if len(runs) + len(episodes) > 1:
        raise TrainwrightError(f"several ids match {id!r}, so give a longer part; {_ADVICE}")
    if episodes:
        context.emit(episodes[0].summary(), episode_report(episodes[0]))
    elif runs:
        context.emit(runs[0], run_report(runs[0]))
    else:
        raise TrainwrightError(f"no id matches {id!r}; {_ADVICE}")


def _latest_id(home: Home) -> str:
    runs = home.runs.matching()
    return runs[-1] if runs else home.episodes.find("latest").id
