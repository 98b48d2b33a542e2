"""`trainwright worker`."""

import click

from trainwright.cli.context import CommandContext
from trainwright.cli.options import provider_option, shared_options


@click.command()
@click.option("--max-pods", type=click.IntRange(min=1), help="The most jobs to run at once.")
@click.option("--once", is_flag=True, help="Stop when the queue is empty.")
@provider_option
@shared_options
@click.pass_obj
def worker(context: CommandContext, max_pods: int | None, once: bool) -> None:
    """Run the trainings and evaluations that wait in the queue.

    `run` and `train` serve the queue themselves. Use this command to finish the jobs of a command that was killed, or
    the episode of a coding agent that has left.
    """
    finished = context.run(lambda engine: engine.work(once=once, capacity=max_pods))
    context.emit({"finished": finished}, f"The queue is empty. Jobs finished: {finished}.")
    if finished:
        context.suggest("see the results", "runs")
