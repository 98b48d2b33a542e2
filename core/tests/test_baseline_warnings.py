"""A baseline whose rollouts nearly all fail in one way says so, with a transcript."""

import json

import pytest

import trainwright as tw
from trainwright.scheduler.baseline_warnings import warn_about

GOOD = {"stop_reason": "answer", "answer": "7", "calls": [{}], "messages": [], "score": 0}


def warning_for(folder, bad, count):
    engine = tw.Engine()
    task = engine.task("calc_chain")
    bad = GOOD | bad | {"messages": [{"role": "assistant", "content": "Let me\nsee"}]}
    lines = [json.dumps(rollout) for rollout in [bad] * count + [GOOD] * (20 - count)]
    (folder / "hidden_eval.jsonl").write_text("\n".join(lines) + "\n")
    return warn_about(folder, task, engine.family(task))


@pytest.mark.parametrize(
    "bad, symptom",
    [
        ({"stop_reason": "max_tokens", "answer": None}, "hit the token limit"),
        ({"stop_reason": "context", "answer": None}, "filled the context"),
        ({"stop_reason": "max_turns", "answer": None}, "gave no answer"),
        ({"calls": []}, "made no tool call"),
    ],
)
def test_a_symptom_is_reported_only_if_nearly_all_rollouts_have_it(folder, bad, symptom):
    warning = warning_for(folder, bad, 19)
    assert warning.startswith(f"19 of 20 rollouts {symptom}")
    assert warning.endswith("assistant: 'Let me\\nsee'")
    assert warning_for(folder, bad, 12) is None


def test_the_warning_is_printed_again_whenever_the_stored_baseline_is_used(lab):
    lab.allow(limits="{ max_turns = 1 }")
    for _ in range(2):
        code, out, err = lab.cli("baselines", "--json")
        assert code == 0
        assert "looks broken" in err and "\n  user: " in err
        assert "rollouts" in json.loads(out)[0]["warning"]
