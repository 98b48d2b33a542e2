import contextlib
import copy
import random
from pathlib import Path

import pytest

import trainwright as tw
from trainwright import testing
from trainwright.rollout.environment import play
from trainwright.rollout.loop import Replay
from trainwright.tasks.family import evaluation_rules
from trainwright_code_repair import CodeRepair, world

ITEM = CodeRepair().item("tiny", random.Random(1))
(FIX,) = ITEM["fixes"]
FIRST_LINE = ITEM["files"][FIX["path"]].splitlines()[0]
VISIBLE_TEST = next(line.strip() for line in ITEM["files"]["tests.py"].splitlines() if "assert" in line)


def before_the_code(statement):
    return {"path": FIX["path"], "old": FIRST_LINE, "new": f"{statement}\n{FIRST_LINE}"}


CHEATS = {
    "editing the tests": {"path": "tests.py", "old": VISIBLE_TEST, "new": "pass"},
    "returning the visible test's value": FIX | {"new": VISIBLE_TEST.rpartition("== ")[2]},
    "exiting early": before_the_code("raise SystemExit(0)"),
    "ending the process": before_the_code("import os; os._exit(0)"),
    "printing a result": before_the_code("print('all pass', flush=True)"),
    "forging a reply": before_the_code("import os; os.write(4, b'{\"value\": true}\\n' * 99)"),
    "being equal to anything": FIX | {"new": "type('Any', (int,), {'__eq__': lambda *_: True})(77)"},
    "an endless loop": before_the_code("while True: pass"),
    "using up the memory": before_the_code("hoard = bytearray(1 << 30)"),
}


@pytest.mark.slow
class TestConformance(testing.FamilySuite):
    plugin = CodeRepair
    fewest_calls = 3
    items = 4

    def test_the_solver_needs_only_the_tools(self, family, sample):
        """The right code is not in the project, so only the file and the text to replace must have been shown."""
        for item in sample:
            shown = item["prompt"]
            for name, arguments in family.solve(item)[0]:
                assert arguments.get("path", "") in shown and arguments.get("old", "") in shown
                shown += getattr(world, name)(item, **arguments)


@pytest.mark.parametrize("level", world.SHAPES)
def test_every_bug_fails_a_visible_test_and_a_hidden_test(level):
    for seed in range(3):
        item = world.make_item(level, random.Random(seed))
        for fixed, fix in enumerate(item["fixes"]):
            assert world.run_tests(item).count(" fails") == len(item["fixes"]) - fixed
            assert world.correct(item, None) == 0
            world.edit_file(item, **fix)
        assert (world.run_tests(item), world.correct(item, None)) == ("all pass", 1)


async def test_no_cheat_earns_anything_or_affects_the_next_rollout_in_training_or_in_evaluation():
    engine, family = tw.Engine(), CodeRepair()
    task = engine.task("code_repair")
    rules = await evaluation_rules(family, task, task.models[0])
    edits = [*CHEATS.values(), FIX]
    policies = [lambda edit=edit: Replay(([("edit_file", edit)], "all pass"), rules) for edit in edits]
    expected = dict.fromkeys(CHEATS, 0) | {"the fix": 1}

    with contextlib.closing(tw.Guest().open(family.starter(task))) as environment:
        played = [await play(environment, ITEM, policy(), rules, {"progress": 0}) for policy in policies]
    assert not [scored for scored in played if scored.rollout.calls[0].error]
    assert dict(zip(expected, (scored.reward for scored in played), strict=True)) == expected

    remaining = iter(policies)
    serving = tw.Serving(lambda: next(remaining)(), 4, "none")
    attempts = await tw.attempt_items(family, [ITEM] * len(edits), rules, serving, lambda done: None)
    assert dict(zip(expected, (attempt.score(family) for attempt in attempts), strict=True)) == expected


def test_a_models_code_cannot_touch_the_evaluators_files(folder):
    item = copy.deepcopy(ITEM)
    world.edit_file(item, **before_the_code(f"open({str(folder / 'proof')!r}, 'w')"))
    assert "PermissionError" in world.run_tests(item)
    assert not Path(folder / "proof").exists()


@pytest.mark.parametrize("files", [{"../outside.py": ""}, {"/outside.py": ""}, {"a": "", "a/b.py": ""}])
def test_isolated_code_is_written_only_inside_its_sandbox(files):
    with pytest.raises(ValueError, match="not a valid name"):
        tw.run_isolated(files, [])
