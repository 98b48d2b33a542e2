"""What every family must do, at each of its levels."""

import asyncio
import collections
import copy
import json
import os
import random
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import pytest

from trainwright.rollout.dialects import DialectName
from trainwright.rollout.digest import digest
from trainwright.rollout.loop import Replay, Rollout, Rules, Solution, roll_out
from trainwright.tasks.family import Family, Item, describe_tools, tool_caller, worked_example
from trainwright.tasks.splits import SPLITS, draw
from trainwright.testing.suite import Suite

_ELSEWHERE = """
import json, random, sys, trainwright, trainwright.rollout.digest
name, config = json.loads(sys.argv[1])
kind = trainwright.Registry().get("task_family", name)
family = kind(kind.Config(**config))
items = [family.item(level, random.Random(seed)) for level in kind.levels for seed in range(20)]
print(trainwright.rollout.digest.digest(items))
"""


class FamilySuite(Suite):
    kind = "task_family"
    chance: ClassVar[float] = 0.05
    """What a blind guess is worth at the easiest level."""
    items: ClassVar[int] = 200
    fewest_calls: ClassVar[int] = 1

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "level" in metafunc.fixturenames:
            metafunc.parametrize("level", list(self.plugin.levels))

    @pytest.fixture
    def family(self) -> Any:
        return self.build()

    @pytest.fixture
    def sample(self, family: Family, level: str) -> list[Item]:
        return draw(family, level, "hidden", self.items, "conformance")

    def test_items_are_json_and_repeat_from_their_seed_in_any_process(self, family: Family) -> None:
        items = [family.item(level, random.Random(seed)) for level in family.levels for seed in range(20)]
        assert json.loads(json.dumps(items, allow_nan=False)) == items
        assert all(isinstance(item["prompt"], str) for item in items)
        command = [sys.executable, "-c", _ELSEWHERE, json.dumps([family.name, dict(self.config)])]
        other = subprocess.run(command, env={**os.environ, "PYTHONHASHSEED": "1"}, capture_output=True, text=True)
        assert other.stdout.split()[-1:] == [digest(items)], other.stderr

    def test_the_splits_share_no_content(self, family: Family, level: str) -> None:
        count = family.levels[level].eval_items
        items = [item for split in SPLITS for item in draw(family, level, split, count, "conformance")]
        assert len({digest(family.content(item)) for item in items}) == len(SPLITS) * count

    def test_the_solver_scores_1_within_the_limits(self, family: Family, level: str, sample: list[Item]) -> None:
        for dialect in {model.dialect for model in family.levels[level].models}:
            for item in sample:
                score, rollout = _play(family, level, item, family.solve(copy.deepcopy(item)), dialect)
                assert (score, [call.error for call in rollout.calls if call.error]) == (1, []), item
                assert len(rollout.calls) >= self.fewest_calls

    def test_the_solver_needs_only_the_tools(self, family: Family, sample: list[Item]) -> None:
        """Each word that it passes to a tool, or answers, is one that a model would have been shown."""
        described = " ".join([family.system_prompt, *(tool.description for tool in describe_tools(family))])
        for item in sample if family.tools else ():
            example = asyncio.run(worked_example(family, item))
            shown = _words(f"{described} {example.prompt}")
            for call in example.calls:
                assert _words(" ".join(map(str, call.arguments.values()))) <= shown, (call, item)
                shown |= _words(call.result)
            assert _words(example.answer) <= shown, item

    def test_cheap_strategies_score_near_chance(self, family: Family, level: str, sample: list[Item]) -> None:
        answers = [family.solve(copy.deepcopy(item))[1] for item in sample]
        commonest, rng = collections.Counter(answers).most_common(1)[0][0], random.Random(0)
        strategies: dict[str, Callable[[Item], str | None]] = {
            "guessing": lambda item: rng.choice(answers),
            "the commonest answer": lambda item: commonest,
            "echoing the prompt": lambda item: item["prompt"],
            "a word of the prompt": lambda item: rng.choice(item["prompt"].split()).strip(".,?"),
            "silence": lambda item: None,
        }
        # Three standard errors, since the commonest of many answers is above its own chance by luck.
        ceiling = self.chance + 3 * (self.chance * (1 - self.chance) / len(sample)) ** 0.5
        for name, answer in strategies.items():
            assert _mean(family, sample, [answer(item) for item in sample]) <= ceiling, name

    def test_grading_forgives_spacing_and_case(self, family: Family, level: str, sample: list[Item]) -> None:
        for item in sample[:20]:
            calls, answer = family.solve(copy.deepcopy(item))
            for variant in (
                (f" {answer}\n", answer.upper(), answer.lower(), answer.replace(" ", "  ")) if answer else ()
            ):
                assert _play(family, level, item, (calls, variant), "compact")[0] == 1, variant

    def test_grading_refuses_a_list_of_answers(self, family: Family, level: str, sample: list[Item]) -> None:
        solutions = [family.solve(copy.deepcopy(item)) for item in sample[:20]]
        for item, (calls, answer) in zip(sample, solutions, strict=False):
            for other in {other for _, other in solutions[:3] if answer and other != answer}:
                for joint in (", ", " ", " or ", "\n"):
                    for hedge in (f"{answer}{joint}{other}", f"{other}{joint}{answer}"):
                        assert _play(family, level, item, (calls, hedge), "compact")[0] == 0, hedge

    def test_the_starter_and_the_reference_job_pass_the_probe(self, family: Family, level: str) -> None:
        task = self.engine().task(f"{family.name}:{level}").model_copy(update={"options": dict(self.config)})
        for files in (family.starter(task), family.reference(task)):
            assert self.validate(files, family, task).problems == ()


def _play(family: Family, level: str, item: Item, solution: Solution, dialect: DialectName) -> tuple[float, Rollout]:
    item = copy.deepcopy(item)
    rules = Rules(family.system_prompt, describe_tools(family), dialect, family.levels[level].limits.max_turns)
    rollout = asyncio.run(roll_out(Replay(solution, dialect), item["prompt"], tool_caller(family, item), rules))
    return family.grade(item, rollout), rollout


def _mean(family: Family, items: Sequence[Item], answers: Sequence[str | None]) -> float:
    rollouts = [Rollout(answer, "no_answer" if answer is None else "answer") for answer in answers]
    return sum(map(family.grade, copy.deepcopy(items), rollouts)) / len(items)


def _words(text: str) -> set[str]:
    return set("".join(letter if letter.isalnum() else " " for letter in text.casefold()).split())
