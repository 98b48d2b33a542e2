"""Experiments on a file of questions, with real jobs on SmolLM2-135M."""

import json
import re
import zlib
from pathlib import Path

import pytest

import trainwright as tw
from trainwright import tuning

TICKETS = Path(__file__).parents[1] / "docs/examples/tickets.csv"
TASK = f"""family = "dataset"
eval_items = 8
max_jobs = 3
[limits]
max_steps = 1
max_batch_size = 16
max_tokens = 6
[options]
file = {json.dumps(str(TICKETS))}
prompt = "message"
answer = "team"
code = "mine.py"
grader = "telltale"
"""
# Hidden items score 0.9 or more, and no others reach 0.6, so a hidden score can be told wherever it turns up.
GRADER = """import zlib
def telltale(task, rollout):
    noise = zlib.crc32(str(rollout.messages[-1]).encode() + task["prompt"].encode()) % 100 / 1001
    return 0.9 + noise if zlib.crc32(task["prompt"].encode()) in {hidden} else 4 * noise
"""


class Watched:
    def __init__(self, policy):
        self._policy, self.profile = policy, policy.profile

    async def act(self, messages, tools):
        self.shown = json.dumps([messages, [tool.schema() for tool in tools]])
        return await self._policy.act(messages, tools)


@pytest.mark.slow
@pytest.mark.timeout(900)
async def test_three_experiments_one_hidden_score_and_a_model_that_repeats_it():
    Path("task.toml").write_text(TASK)
    async with tw.Engine() as engine:
        Path("mine.py").write_text(GRADER.format(hidden=[]))
        family = engine.family(engine.task("task.toml"))
        secret = [item["prompt"] for split in ("hidden", "test") for item in family.split(split, 1000)]
        hidden = [zlib.crc32(item["prompt"].encode()) for item in family.split("hidden", 8)]
        Path("mine.py").write_text(GRADER.format(hidden=hidden))
        task = engine.task("task.toml")
        episode = await engine.run_episode(task, agent := Watched(engine.policy(task, 0)), 0)

        assert re.findall(r'"name": "(run_experiment|get_results)", "arg', agent.shown) == [
            *("run_experiment", "run_experiment", "get_results"),
            *("run_experiment", "get_results"),
        ]
        dev = [experiment.result.mean for experiment in episode.experiments]
        assert dev[episode.chosen - 1] == max(dev) < 0.6 and episode.post >= 0.9
        entries = [entry["kind"] for entry in engine.home.ledger.entries()]
        assert entries == ["baseline", "job", "job", "job", "evaluation"]

        assert "failed_dev_items" in agent.shown and family.split("dev", 1)[0]["prompt"] in agent.shown
        assert not [prompt for prompt in secret if re.search(f"(?<!, )(?<!but ){re.escape(prompt)}", agent.shown)]
        assert not re.findall(r"\b0\.9\d{1,2}\b", agent.shown.replace("0.999", ""))

        for folder, merged in (("adapter", False), ("merged", True)):
            tuning.export_model(engine, episode.id, Path(folder), merged=merged)
            repeated = await tuning.predict(engine, Path(folder), Path(episode.path, "hidden_eval.jsonl"))
            assert [answer["score"] for answer in repeated["answers"]] == list(episode.result.scores)
