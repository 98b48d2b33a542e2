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
    """Run the trainings and evaluations in the queue."""
    finished = context.run(lambda engine: engine.work(once=once, capacity=max_pods))
    context.emit({"finished": finished}, f"The queue is empty. Jobs finished: {finished}.")
