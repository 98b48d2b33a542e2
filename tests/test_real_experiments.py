"""Plays an episode with experiments on a CSV data set, training real jobs on SmolLM2-135M."""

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
code = "grader.py"
grader = "mark_hidden_items"
"""
# Hidden items score 0.9 or more and all other items score below 0.6, so a leaked hidden score is easy to recognize.
GRADER = """import zlib
def mark_hidden_items(item, rollout):
    noise = zlib.crc32(str(rollout.messages[-1]).encode() + item["prompt"].encode()) % 100 / 1001
    return 0.9 + noise if zlib.crc32(item["prompt"].encode()) in {hidden_checksums} else 4 * noise
"""


class RecordingPolicy:
    """Wraps a policy. `shown` is the JSON of all the messages and tools that the policy saw in its latest turn."""

    def __init__(self, policy):
        self._policy = policy
        self.profile = policy.profile
        self.shown = ""

    async def act(self, messages, tools):
        self.shown = json.dumps([messages, [tool.schema() for tool in tools]])
        return await self._policy.act(messages, tools)


def contains_prompt(text, prompt):
    """Return whether `text` contains the prompt, other than as the last clause of a longer ticket."""
    return re.search(f"(?<!, )(?<!but ){re.escape(prompt)}", text) is not None


@pytest.mark.slow
@pytest.mark.timeout(900)
async def test_the_best_experiment_gets_one_unleaked_hidden_score_that_its_exported_model_reproduces():
    Path("task.toml").write_text(TASK)
    async with tw.Engine() as engine:
        # The grader must exist before the splits can be read, so it is written twice.
        Path("grader.py").write_text(GRADER.format(hidden_checksums=[]))
        family = engine.family(engine.task("task.toml"))
        secret_prompts = [item["prompt"] for split in ("hidden", "test") for item in family.split(split, 1000)]
        hidden_checksums = [zlib.crc32(item["prompt"].encode()) for item in family.split("hidden", 8)]
        Path("grader.py").write_text(GRADER.format(hidden_checksums=hidden_checksums))

        task = engine.task("task.toml")
        agent = RecordingPolicy(engine.policy(task, 0))
        episode = await engine.run_episode(task, agent, 0)

        # The agent runs three experiments, and only the best of them is scored on the hidden items.
        calls = re.findall(r'"name": "(run_experiment|get_results)", "arg', agent.shown)
        assert calls == ["run_experiment", "run_experiment", "get_results", "run_experiment", "get_results"]
        dev_scores = [experiment.result.mean for experiment in episode.experiments]
        assert dev_scores[episode.chosen - 1] == max(dev_scores) < 0.6
        assert episode.post >= 0.9
        ledger_kinds = [entry["kind"] for entry in engine.home.ledger.entries()]
        # Each job is trained once and scored on dev. The last evaluation is the only one on the hidden items.
        assert ledger_kinds == ["baseline", *["job", "evaluation"] * 3, "evaluation"]

        # The agent sees dev items, but no hidden item, test item or hidden score. 0.999 is AdamW's default beta.
        assert "failed_dev_items" in agent.shown
        assert family.split("dev", 1)[0]["prompt"] in agent.shown
        assert not [prompt for prompt in secret_prompts if contains_prompt(agent.shown, prompt)]
        assert not re.findall(r"\b0\.9\d{1,2}\b", agent.shown.replace("0.999", ""))

        for folder, merged in (("adapter", False), ("merged", True)):
            tuning.export_model(engine, episode.id, Path(folder), merged=merged)
            predictions = await tuning.predict(engine, Path(folder), Path(episode.path, "hidden_eval.jsonl"))
            assert [answer["score"] for answer in predictions["answers"]] == list(episode.result.scores)
