"""The `evaluate` command."""

from collections.abc import Sequence
from dataclasses import asdict

import click

from trainwright.commands import CommandContext
from trainwright_evidence.commands.formatting import format_evaluation
from trainwright_evidence.commands.options import evaluation_options, settings_for
from trainwright_evidence.evaluation import evaluate_agent
from trainwright_evidence.tasks import load_tasks


@click.command("evaluate")
@click.argument("checkpoint")
@evaluation_options
@click.pass_obj
def command(
    context: CommandContext, checkpoint: str, tasks: Sequence[str], episodes: int, training_seed: int | None
) -> None:
    """Score an agent on the test split, with 95% intervals.

    CHECKPOINT is RUN:STEP, or RUN or "latest" for a run's last step. It may also be a registered agent, such as search
    or openai:MODEL, or one of the baselines of `compare`.
    """
    evaluation = context.run(
        lambda engine: evaluate_agent(engine, checkpoint, load_tasks(engine, tasks), episodes, training_seed),
        settings_for(context, checkpoint),
        many=True,
    )
    context.emit(asdict(evaluation), format_evaluation(evaluation))
