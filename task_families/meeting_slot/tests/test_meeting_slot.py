import json
import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import trainwright as tw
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


@pytest.mark.parametrize(
    ("level", "written", "allowed", "reference"),
    [
        ("tiny", {}, ("sft", "grpo"), "sft"),
        ("tiny", {"methods": ["grpo"]}, ("grpo",), "grpo"),
        ("standard", {}, ("grpo",), "grpo"),
        ("standard", {"methods": ["sft", "grpo"]}, ("sft", "grpo"), "grpo"),
        ("standard", {"methods": ["sft"]}, ("sft",), "sft"),
    ],
)
async def test_the_level_and_the_task_choose_the_reference_jobs_method(tmp_path, level, written, allowed, reference):
    task_file = tmp_path / "task.json"
    task_file.write_text(json.dumps({"family": "meeting_slot", "level": level, **written}))
    async with tw.Engine(tw.Settings(home=tmp_path)) as engine:
        task = engine.task(str(task_file))
        family = engine.family(task)
        assert task.methods == allowed
        assert (await engine.validate_files(task, family.starter(task))).problems == ()
        job = (await engine.validate_files(task, family.reference(task))).job
    assert [stage.method for stage in job.settings.stages] == [reference]
