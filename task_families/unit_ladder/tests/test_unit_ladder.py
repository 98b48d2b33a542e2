import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainwright import testing
from trainwright_unit_ladder import UnitLadder, world

ITEMS = st.builds(UnitLadder().item, st.sampled_from(list(UnitLadder.levels)), st.integers(0, 2**64).map(random.Random))


class TestConformance(testing.FamilySuite):
    plugin = UnitLadder
    fewest_calls = 2


@given(ITEMS)
def test_the_prompt_and_the_rates_lead_to_the_answer(item):
    amount, unit, target = re.fullmatch(r"Convert (\d+) (\w+) to (\w+)\.", item["prompt"]).groups()
    value = int(amount)
    while unit != target:
        factor, unit = re.fullmatch(rf"1 {unit} = (\d+) (\w+)", world.rate(item, unit)).groups()
        value *= int(factor)
    assert str(value) == item["answer"]
    assert world.rate(item, target), "the ladder must not end where the answer is"


def test_an_unknown_unit_gives_a_clear_error():
    with pytest.raises(ValueError, match="no rate"):
        world.rate({"rates": {}}, "metre")
