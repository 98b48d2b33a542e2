"""The family `verifiers` makes a taskset into a task."""

import json
import shutil
import socket
from pathlib import Path

import pytest

import trainwright as tw
from installing import ROOT
from trainwright.rollout.loop import Replay
from trainwright.tasks.family import evaluation_rules
from verifiers_agreement import BEHAVIOURS, score_both_ways

pytestmark = pytest.mark.slow

ECHO = """
import verifiers.v1 as vf
__all__ = ["Echoes"]

class Data(vf.TaskData):
    answer: str

class Echo(vf.Task[Data]):
    @vf.reward
    async def same(self, trace):
        return float(trace.last_reply == self.data.answer)

class Echoes(vf.Taskset[Echo, vf.TasksetConfig]):
    def load(self):
        return [Echo(Data(prompt=f"Say {number}.", answer=str(number)), self.config.task) for number in range(60)]
"""


def task_of(taskset, options="", top_level=""):
    Path("taskset.toml").write_text(f'family = "verifiers"\n{top_level}\n[options]\ntaskset = "{taskset}"\n{options}')
    return tw.Engine().task("taskset.toml")


def echo_task(*replacements, **keys):
    source = ECHO
    for old, new in replacements:
        assert old in source
        source = source.replace(old, new)
    Path("echoes.py").write_text(source)
    return task_of("echoes.py", **keys)


@pytest.fixture
def lockers(folder):
    return shutil.copytree(ROOT / "tests/doubles/tasksets/lockers", folder / "lockers")


async def scores_of(task, solutions):
    """Evaluate one rollout for each solution, side by side. A solution is a function of the item."""
    family = tw.Engine().family(task)
    rules = await evaluation_rules(family, task, task.models[0])
    items = family.split("hidden", len(solutions))
    policies = iter([Replay(solve(item), rules) for solve, item in zip(solutions, items, strict=True)])
    attempts = await tw.attempt_items(family, items, rules, tw.Serving(policies.__next__, 8, "none"), lambda done: None)
    return [attempt.score(family) for attempt in attempts]


async def test_each_item_gets_the_score_that_verifiers_own_evaluation_gives(lockers, folder):
    theirs, ours = await score_both_ways(tw.Engine(), task_of("lockers"), len(BEHAVIOURS), folder / "outputs")
    assert ours == pytest.approx(theirs, abs=1e-12)
    assert len(set(ours)) == len(BEHAVIOURS)


async def test_a_job_gets_the_tools_and_rewards_but_no_held_out_task(lockers):
    (lockers / "answers.txt").write_text("never used")
    engine, task = tw.Engine(), task_of("lockers", "config = { count = 100 }")
    family = engine.family(task)
    verdict = await engine.validate_files(task, family.starter(task))
    assert verdict.problems == ()
    everything = json.dumps([verdict.job.files, task.model_dump()])
    held_out = [item["data"]["answer"] for split in ("dev", "hidden", "test") for item in family.split(split, 999)]
    assert len(set(held_out)) == 60
    assert not [text for text in (*held_out, "31415926", "make_labels", "never used") if text in everything]
    assert "held-out tasks" not in family.remark(task)


def test_the_user_is_told_if_a_reward_needs_the_held_out_answers():
    task = echo_task(
        ("class Data", f"KEY = {[f'word-{number:05}' for number in range(60)]}\nclass Data"),
        ("answer=str(number)", "answer=KEY[number]"),
        ("== self.data.answer", "in KEY"),
    )
    assert "the answer of 36 held-out tasks" in tw.Engine().family(task).remark(task)


async def test_an_installed_taskset_is_trained_on_and_scored_by_a_runner_that_does_not_have_it(lab, monkeypatch):
    (lab.folder / "elsewhere").mkdir()
    source = ECHO.replace("Say {number}.", "Start with {number}.").replace(
        "trace.last_reply ==", "trace.last_reply[5:-1] =="
    )
    (lab.folder / "elsewhere/installed_echoes.py").write_text(source)
    monkeypatch.syspath_prepend(lab.folder / "elsewhere")
    task = task_of("installed-echoes", top_level='models = [{ name = "weak", dialect = "compact" }]')
    async with lab.engine() as engine:
        episode = await engine.run_episode(task, engine.policy(task, 0), 0)
    assert (episode.status, episode.task.name) == ("completed", "verifiers:tiny@installed_echoes"), episode.error
    assert (episode.post, episode.result.trained.overlap) == (1, 0)


