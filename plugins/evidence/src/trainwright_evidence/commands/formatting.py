"""Formats the values and tables that several of the commands print."""

from collections.abc import Sequence

from trainwright.commands import format_number, format_table
from trainwright_evidence.estimates import METRICS, Estimate
from trainwright_evidence.evaluation import Evaluation, Scores


def format_with_interval(value: float | None, interval: Sequence[float] | None, spec: str) -> str:
    """Format a value and its interval with a format spec, as in "0.500 (0.400 to 0.600)"."""
    text = format_number(value, spec)
    if interval:
        low, high = interval
        text += f" ({low:{spec}} to {high:{spec}})"
    return text


def format_estimate(estimate: Estimate, spec: str) -> str:
    """Format a mean and its interval with a format spec."""
    return format_with_interval(estimate.mean, estimate.interval, spec)


def format_fixed_job(order: Sequence[str]) -> str:
    """Describe the best fixed job and its fallbacks."""
    job, *fallbacks = order
    lines = [f"Where that is not allowed, it falls back to {fallback}." for fallback in fallbacks]
    return "\n".join([f"The best fixed job is {job}.", *lines])


def format_evaluation(evaluation: Evaluation) -> str:
    """Format an agent's scores as a heading, a table, and any notes that affect how the table should be read."""
    agent = evaluation.agent
    if evaluation.scripted:
        agent += " (scripted)"
    if evaluation.simulated:
        agent += " (simulated)"
    rows = [_score_row(scores.task, scores) for scores in evaluation.tasks]
    if len(rows) > 1:
        rows.append(_score_row("all", evaluation))
    lines = [
        f"{agent}: {len(evaluation.episode_ids)} episodes on the {evaluation.split} split, 95% intervals",
        format_table([("task", *METRICS, "completed", "distinct jobs"), *rows]),
    ]
    if evaluation.completion_rate.mean != 1:
        lines.append("post and uplift cover only the jobs that completed.")
    if evaluation.left_out:
        lines.append(f"{evaluation.left_out} episodes had no reward, and are left out.")
    if evaluation.training_seed is not None:
        seed = evaluation.training_seed
        lines.append(f"All jobs trained with seed {seed}, so the intervals do not cover variation between seeds.")
    if evaluation.hardware_mismatch:
        lines.append("A baseline was scored on different hardware, which can change a score by itself.")
    if evaluation.hidden_items_exposed:
        lines.append("The hidden items were within the agent's reach, so its scores may not be honest.")
    return "\n".join(lines)


def _score_row(label: str, scores: Scores) -> tuple[object, ...]:
    return (
        label,
        format_estimate(scores.reward, ".3f"),
        format_estimate(scores.post, ".3f"),
        format_estimate(scores.uplift, "+.3f"),
        format_estimate(scores.completion_rate, ".0%"),
        scores.distinct_jobs,
    )
