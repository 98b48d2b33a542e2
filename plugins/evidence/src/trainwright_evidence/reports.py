"""The evidence commands' findings, as a person reads them."""

from collections.abc import Mapping, Sequence
from typing import Any

from trainwright.cli.terminal import format_number, format_table
from trainwright_evidence.agents import MEASURES

_MOST_CHANGES_SHOWN = 40
_VERDICTS = {
    "signal": "Ranks within a group are mostly signal.",
    "noise": "Ranks within a group are mostly noise. Try more eval items, longer jobs, or jobs that differ more.",
    "unclear": "Ranks within a group look like signal, but chance could do as well. Try more --jobs or --seeds.",
}


def evaluation(found: Mapping[str, Any]) -> str:
    rows = [
        (
            name,
            *(_estimate(row[measure], "+.3f" if measure == "uplift" else ".3f") for measure in MEASURES),
            _estimate(row["completion_rate"], ".0%"),
            row["distinct_jobs"],
        )
        for name, row in _rows(found)
    ]
    marks = "".join(f" ({mark})" for mark in ("scripted", "simulated") if found[mark])
    seed = found["training_seed"]
    lines = [
        f"{found['agent']}{marks}: {len(found['episode_ids'])} episodes on the {found['split']} split, 95% intervals",
        format_table([("task", *MEASURES, "completed", "distinct jobs"), *rows]),
        "post and uplift are of the completed jobs alone." * (found["completion_rate"]["mean"] < 1),
        f"{found['left_out']} episodes had no reward, and are left out." * bool(found["left_out"]),
        f"All jobs trained with seed {seed}, whose luck the intervals leave out." * (seed is not None),
        "A baseline was scored on other hardware, which alone can move a score." * found["hardware_mismatch"],
    ]
    return "\n".join(filter(None, lines))


def comparison(found: Mapping[str, Any]) -> str:
    rows = [(name, *(_estimate(row[m], "+.3f") for m in MEASURES)) for name, row in _rows(found["difference"])]
    heading = f"{found['second']['agent']} less {found['first']['agent']}, paired"
    table = format_table([("task", *MEASURES), *rows])
    return "\n\n".join([evaluation(found["first"]), evaluation(found["second"]), f"{heading}\n{table}"])


def controls(found: Mapping[str, Any]) -> str:
    rows = [
        (
            job["job"].replace("_", " "),
            format_number(job["post"]),
            _within(job["uplift"], job["uplift_ci"], "+.3f"),
            _within(job["reference_lead"], job["reference_lead_ci"], "+.3f"),
            job["error"] or "",
        )
        for job in found["jobs"]
    ]
    heading = (
        f"{found['task']}: {found['eval_items']} {found['split']} items, baseline {format_number(found['best_pre'])}"
    )
    simulated = "\nSimulated: these scores do not depend on a rubric, so they control for nothing." * found["simulated"]
    return f"{heading}\n{format_table([('job', 'score', 'uplift', 'the reference leads by', ''), *rows])}{simulated}"


def noise(found: Mapping[str, Any]) -> str:
    rewards = [(job["job_hash"], *map(format_number, job["rewards"])) for job in found["jobs"]]
    seeds = [f"seed {n + 1}" for n in range(len(rewards[0]) - 1)]
    parts = [
        (name.replace("_", " "), format_number(variance**0.5), format_number(found["share"][name], ".0%"))
        for name, variance in found["variance"].items()
    ]
    return "\n".join(
        [
            f"{found['task']}: rewards of jobs by {found['agent']}" + " (simulated)" * found["simulated"],
            format_table([("job", *seeds), *rewards]),
            "",
            format_table([("source", "standard deviation", "share of variance"), *parts]),
            "",
            f"{found['reliability']:.0%} of the variance within a group is the job's (p = {found['p_value']:.3f}). "
            f"Two jobs keep their order under another seed {found['same_order']:.0%} of the time.",
            _VERDICTS[found["verdict"]],
        ]
    )


def rescoring(found: Mapping[str, Any]) -> str:
    steps = [
        (s["step"], format_number(s["mean_reward"]), format_number(s["mean_new_reward"]), s["sign_changes"])
        for s in found["steps"]
    ]
    changed = [row for row in found["episodes"] if row["sign_changed"]]
    rows = [
        (row["step"], row["id"], format_number(row["advantage"], "+.4f"), format_number(row["new_advantage"], "+.4f"))
        for row in changed[:_MOST_CHANGES_SHOWN]
    ]
    weights = ", ".join(f"{name} {weight:g}" for name, weight in found["new_weights"].items())
    lines = [
        f"{found['id']}{' (simulated)' * found['simulated']} under {weights}",
        format_table([("step", "mean reward", "new", "sign changes"), *steps]),
        f"{len(changed)} of {len(found['episodes'])} advantages change sign."
        + " --json lists all." * (len(changed) > len(rows)),
        format_table([("step", "episode", "advantage", "new"), *rows]) if rows else "",
    ]
    return "\n".join(filter(None, lines))


def _rows(found: Mapping[str, Any]) -> list[tuple[str, Mapping[str, Any]]]:
    return [(row["task"], row) for row in found["tasks"]] + [("all", found)] * (len(found["tasks"]) > 1)


def _estimate(found: Mapping[str, Any], form: str) -> str:
    return _within(found["mean"], found["interval"], form)


def _within(value: float | None, interval: Sequence[float] | None, form: str) -> str:
    return format_number(value, form) + (f" ({interval[0]:{form}} to {interval[1]:{form}})" if interval else "")
