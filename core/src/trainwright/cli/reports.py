"""The reports on an episode and on a run, which several commands print."""

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trainwright.cli.terminal import format_duration, format_number, format_table, format_usd, with_mark
from trainwright.inputs.tables import flatten
from trainwright.jobs.settings import Stage
from trainwright.json_lines import read_json_lines
from trainwright.records.episode import Episode
from trainwright.tasks.task import GRPO

Row = tuple[str, object]
"""A label and its value."""


def episode_report(episode: Episode) -> str:
    """Describe an episode: its agent, its job, its scores, its reward and its cost."""
    return format_table(
        [
            ("episode", episode.id),
            ("status", _status(episode)),
            ("task", episode.task.name),
            *_agent_rows(episode),
            *experiment_rows(episode.summary()),
            *_job_rows(episode),
            *_training_rows(episode),
            *_score_rows(episode),
            *_reward_rows(episode),
            ("agent tokens", _agent_tokens(episode)),
            ("cost", _cost(episode)),
            ("folder", episode.path),
        ]
    )


def _cost(episode: Episode) -> str:
    """Return the cost. If only a part of it is simulated, the real dollars are stated apart."""
    real_usd = (episode.cost_usd or 0) - episode.simulated_usd
    if episode.simulated_usd and real_usd > 1e-9:
        return f"{format_usd(real_usd)}, and {format_usd(episode.simulated_usd)} simulated"
    return format_usd(episode.cost_usd)


def experiment_rows(episode: Mapping[str, Any]) -> list[tuple[str, object]]:
    """Return a row for `format_table` about each experiment. `episode` is the result of `Episode.summary`."""
    rows: list[Row] = []
    for experiment in episode["experiments"]:
        if experiment["dev_score"] is None:
            outcome = str(experiment["error"] or "not finished")
        else:
            outcome = f"dev score {experiment['dev_score']:.3f}, {experiment['tokens']:,} tokens"
        is_chosen = experiment["number"] == episode["chosen"]
        rows.append((f"experiment {experiment['number']}", with_mark(outcome, "chosen", is_chosen)))
    return rows


def run_report(run: Mapping[str, Any]) -> str:
    """Describe a run's steps from its summary. A warm-started run is shown after the steps that it continues from."""
    title = with_mark(run["id"], "simulated", run["simulated"])
    if run["start"]:
        title += f", warm-started from {run['start']}"
    rows: list[tuple[object, ...]] = [("step", "mean reward", "episodes", "held out", "checkpoint")]
    for step in run["arc"]:
        mean_reward, held_out_reward = format_number(step["mean_reward"]), format_number(step["held_out_reward"])
        checkpoint = f"{step['run']}:{step['step']}" if step["checkpoint"] else None
        rows.append((step["arc_step"], mean_reward, step["episodes"], held_out_reward, checkpoint))
    return f"{title}\n{format_table(rows)}\nfolder: {run['path']}"


def _status(episode: Episode) -> str:
    status = with_mark(episode.status, "simulated", episode.simulated)
    if episode.status == "job_failed" and episode.cached:
        return f"{status}: {episode.error} (a stored failure; `trainwright retry` runs the job again)"
    return f"{status}: {episode.error}" if episode.error else status


def _agent_rows(episode: Episode) -> list[Row]:
    agent = episode.agent
    name = with_mark(f"{agent.name} {agent.model}" if agent.model else agent.name, "scripted", agent.scripted)
    rows: list[Row] = [("agent", f"{name}; turns {episode.turns}, attempts {episode.attempts}")]
    if episode.hidden_items_exposed:
        rows.append(("warning", "the hidden items were within the agent's reach, so the score may not be honest"))
    if episode.submissions:
        rows += [("problem", problem) for problem in episode.submissions[-1]]
    return rows


def _agent_tokens(episode: Episode) -> str:
    return "unknown" if episode.agent.external else f"{episode.input_tokens:,} in, {episode.output_tokens:,} out"


def _job_rows(episode: Episode) -> list[Row]:
    """Describe the job in one row if it is a single GRPO stage, and otherwise add rows for each stage."""
    if episode.settings is None:
        return []
    base_model, stages = episode.settings.base_model, episode.settings.stages
    if [stage.method for stage in stages] == [GRPO]:
        return [("job", with_mark(f"{base_model}, {_schedule(stages[0])}", "cached", episode.cached))]
    rows: list[Row] = [("job", with_mark(base_model, "cached", episode.cached))]
    metrics_file = Path(episode.path, "metrics.jsonl")
    metrics = read_json_lines(metrics_file) if metrics_file.is_file() else []
    for number, stage in enumerate(stages, 1):
        other_keys = stage.model_dump(exclude={"method", "steps", "learning_rate"})
        rows.append((f"  stage {number}", f"{stage.method}, {_schedule(stage)}"))
        rows.append(("", ", ".join(f"{'.'.join(key)} {value}" for key, value in flatten(other_keys) if value != {})))
        if lines := [line for line in metrics if line.get("stage", 1) == number]:
            rows.append(("", _outcome(stage, lines)))
    return rows


def _outcome(stage: Stage, lines: Sequence[Mapping[str, Any]]) -> str:
    """Compare a stage's first step with the mean of its last twentieth, because one batch alone is noisy."""
    metric = "loss" if stage.method != GRPO and all("loss" in line for line in lines) else "reward"
    end = statistics.fmean(line[metric] for line in lines[-max(1, len(lines) // 20) :])
    outcome = f"{metric} {lines[0][metric]:.3f} → {end:.3f}"
    return f"{outcome}, ended at step {len(lines)}" if len(lines) < stage.steps else outcome


def _schedule(stage: Stage) -> str:
    return f"{stage.steps} steps at lr {stage.learning_rate:g}"


def _training_rows(episode: Episode) -> list[Row]:
    trained = episode.result.trained if episode.result else None
    if trained is None:
        return []
    layers = ", ".join(trained.sandbox) or "none"
    rows: list[Row] = [
        ("training", f"{format_duration(trained.seconds)}, {trained.tokens:,} tokens; sandbox: {layers}")
    ]
    if episode.weights == "missing":
        rows.append(("weights", f"deleted; `trainwright retry {episode.id}` trains them again"))
    return rows


def _score_rows(episode: Episode) -> list[Row]:
    interval = episode.uplift_ci
    if interval is None:
        return []
    items = f"{episode.task.eval_items} {episode.split} items"
    score = f"{format_number(episode.pre)} → {format_number(episode.post)} on {items}"
    trained = episode.result.trained if episode.result else None
    if trained and trained.overlap is not None:
        score += f", of which {trained.overlap:.1%} were also trained on"
    uplift = (
        f"{format_number(episode.uplift, '+.3f')} over the best baseline of {format_number(episode.best_pre)}, "
        f"95% interval {interval[0]:+.3f} to {interval[1]:+.3f}"
    )
    rows: list[Row] = [("score", score), ("uplift", uplift)]
    if episode.hardware_mismatch:
        rows.append(("warning", "the baseline was scored on other hardware, which alone can move a score"))
    return rows


def _reward_rows(episode: Episode) -> list[Row]:
    rows: list[Row] = [("reward", "none" if episode.reward is None else format_number(episode.reward))]
    # An agent that never submitted gets a fixed reward, which is not the sum of the terms.
    if episode.terms and episode.status != "no_submission":
        weights = episode.reward_settings.weights
        rows += [(f"  {name}", f"{value:.3f} x {weights[name]:g}") for name, value in episode.terms.items()]
    return rows
