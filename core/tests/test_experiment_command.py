"""`trainwright experiment`, and the instructions that lead a reader to it."""

import re
from pathlib import Path

import pytest

import trainwright as tw
from trainwright.rollout.loop import roll_out
from trainwright.tasks.family import evaluation_rules

SIMULATED = ("--provider", "simulator")


@pytest.mark.slow
def test_an_experiment_uses_only_dev_items_and_submit_reuses_its_weights(lab):
    lab.json("init", "job", "--starter")
    experiment = lab.json("experiment", "job")
    assert experiment["dev_score"] > experiment["dev_baseline"]
    assert list(experiment["training_reward_by_step"]) == [str(step) for step in range(1, 9)]
    assert len(experiment["failed_dev_items"]) == 3
    assert not list(lab.home.rglob("hidden_eval.jsonl")) and lab.json("runs") == []

    code, out, _ = lab.cli("experiment", "job")
    assert code == 0 and "(cached)" in out and "reward by step  1: " in out and out.count("A failed dev item") == 3
    assert lab.json("submit", "job")["cached"]
    assert len(lab.arrivals("train")) == 1

    lab.json("prune")
    assert not list(lab.home.glob("experiments/*/adapter"))
    assert lab.json("show", "latest")["weights"] == "stored"


@pytest.mark.slow
def test_a_failed_job_is_reported_and_a_failed_machine_is_an_error(lab):
    lab.json("init", "job", "--starter")
    lab.fail("train", "nan", "infra", "infra")
    failed = lab.json("experiment", "job", code=1)
    assert (failed["status"], failed["dev_score"]) == ("job_failed", None) and "NaN" in failed["error"]
    assert list(lab.json("experiment", "job", "--seed", 1, code=1)) == ["error"]


def test_an_invalid_workspace_is_not_trained(lab):
    lab.json("init", "job")
    code, out, _ = lab.cli("experiment", "job")
    assert code == 1 and "invalid" in out and "base_model" in out
    assert not lab.arrivals("baseline")


def test_a_simulated_experiment_is_marked(lab):
    lab.json("init", "job", "--starter")
    out = lab.cli("experiment", "job", *SIMULATED)[1]
    assert "completed (simulated)" in out and "0.250 → 0.750 on 64 dev items" in out


async def test_init_names_the_commands_and_an_episode_names_the_tools(lab):
    lab.allow(max_jobs=2, compute_tokens=10**6)
    async with lab.engine("provider.type=simulator") as engine, engine.open_episode(engine.task()) as session:
        engine.init(engine.task(), Path("job"))
    by_hand = Path("job/INSTRUCTIONS.md").read_text()
    tools = "submit_job|run_experiment|get_results"
    assert re.findall(r"trainwright (\w+) DIR", by_hand) == ["validate", "experiment", "submit"]
    assert not re.search(tools, by_hand) and "1000000 tokens" in by_hand
    assert re.search(tools, session.instructions) and "trainwright submit" not in session.instructions


@pytest.mark.parametrize("spec", ["calc_chain:tiny", "persona_hops:tiny"])
async def test_the_instructions_show_what_the_small_model_is_sent(lab, spec):
    sent = []

    class Listener:
        async def act(self, messages, tools):
            sent.extend(messages)
            return tw.Turn()

    async with lab.engine() as engine:
        task = engine.task(spec)
        engine.init(task, Path("job"))
        await roll_out(Listener(), "the item", None, await evaluation_rules(engine.family(task), task, task.models[0]))
    instructions = Path("job/INSTRUCTIONS.md").read_text()
    assert len(sent) > 4
    assert "\n".join(f"[{message['role']}]\n{message['content']}" for message in sent[:-1]) in instructions
    assert re.search(r"\(.*\) -> error: ", instructions)
