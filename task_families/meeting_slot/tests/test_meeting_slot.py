import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainwright import testing
from trainwright_meeting_slot import MeetingSlot, world

ITEMS = st.builds(
    MeetingSlot().item, st.sampled_from(list(MeetingSlot.levels)), st.integers(0, 2**64).map(random.Random)
)


class TestConformance(testing.FamilySuite):
    plugin = MeetingSlot
    fewest_calls = 2
    chance = 1 / 7


@given(ITEMS)
def test_one_time_suits_everyone_and_every_calendar_is_needed_to_find_it(item):
    names = re.split(", | and ", re.fullmatch(r"When can (.*) meet\?", item["prompt"])[1])
    calendars = [set(world.free(item, name).split(", ")) for name in names]
    assert set.intersection(*calendars) == {item["answer"]}
    for skipped in range(len(names)):
        assert len(set.intersection(*calendars[:skipped], *calendars[skipped + 1 :])) > 1


def test_an_unknown_person_gives_a_clear_error():
    with pytest.raises(ValueError, match="no such person"):
        world.free({"calendars": {}}, "Ada")
