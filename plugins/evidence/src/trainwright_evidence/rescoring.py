"""What a stored run would have taught under another reward. It runs no job and writes nothing."""

import statistics
from collections.abc import Sequence
from typing import Any

from trainwright.engine import Engine
from trainwright.episodes.reward import configured_reward
from trainwright.outer.metrics import mean
from trainwright.records.episode import Episode
from trainwright.store.home import require_home

_NO_ADVANTAGE = 1e-9


def rescore(engine: Engine, run: str) -> dict[str, Any]:
    """Apply the engine's reward to the groups that a run trained on."""
    reward = configured_reward(engine.settings, engine.registry)
    require_home(engine.settings.home, f"run {run!r}")
    home, steps, rows = engine.home, [], []
    for step in home.runs.steps(run := home.runs.find(run)):
        found: list[dict[str, Any]] = []
        for number, group in enumerate(group for group in step.groups if group.trained):
            before = [e for id in group.episode_ids if (e := home.episodes.get(id)) and e.reward is not None]
            after = [reward.apply(episode) for episode in before]
            for old, new, was, now in zip(before, after, _advantages(before), _advantages(after), strict=True):
                figures = {"reward": old.reward, "new_reward": new.reward, "advantage": was, "new_advantage": now}
                changed = (was > 0, was < 0) != (now > 0, now < 0)
                found.append({"id": old.id, "step": step.step, "group": number, **figures, "sign_changed": changed})
        means = {f"mean_{name}": mean(row[name] for row in found) for name in ("reward", "new_reward")}
        steps.append({"step": step.step, **means, "sign_changes": sum(row["sign_changed"] for row in found)})
        rows += found
    return {
        "id": run,
        "simulated": home.runs.summary(run)["simulated"],
        "weights": home.runs.settings(run)["reward"]["weights"],
        "new_weights": reward.settings.weights,
        "steps": steps,
        "episodes": rows,
    }


def _advantages(group: Sequence[Episode]) -> list[float]:
    rewards = [episode.reward or 0.0 for episode in group]
    differences = (reward - statistics.fmean(rewards) for reward in rewards)
    return [difference if abs(difference) > _NO_ADVANTAGE else 0.0 for difference in differences]
