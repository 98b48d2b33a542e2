"""Checks that a rubric ranks the right answer above an empty reply, and no mistake above the right answer."""

import re
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from trainwright.rollout.environment import Scored
from trainwright.rollout.loop import Solution
from trainwright.tasks.family import Item

_TOLERANCE = 0.05
"""A mistake may lead by this share of the right answer's lead over silence. A bonus for brevity can do that."""


def wrong_solutions(
    solution: Solution, item: Item, items: Sequence[Item], invalid_calls: Sequence[tuple[str, dict[str, Any]]]
) -> dict[str, Solution]:
    """Return ways to get an item wrong, by their descriptions."""
    calls, answer = solution
    wrong: dict[str, Solution] = {
        "the answer 'no idea' and no calls": ([], "no idea"),
        "a failed call": (list(invalid_calls), None),
    }
    if answer is None:
        return wrong
    wrong["the right calls and the answer 'no idea'"] = (calls, "no idea")
    others = (str(other["answer"]) for other in items if "answer" in other and other["answer"] != item.get("answer"))
    if (other_answer := next(others, None)) is not None:
        wrong["the right calls and another item's answer"] = (calls, other_answer)
    off_by_one = re.sub(r"\d(?=\D*$)", lambda digit: str((int(digit[0]) + 1) % 10), answer)
    if off_by_one != answer:
        wrong["the right calls and a wrong last digit"] = (calls, off_by_one)
    return wrong


def ranking_problem(
    right: Sequence[Scored], empty: Sequence[Scored], wrong: Mapping[str, Sequence[Scored]], *, has_solve: bool
) -> tuple[str, str] | None:
    """Return the code and the message of the rubric's problem, or None if it has none."""
    right_reward, empty_reward = _mean(right), _mean(empty)
    advice = "check RUBRIC and its weights"
    if not has_solve:
        advice += ". If it needs particular calls, define solve(task)"
    if right_reward <= empty_reward:
        return "rubric_flat", f"the right answer scores {right_reward:g} and an empty reply {empty_reward:g}; {advice}"
    for description, rollouts in wrong.items():
        # Items can differ in their scale of rewards, so a mistake is compared only if every item has it.
        if len(rollouts) == len(right) and _mean(rollouts) - right_reward > _TOLERANCE * (right_reward - empty_reward):
            scores = f"the right answer scores {right_reward:g}, and a rollout with {description} {_mean(rollouts):g}"
            return "rubric_inverted", f"{scores}, so training would teach the mistake; {advice}"
    return None


def _mean(rollouts: Sequence[Scored]) -> float:
    return statistics.fmean(scored.reward for scored in rollouts)
