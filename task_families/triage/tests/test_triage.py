import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

import trainwright as tw
from trainwright import testing
from trainwright_triage import Triage, world

ITEMS = st.builds(Triage().item, st.sampled_from(list(Triage.levels)), st.integers(0, 2**64).map(random.Random))


class TestConformance(testing.FamilySuite):
    plugin = Triage
    fewest_calls = 2


@given(ITEMS)
def test_the_answer_is_the_one_broken_service_that_the_incident_depends_on(item):
    failed_service = item["prompt"].split()[2]
    reached, frontier = set(), [failed_service]
    while frontier:
        service = frontier.pop()
        reached.add(service)
        frontier += [name for name in world.dependencies(item, service).split(", ") if name != "none"]
    broken = {service for service in world.alerts(item).split(", ") if world.logs(item, service) in world.FAULTS}
    assert broken & reached == {item["answer"]}
    assert len(broken) == 2


@pytest.mark.parametrize(
    "arguments",
    [
        ("train", "--task", "triage"),
        ("train", "--task", "renamed.toml"),
        ("train", "--set", "outer.tasks=['task.toml', 'triage:hard']"),
        ("config", "show", "--set", "outer.tasks=['triage:small']"),
    ],
)
def test_a_config_that_trains_on_triage_is_refused_before_anything_runs(lab, arguments):
    (lab.folder / "renamed.toml").write_text("family = 'triage'\ndescription = 'Something else.'")
    assert "is held out" in lab.json(*arguments, code=2)["error"]
    assert lab.json("runs") == lab.arrivals("baseline") == []


async def test_an_outer_trainer_cannot_record_a_step_on_triage(lab):
    class TrainsOnTriage(tw.OuterTrainer):
        name = "trains_on_triage"

        async def train(self, engine):
            task = engine.task("triage")
            engine.run.record_step([await engine.run_episode(task, engine.policy(task, 0), 0)])

    class Plugin:
        @tw.hookimpl
        def register_outer_trainers(self, register):
            register(TrainsOnTriage)

    async with lab.engine(
        "outer.type=trains_on_triage", "provider.type=simulator", registry=tw.Registry([Plugin()])
    ) as engine:
        with pytest.raises(tw.TrainwrightError, match="held out, but the outer trainer trained on it"):
            await engine.train()


def test_triage_can_be_scored_and_is_the_only_held_out_family(lab):
    assert lab.json("run", "--task", "triage", "--provider", "simulator")["status"] == "completed"
    assert [family["family"] for family in lab.json("tasks") if family["held_out"]] == ["triage"]
