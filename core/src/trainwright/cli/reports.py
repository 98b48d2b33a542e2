"""Records as a person reads them."""

from collections.abc import Mapping
from typing import Any

from trainwright.cli.terminal import format_duration, format_number, format_table, format_usd
from trainwright.records.episode import Episode


def marks(episode: Episode) -> list[str]:
    flags = {"scripted": episode.agent.scripted, "cached": episode.cached, "simulated": episode.simulated}
    return [name for name, present in flags.items() if present]


def episode_report(episode: Episode) -> str:
    agent = " ".join(filter(None, (episode.agent.name, episode.agent.model, "(scripted)" * episode.agent.scripted)))
    rows: list[tuple[str, object]] = [
        ("episode", episode.id),
        (
            "status",
            episode.status + " (simulated)" * episode.simulated + (f": {episode.error}" if episode.error else ""),
        ),
        ("task", episode.task.name),
        ("agent", f"{agent}; turns {episode.turns}, attempts {episode.attempts}"),
        *(("problem", problem) for problems in episode.submissions[-1:] for problem in problems),
        *experiment_rows(episode.summary()),
    ]
    if job := episode.settings:
        rows.append(
            ("job", f"{job.base_model}, {job.steps} steps at lr {job.learning_rate:g}" + " (cached)" * episode.cached)
        )
    if trained := episode.result and episode.result.trained:
        layers = ", ".join(trained.sandbox) or "none"
        rows.append(("training", f"{format_duration(trained.seconds)}, {trained.tokens:,} tokens; sandbox: {layers}"))
    if interval := episode.uplift_ci:
        overlap = (
            f", of which {trained.overlap:.1%} were also trained on" if trained and trained.overlap is not None else ""
        )
        items = f"{episode.task.eval_items} {episode.split} items"
        rows += [
            (
                "score",
                f"{format_number(episode.pre)} → {format_number(episode.post)} on {items}{overlap}",
            ),
            (
                "uplift",
                f"{format_number(episode.uplift, '+.3f')} over the best baseline of {format_number(episode.best_pre)}, "
                f"95% interval {interval[0]:+.3f} to {interval[1]:+.3f}",
            ),
        ]
    if episode.hardware_mismatch:
        rows.append(("warning", "the baseline was scored on other hardware, which alone can move a score"))
    rows.append(("reward", "none" if episode.reward is None else format_number(episode.reward)))
    if episode.terms and episode.status != "no_submission":
        weights = episode.reward_settings.weights
        rows += [(f"  {name}", f"{value:.3f} x {weights[name]:g}") for name, value in episode.terms.items()]
    rows += [
        ("agent tokens", f"{episode.input_tokens:,} in, {episode.output_tokens:,} out"),
        ("cost", format_usd(episode.cost_usd)),
        ("folder", episode.path),
    ]
    return format_table(rows)


def experiment_rows(episode: Mapping[str, Any]) -> list[tuple[str, object]]:
    def outcome(experiment: Mapping[str, Any]) -> str:
        if experiment["dev_score"] is None:
            return str(experiment["error"] or "not finished")
        return f"dev score {experiment['dev_score']:.3f}, {experiment['tokens']:,} tokens"

    return [
        (f"experiment {one['number']}", outcome(one) + " (chosen)" * (one["number"] == episode["chosen"]))
        for one in episode["experiments"]
    ]


def run_report(run: Mapping[str, Any]) -> str:
    """A warm-started run is shown after the steps that it goes on from."""
    rows = [
        (
            step["arc_step"],
            format_number(step["mean_reward"]),
            step["episodes"],
            format_number(step["held_out_reward"]),
            step["checkpoint"] and f"{step['run']}:{step['step']}",
        )
        for step in run["arc"]
    ]
    table = format_table([("step", "mean reward", "episodes", "held out", "checkpoint"), *rows])
    origin = f", warm-started from {run['start']}" if run["start"] else ""
    return f"{run['id']}{' (simulated)' * run['simulated']}{origin}\n{table}\nfolder: {run['path']}"


def estimate_report(expected: Mapping[str, Any]) -> str:
    rows: list[tuple[str, object]] = [("to do", f"{expected['steps']} steps, {expected['episodes']} episodes")]
    for task in expected["tasks"]:
        basis = "as measured in this home" if task["measured"] else "its time limit, since none was measured"
        place = f" on {task['gpu']} at {format_usd(task['usd_per_hour'])} an hour" * bool(task["gpu"])
        rows.append((task["task"], f"{format_duration(task['seconds_per_job'])} a job{place} ({basis})"))
    rows += [(f"cost of {kind}", format_usd(usd)) for kind, usd in expected["usd"].items()]
    unknown = ", plus what is unknown" * (None in expected["usd"].values())
    rows += [
        ("total", format_usd(expected["total_usd"]) + unknown + " (simulated)" * expected["simulated"]),
        ("time in jobs", f"{format_duration(expected['seconds'])}, {expected['jobs_at_once']} at once"),
    ]
    if expected["stopped_by"]:
        rows.append(("warning", f"{expected['stopped_by']} would stop it early"))
    return format_table(rows)
