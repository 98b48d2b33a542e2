"""The `improve` command."""

import math
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from trainwright import Archive, Engine, Episode
from trainwright.commands import (
    CommandContext,
    agent_options,
    experiment_rows,
    format_table,
    format_usd,
    provider_option,
    seed_option,
    shared_options,
    task_options,
)
from trainwright_improve.explanation import Explanation
from trainwright_improve.improvement import DEFAULT_MAX_JOBS, DEFAULT_MINUTES, PLANNER_MAX_JOBS, improve_model
from trainwright_improve.result import Improvement

_CHARACTERS_SHOWN = 100


@click.command("improve")
@task_options
@click.option("--test", "test_file", metavar="FILE", help="A file of test rows. The chosen model is scored on it once.")
@click.option("--prompt", multiple=True, metavar="COLUMN", help="The data's column of questions. It can be repeated.")
@click.option("--answer", metavar="COLUMN", help="The data's column of answers.")
@click.option("--minutes", type=float, help=f"The most time to take, with all scoring.  [default: {DEFAULT_MINUTES:g}]")
@click.option(
    "--budget", type=click.FloatRange(min=0), metavar="USD", help="The most to spend.  [default: budget.episode_usd]"
)
@click.option(
    "--max-jobs",
    type=click.IntRange(1, 100),
    help=f"The most jobs to train. The default is the task's max_jobs if that is above 1. Otherwise it is "
    f"{PLANNER_MAX_JOBS}, or {DEFAULT_MAX_JOBS} if an agent designs the jobs.",
)
@agent_options
@provider_option
@seed_option
@shared_options
@click.pass_obj
def command(
    context: CommandContext,
    test_file: str | None,
    prompt: Sequence[str],
    answer: str | None,
    minutes: float | None,
    budget: float | None,
    max_jobs: int | None,
) -> None:
    """Train the best small model that the time allows.

    Give a file of questions and answers, or any other task, as --task. A scripted planner designs the jobs, unless you
    name an agent with --agent or --model.

    If this command is interrupted, run it again to resume it. If it had finished, it prints the stored result.
    """
    began = time.monotonic()
    if budget is not None and not math.isfinite(budget):
        raise click.UsageError("--budget takes a number of dollars")
    options: dict[str, Any] = {"prompt": list(prompt), "answer": answer}
    if test_file:
        is_on_the_hub = test_file.startswith("hf:")
        options["test_file"] = test_file if is_on_the_hub else str(Path(test_file).expanduser().absolute())

    async def work(engine: Engine) -> Improvement:
        task = engine.task(options={key: value for key, value in options.items() if value})
        return await improve_model(engine, task, budget, max_jobs, minutes, began)

    improvement = context.run(work)
    context.emit(improvement.as_json(), "\n".join(_report(improvement, context.settings().home)).rstrip())
    if improvement.adapter:
        context.suggest("keep this model", "export", "model", improvement.episode.id, "my-model")


def _report(improvement: Improvement, home: Path) -> Iterator[str]:
    episode = improvement.episode
    yield format_table([*_rows(improvement), *_cost_rows(episode, home)])
    if improvement.explanation:
        yield from _wrong_answers(improvement.explanation)
    yield ""
    for warning in improvement.warnings:
        yield f"Warning: {warning}"
    if not improvement.post_ci:
        yield f"Nothing beat the base model: no job finished ({episode.error or episode.status})."
    elif not improvement.improved:
        yield "Nothing beat the base model: the gain's interval does not lie above zero."


def _rows(improvement: Improvement) -> Iterator[tuple[str, object]]:
    episode, test, explanation = improvement.episode, improvement.test, improvement.explanation
    summary = episode.summary()
    yield "episode", f"{episode.id} (simulated)" if episode.simulated else episode.id
    yield from experiment_rows(summary)
    if improvement.post_ci and episode.uplift_ci:
        gain_low, gain_high = episode.uplift_ci
        yield "base model", f"{episode.best_pre:.3f} on {summary['eval_items']} {episode.split} items"
        yield "trained", f"{episode.post:.3f}, {_interval(improvement.post_ci)}"
        yield "gain", f"{episode.uplift:+.3f}, 95% interval {gain_low:+.3f} to {gain_high:+.3f}"
    if test:
        yield "test score", f"{test.score:.3f}, {_interval(test.interval)}, on {test.items:,} items"
        which = "all" if test.untrained_items == test.items else "the first"
        yield "untrained on test", f"{test.untrained_score:.3f} on {which} {test.untrained_items:,} items"
    if explanation and explanation.commonest_answer:
        always = f"for always answering {_short(explanation.commonest_answer)}"
        yield "commonest answer", f"{explanation.commonest_answer_score:.3f} on {explanation.split}, {always}"
    if improvement.adapter:
        yield "adapter", improvement.adapter
    if improvement.job:
        yield "job", improvement.job


def _cost_rows(episode: Episode, home: Path) -> Iterator[tuple[str, object]]:
    """Yield the real cost and, for a simulated episode, the simulated cost. `Episode.cost_usd` is their sum."""
    with Archive(home) as archive:
        costs = archive.costs(episode=episode.id)
    real_usd = None if episode.cost_usd is None else sum(row["usd"] for row in costs if not row["simulated"])
    yield "episode's cost", format_usd(real_usd)
    if episode.simulated:
        yield "simulated cost", format_usd(sum(row["usd"] for row in costs if row["simulated"]))


def _wrong_answers(explanation: Explanation) -> Iterator[str]:
    if explanation.confusions:
        yield f"\nThe most confused labels on the {explanation.split} split:"
        rows = [(_short(pair.expected), _short(pair.given), pair.count) for pair in explanation.confusions]
        yield format_table([("right", "given", "times"), *rows])
    elif explanation.mistakes:
        yield f"\nSome wrong answers on the {explanation.split} split:"
        for mistake in explanation.mistakes:
            yield f"- {_short(mistake.prompt)}"
            yield f"  right: {_short(mistake.expected)}; given: {_short(mistake.given)}"


def _interval(bounds: tuple[float, float]) -> str:
    return f"95% interval {bounds[0]:.3f} to {bounds[1]:.3f}"


def _short(text: str | None) -> str:
    line = "(none)" if text is None else " ".join(text.split())
    return line if len(line) <= _CHARACTERS_SHOWN else f"{line[:_CHARACTERS_SHOWN]}..."
