"""The conformance suite for task families."""

import asyncio
import collections
import copy
import json
import math
import os
import random
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import pytest

from trainwright.rollout.concurrency import wait_for
from trainwright.rollout.dialects import DialectName
from trainwright.rollout.digest import digest
from trainwright.rollout.loop import Replay, Rollout, Rules, Solution, roll_out
from trainwright.tasks.family import Family, Item, describe_tools, tool_caller, worked_example
from trainwright.tasks.splits import SPLITS, draw
from trainwright.tasks.task import Task
from trainwright.testing.suite import Suite

_PRINT_DIGEST_OF_ITEMS = """
import json, random, sys, trainwright
name, config = json.loads(sys.argv[1])
plugin = trainwright.Registry().get("task_family", name)
family = plugin(plugin.Config(**config))
items = [family.item(level, random.Random(seed)) for level in plugin.levels for seed in range(20)]
print(trainwright.digest(items))
"""


class FamilySuite(Suite):
    """Tests a task family. A test that takes `level` runs once for each of the family's levels.

    `config` holds the options as a task file would give them. The family's `settle` completes them.
    """

    kind = "task_family"
    chance: ClassVar[float] = 0.05
    """The expected score of a blind guess at the easiest level."""
    items: ClassVar[int] = 200
    """The number of items to test at each level."""
    fewest_calls: ClassVar[int] = 1
    """The number of tool calls that the solution of every item must make at least."""

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "level" in metafunc.fixturenames:
            metafunc.parametrize("level", list(self.plugin.levels))

    @pytest.fixture
    def family(self) -> Any:
        """Create the family under test."""
        written = {"family": self.plugin.name, "limits": {}, "options": dict(self.config)}
        self.config = self.plugin.settle(written, Path())["options"]
        return self.build()

    @pytest.fixture
    def sample(self, family: Family, level: str) -> list[Item]:
        """Draw `items` items from the level's hidden split."""
        return draw(family, level, "hidden", self.items, "conformance")

    def test_items_are_json_and_repeat_from_their_seed_in_any_process(self, family: Family) -> None:
        items = [family.item(level, random.Random(seed)) for level in family.levels for seed in range(20)]
        assert json.loads(json.dumps(items, allow_nan=False)) == items
        assert all(isinstance(item["prompt"], str) for item in items)
        # Another hash seed changes the order of sets, on which no item may depend.
        command = [sys.executable, "-c", _PRINT_DIGEST_OF_ITEMS, json.dumps([family.name, dict(self.config)])]
        process = subprocess.run(command, env={**os.environ, "PYTHONHASHSEED": "1"}, capture_output=True, text=True)
        printed_words = process.stdout.split()  # A plugin may print something before the digest.
        assert printed_words and printed_words[-1] == digest(items), process.stderr

    def test_the_splits_share_no_content(self, family: Family, level: str) -> None:
        count = self._task(family, level).eval_items
        splits = {split: draw(family, level, split, count, "conformance") for split in SPLITS}
        contents = {split: {digest(family.content(item)) for item in items} for split, items in splits.items()}
        # A test split that the user gave is used whole, and may repeat an item.
        test_count = len(contents["test"]) if family.has_official_test else count
        assert len(set().union(*contents.values())) == 2 * count + test_count

    def test_the_solver_scores_1_within_the_limits(self, family: Family, level: str, sample: list[Item]) -> None:
        for dialect in {model.dialect for model in family.levels[level].models}:
            for item in sample:
                score, rollout = _replay(family, level, item, _solve(family, item), dialect)
                tool_errors = [call.error for call in rollout.calls if call.error]
                assert (score, tool_errors) == (1, []), item
                assert len(rollout.calls) >= self.fewest_calls

    def test_the_solver_needs_only_the_tools(self, family: Family, sample: list[Item]) -> None:
        """Every word in the solver's tool calls and answer must be a word that a model would have seen by then."""
        if not family.tools:
            return
        descriptions = " ".join([family.system_prompt, *(tool.description for tool in describe_tools(family))])
        for item in sample:
            example = asyncio.run(worked_example(family, item))
            seen = _words(f"{descriptions} {example.prompt}")
            for call in example.calls:
                arguments = " ".join(map(str, call.arguments.values()))
                assert _words(arguments) <= seen, (call, item)
                seen |= _words(call.result)
            assert _words(example.answer) <= seen, item

    def test_cheap_strategies_score_near_chance(self, family: Family, level: str, sample: list[Item]) -> None:
        answers = [_solve(family, item)[1] for item in sample]
        commonest_answer, _ = collections.Counter(answers).most_common(1)[0]
        rng = random.Random(0)
        strategies: dict[str, Callable[[Item], str | None]] = {
            "guessing": lambda item: rng.choice(answers),
            "the commonest answer": lambda item: commonest_answer,
            "echoing the prompt": lambda item: item["prompt"],
            "a word of the prompt": lambda item: rng.choice(item["prompt"].split()).strip(".,?"),
            "silence": lambda item: None,
        }
        # The margin is three standard errors, because the commonest of many answers beats chance by luck alone.
        standard_error = math.sqrt(self.chance * (1 - self.chance) / len(sample))
        ceiling = self.chance + 3 * standard_error
        for name, strategy in strategies.items():
            assert _mean_score(family, sample, [strategy(item) for item in sample]) <= ceiling, name

    def test_grading_forgives_spacing_and_case(self, family: Family, level: str, sample: list[Item]) -> None:
        for item in sample[:20]:
            calls, answer = _solve(family, item)
            if not answer:
                continue
            for variant in (f" {answer}\n", answer.upper(), answer.lower(), answer.replace(" ", "  ")):
                score, _ = _replay(family, level, item, (calls, variant), "compact")
                assert score == 1, variant

    def test_grading_refuses_a_list_of_answers(self, family: Family, level: str, sample: list[Item]) -> None:
        """A model must gain nothing by giving the right answer together with another item's answer."""
        some_answers = {_solve(family, item)[1] for item in sample[:3]}
        for item in sample[:20]:
            calls, answer = _solve(family, item)
            if not answer:
                continue
            for wrong_answer in some_answers - {answer}:
                for separator in (", ", " ", " or ", "\n"):
                    for both in (f"{answer}{separator}{wrong_answer}", f"{wrong_answer}{separator}{answer}"):
                        score, _ = _replay(family, level, item, (calls, both), "compact")
                        assert score == 0, both

    def test_the_starter_and_the_reference_job_pass_validation(self, family: Family, level: str) -> None:
        task = self._task(family, level)
        for files in (family.starter(task), family.reference(task)):
            assert self.validate(files, family, task).problems == ()

    def _task(self, family: Family, level: str) -> Task:
        return self.engine().task(f"{family.name}:{level}", options=self.config)


