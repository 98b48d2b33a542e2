"""The `rescore` command."""

from dataclasses import asdict

import click

from trainwright import Engine
from trainwright.commands import CommandContext, format_number, format_table, shared_options
from trainwright_evidence.rescoring import RescoredRun, rescore_run

_MAX_CHANGES_SHOWN = 40


@click.command("rescore")
@click.argument("run")
@shared_options
@click.pass_obj
def command(context: CommandContext, run: str) -> None:
    """Show what a run would have taught under another reward.

    This applies the reward of the current settings to the stored episodes of RUN. It runs no job and changes nothing.
    """

    async def work(engine: Engine) -> RescoredRun:
        return rescore_run(engine, run)

    rescored = context.run(work)
    context.emit(asdict(rescored), _format_run(rescored))


def _format_run(run: RescoredRun) -> str:
    name = f"{run.id} (simulated)" if run.simulated else run.id
    weights = ", ".join(f"{term} {weight:g}" for term, weight in run.new_weights.items())
    step_rows = [
        (step.step, format_number(step.mean_reward), format_number(step.mean_new_reward), step.sign_changes)
        for step in run.steps
    ]
    changed = [episode for episode in run.episodes if episode.sign_changed]
    summary = f"{len(changed)} of {len(run.episodes)} advantages change sign."
    if len(changed) > _MAX_CHANGES_SHOWN:
        summary += " Use --json to list them all."
    lines = [
        f"{name} under {weights}",
        format_table([("step", "mean reward", "new", "sign changes"), *step_rows]),
        summary,
    ]
    if changed:
        episode_rows = [
            (episode.step, episode.id, f"{episode.advantage:+.4f}", f"{episode.new_advantage:+.4f}")
            for episode in changed[:_MAX_CHANGES_SHOWN]
        ]
        lines.append(format_table([("step", "episode", "advantage", "new"), *episode_rows]))
    return "\n".join(lines)
