import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainwright import testing
from trainwright_persona_hops import PersonaHops, world

ITEMS = st.builds(
    PersonaHops().item, st.sampled_from(list(PersonaHops.levels)), st.integers(0, 2**64).map(random.Random)
)


class TestConformance(testing.FamilySuite):
    plugin = PersonaHops
    fewest_calls = 2


@given(ITEMS)
def test_the_prompt_leads_to_the_answer_through_different_people(item):
    name, *relations = re.fullmatch(r"What is (.*)\?", item["prompt"])[1].split("'s ")
    path = [name]
    for relation in relations:
        path.append(world.lookup(item, path[-1], relation).removeprefix("person "))
    assert path[-1] == item["answer"]
    assert len(set(path)) == len(path)
    for person, links in item["people"].items():
        related = [links[relation] for relation in world.RELATIONS]
        assert len({person, *related}) == 5, "a person's four relations must be four other people"


@given(ITEMS)
def test_lookups_ignore_case_and_report_an_unknown_field(item):
    assert world.lookup(item, f" {item['start'].upper()}", "City") == item["people"][item["start"]]["city"]
    with pytest.raises(ValueError, match="no such field"):
        world.lookup(item, item["start"], "cousin")
