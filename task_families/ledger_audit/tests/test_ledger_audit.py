import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainwright import testing
from trainwright_ledger_audit import LedgerAudit, world

ITEMS = st.builds(
    LedgerAudit().item, st.sampled_from(list(LedgerAudit.levels)), st.integers(0, 2**64).map(random.Random)
)


class TestConformance(testing.FamilySuite):
    plugin = LedgerAudit
    fewest_calls = 2


@given(ITEMS)
def test_the_prompt_and_the_transactions_lead_to_the_answer(item):
    accounts, _, rest = item["prompt"].partition(" opened with ")
    opening, *stated = map(int, re.findall(r"\d+", rest))
    entries = [entry for account in accounts.split(" and ") for entry in world.transactions(item, account).split()]
    balance = opening + sum(int(entry) for entry in entries if not entry.endswith("(void)"))
    assert "-" not in rest
    assert str(balance - sum(stated)) == item["answer"]


@pytest.mark.parametrize("amounts", ["50 +7 -12", "50+7-12", "50, 7, -12", " +50 + 7 - 12 "])
def test_the_total_tool_accepts_amounts_written_in_several_ways(amounts):
    assert world.total({}, amounts) == "45"


@pytest.mark.parametrize("amounts", ["", "5 * 3", "1.5", "+3(void)", "1 " * 499 + "x", "1" + " " * 900 + "x"])
def test_malformed_amounts_are_refused_without_slow_backtracking(amounts):
    with pytest.raises(ValueError, match="give amounts"):
        world.total({}, amounts)