async def test_a_tool_that_hangs_costs_only_its_own_rollout(lockers):
    def visiting(*labels):
        return lambda item: ([("locker_open", {"label": label}) for label in labels], item["data"]["answer"])

    alone, stuck, beside = await scores_of(
        task_of("lockers"), [visiting("L1", "L2"), visiting("stuck"), visiting("L1", "L2")]
    )
    assert alone == beside == pytest.approx(0.5 + 0.5 * (2 / 20 + 2 / 32 + 1 / 4 + 1 / 64))
    assert stuck < alone


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("    @vf.reward", "    NEEDS_CONTAINER = True\n    @vf.reward", "Echo needs a container"),
        ("answer=str(number)", "answer='', image='python:3'", "the container image python:3"),
        ("self, trace", "self, trace, runtime", "the reward same needs a runtime"),
        ("self, trace", "self, trace, runtime=None", "the reward same needs a runtime"),
        ("    @vf.reward", "    async def setup(self, runtime): await runtime.run([])\n    @vf.reward", "runtime.run"),
        ("    @vf.reward", "    @vf.metric", "Echo has no reward"),
        ('["Echoes"]', '["Echoes", "Own"]\nclass Own(vf.Env): pass', "Own runs its own rollouts"),
        ("class Data", "import pandas\nclass Data", r'imports pandas: add libraries = \["pandas"\]'),
        ("range(60)", "range(4)", "4 different tasks"),
        ("range(60)", "1 / 0", "could not be loaded: ZeroDivisionError"),
    ],
)
def test_a_taskset_that_cannot_be_scored_faithfully_is_refused_by_name(old, new, message):
    with pytest.raises(tw.ConfigError, match=message):
        echo_task((old, new))


def test_a_judge_in_the_config_is_refused_by_name():
    with pytest.raises(tw.ConfigError, match="the judge reference needs a judge model"):
        echo_task(options='config.task.judges = [{ id = "reference" }]')


def test_a_reward_that_hides_its_failure_to_reach_the_network_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        attempt = (
            f"import socket\n        try: socket.create_connection({listener.getsockname()})\n        except OSError: "
        )
        with pytest.raises(tw.ConfigError, match="asked for the network"):
            echo_task(("return float(", f"{attempt}return 0.0\n        return float("))


async def test_a_tool_that_needs_one_of_the_users_files_fails_the_evaluation_instead_of_scoring_low(lockers, folder):
    (folder / "notes").write_text("")
    tools = lockers / "tools.py"
    tools.write_text(tools.read_text().replace("return label[::-1]", f"return open({str(folder / 'notes')!r}).read()"))
    with pytest.raises(tw.InfrastructureFault, match=r"asked for .*notes"):
        await scores_of(task_of("lockers"), [lambda item: ([("locker_open", {"label": "L1"})], "")])


async def test_rewards_are_scaled_only_as_the_task_says():
    solutions = [lambda item: ([], item["data"]["answer"]), lambda item: ([], "wrong")]
    assert await scores_of(echo_task(("@vf.reward", "@vf.reward(weight=4)")), solutions) == [1, 0]
    penalised = ("return float(", "return -1 + 2 * float(")
    with pytest.raises(tw.InfrastructureFault, match=r"a reward of -1, outside 0 to 1: set options\.reward_range"):
        await scores_of(echo_task(penalised), solutions)
    assert await scores_of(echo_task(penalised, options="reward_range = [-3, 1]"), solutions) == [1, 0.5]


async def test_an_answer_that_needs_a_format_is_not_taken_for_a_right_reply():
    engine, task = tw.Engine(), echo_task(("== self.data.answer", "== f'<{self.data.answer}>'"))
    assert "answer" not in engine.family(task).example("tiny")
    assert (await engine.validate_files(task, engine.family(task).starter(task))).problems == ()
    assert engine.family(echo_task(top_level='methods = ["sft"]')).example("tiny")["answer"]


async def test_a_reward_can_use_verifiers_own_checker_of_maths():
    checked = (
        "float(trace.last_reply == self.data.answer)",
        "vf.verify_boxed_math_answer(trace.last_reply, self.data.answer)",
    )
    task = echo_task(checked, ("vf.Task[Data]", "vf.Task"))
    replies = [r"\boxed{{\frac{{2 \cdot {}}}{{2}}}}", r"\boxed{{{} + 1}}", r"\boxed{{{} + 9^{{9^{{9^{{9}}}}}}}}"]
    solutions = [lambda item, reply=reply: ([], reply.format(item["data"]["answer"])) for reply in replies]
    assert await scores_of(task, solutions) == [1, 0, 0]  # The checker's own alarm ends the last comparison.
