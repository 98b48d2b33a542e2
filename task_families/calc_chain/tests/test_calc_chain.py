import operator
import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainwright import Rollout, testing
from trainwright_calc_chain import CalcChain
from trainwright_calc_chain.world import calc

FAMILY = CalcChain()
OPERATIONS = {"Add": operator.add, "Subtract": operator.sub, "Multiply": operator.mul, "Divide": operator.floordiv}


class TestConformance(testing.FamilySuite):
    plugin = CalcChain
    fewest_calls = 2


@given(st.sampled_from(list(FAMILY.levels)), st.integers(0, 2**64))
def test_the_answer_follows_from_the_prompt_and_the_solver_reaches_it_within_the_turn_limit(level, seed):
    item = FAMILY.item(level, random.Random(seed))
    assert item == FAMILY.item(level, random.Random(seed))
    value = 0
    for word, digits in re.findall(r"(\w+)\D*(\d+)\.", item["prompt"]):
        value = int(digits) if word == "Start" else OPERATIONS[word](value, int(digits))
    calls, answer = FAMILY.solve(item)
    results = [calc(item, **arguments) for _, arguments in calls]
    assert results[-1] == answer == str(value)
    assert len(calls) < FAMILY.levels[level].limits.max_turns


@pytest.mark.parametrize("answer", ["42", " 42\n", "42.", "42.00"])
def test_grading_ignores_spacing_a_full_stop_and_trailing_zeros(answer):
    assert FAMILY.grade({"answer": "42"}, Rollout(answer, "answer")) == 1


@pytest.mark.parametrize(
    "answer", [None, "", "41", "420", "-42", "42.5", "42.01", "42, 43", "42. 43", "40+2", "It is 42"]
)
def test_grading_rejects_other_numbers_words_and_lists(answer):
    assert FAMILY.grade({"answer": "42"}, Rollout(answer, "answer")) == 0


@pytest.mark.parametrize("expression, result", [(" (1+2)*3", "9"), ("7/2", "3.5"), ("0.1+0.2", "0.3"), ("-3--4", "1")])
def test_the_calculator_is_exact(expression, result):
    assert calc({}, expression) == result


@pytest.mark.parametrize(
    "expression", ["9**9**9", "1/0", "__import__('os')", "1e999999999", "()", "1+" * 200 + "1", "", "..."]
)
def test_the_calculator_rejects_code_and_expensive_expressions(expression):
    with pytest.raises(ValueError, match=r"use numbers|division by zero"):
        calc({}, expression)