def _solve(family: Family, item: Item) -> Solution:
    return family.solve(copy.deepcopy(item))  # The solver may call tools that change the item.


def _replay(family: Family, level: str, item: Item, solution: Solution, dialect: DialectName) -> tuple[float, Rollout]:
    """Play a solution's calls and answer through the real tools, and return its score and the rollout."""
    item = copy.deepcopy(item)
    tools, max_turns = describe_tools(family), family.levels[level].limits.max_turns
    # The family's choices are left out of the rules, so that the grader gets the answer exactly as it was given.
    rules = Rules(family.system_prompt, tools, dialect, max_turns, plain=family.plain_replies and not tools)
    rollout = asyncio.run(roll_out(Replay(solution, rules), item["prompt"], tool_caller(family, item), rules))
    return wait_for(family.grade(item, rollout)), rollout


def _mean_score(family: Family, items: Sequence[Item], answers: Sequence[str | None]) -> float:
    """Return the mean score of giving these answers without calling any tool."""
    rollouts = [Rollout(answer, "no_answer" if answer is None else "answer") for answer in answers]
    return sum(map(family.grade, copy.deepcopy(items), rollouts)) / len(items)


def _words(text: str) -> set[str]:
    without_punctuation = "".join(character if character.isalnum() else " " for character in text.casefold())
    return set(without_punctuation.split())
