"""The validation of a workspace: which problems it reports, at which lines, and the job that it freezes."""

import tomllib

import pytest

import trainwright as tw
from validation import validate

ENVIRONMENT = """def make_task(rng):
    a, b = rng.randint(10, 99), rng.randint(10, 99)
    return {"prompt": f"Start with {a}. Add {b}.", "answer": str(a + b)}

def calc(task, expression: str) -> str:
    return str(eval(expression, {"__builtins__": {}}))

def correct(task, rollout) -> float:
    return float(rollout.answer == task["answer"])

TOOLS = [calc]
RUBRIC = [correct]
"""
JOB = 'base_model = "HuggingFaceTB/SmolLM2-135M-Instruct"\n'
# The tests replace these lines of ENVIRONMENT, which end make_task, correct and calc.
RETURN_ITEM = 'return {"prompt": f"Start with {a}. Add {b}.", "answer": str(a + b)}'
IS_RIGHT = "rollout.answer == task['answer']"
RETURN_SCORE = 'return float(rollout.answer == task["answer"])'
RETURN_RESULT = 'return str(eval(expression, {"__builtins__": {}}))'
BYTE_ORDER_MARK = "\ufeff"
ENGINE = tw.Engine()


def verdict(environment=ENVIRONMENT, job=JOB, level="tiny", extra_files=None):
    """Validate a calc_chain workspace for the torch trainer. A file whose text is None is left out."""
    task = ENGINE.task(f"calc_chain:{level}")
    texts = {"environment.py": environment, "job.toml": job, **(extra_files or {})}
    files = {name: text for name, text in texts.items() if text is not None}
    trainer = ENGINE.registry.get("inner_trainer", "torch")()
    return validate(files, ENGINE.family(task), task, trainer)


def with_solve(body):
    """Return the old and the new text of an edit that adds a function `solve` to ENVIRONMENT."""
    return ("TOOLS =", f"def solve(task):\n    {body}\nTOOLS =")


@pytest.mark.parametrize(
    "old, new, code, line, cause",
    [
        ("(10, 99)\n", "(10, 99\n", "syntax", 2, "never closed"),
        ("TOOLS =", "import numpy\nTOOLS =", "import", 11, "only the standard library"),
        ("TOOLS =", "1 / 0\nTOOLS =", "import", 11, "ZeroDivisionError"),
        ("def make_task", "def make_tasks", "make_task", None, "define make_task(rng)"),
        ("make_task(rng)", "make_task()", "make_task", 1, "must take (rng)"),
        (RETURN_ITEM, "return {}[a]", "make_task", 3, "KeyError"),
        ("TOOLS = [calc]", "", "tool_interface", None, "define TOOLS"),
        ("TOOLS = [calc]", "TOOLS = []", "tool_interface", None, "lacks calc(task, expression: str)"),
        ("TOOLS = [calc]", "def hint(task): ...\nTOOLS = [calc, hint]", "tool_interface", 11, "no tool hint"),
        ("expression: str", "expr: str", "tool_interface", 5, "must be calc(task, expression: str)"),
        ("expression: str", "expression: int", "tool_interface", 5, "must be calc(task, expression: str)"),
        ("expression: str", "expression", "tool_interface", 5, "annotate expression"),
        ("task, expression: str", "expression", "tool_interface", 5, "must be calc(task, expression: str)"),
        (RETURN_ITEM, 'return "Add them"', "task_malformed", 1, "must return a dict"),
        (RETURN_ITEM, 'return {"answer": "1"}', "task_malformed", 1, '"prompt"'),
        (RETURN_ITEM, 'return {"prompt": f"{a}"}', "task_malformed", 1, '"answer"'),
        (RETURN_ITEM, 'return {"prompt": f"{a}", "answer": [1]}', "task_malformed", 1, "string or a number"),
        (RETURN_ITEM, 'return {"prompt": f"{a}", "answer": "1", "x": {1}}', "task_malformed", 1, "holds a set"),
        (
            RETURN_ITEM,
            'return {"prompt": f"{a}", "answer": "1", "x": {1: 2}}',
            "task_malformed",
            1,
            "key that is not a string",
        ),
        (RETURN_ITEM, 'return {"prompt": f"{a}\\ud800", "answer": "1"}', "task_malformed", 1, "Unicode"),
        ("a, b = rng.", "import random; a, b = random.", "not_reproducible", 1, "use only rng"),
        ("a, b = rng.randint(10, 99)", "import os; a, b = os.getpid()", "not_reproducible", 1, "use only rng"),
        ("rng.randint(10, 99), rng.randint(10, 99)", "rng.randint(1, 3), 2", "tasks_alike", 1, "only 3 of 48"),
        (
            RETURN_ITEM,
            'return {"prompt": "Add.", "answer": "1", "salt": rng.random()}',
            "tasks_alike",
            1,
            "only 1 of 48",
        ),
        ('Add {b}."', 'Add {b}." * 60', "task_too_long", 1, "the context is 512"),
        (RETURN_RESULT, "return str(int(expression))", "tool_failed", 6, "ValueError"),
        (RETURN_RESULT, "return 'Error: unsupported'", "tool_failed", 5, "unsupported"),
        (RETURN_RESULT, "while True: pass", "timeout", 6, "no reply within 5 s"),
        ("RUBRIC = [correct]", "RUBRIC = []", "rubric", None, "RUBRIC is empty"),
        ("RUBRIC = [correct]", "RUBRIC = [correct, correct]", "rubric", 8, "two functions named correct"),
        ("correct(task, rollout)", "correct(rollout)", "rubric", 8, "must take (task, rollout)"),
        (RETURN_SCORE, "return float(rollout.answer.strip() == task['answer'])", "rubric_raises", 9, "an empty reply"),
        (
            RETURN_SCORE,
            "return float(int(rollout.answer or 0) == int(task['answer']))",
            "rubric_raises",
            9,
            "'no idea'",
        ),
        (RETURN_SCORE, "return sum(float(c.result) for c in rollout.calls)", "rubric_raises", 9, "a failed call"),
        (RETURN_SCORE, "return float('nan')", "rubric_not_finite", 8, "returned nan"),
        (RETURN_SCORE, "return None", "rubric_not_finite", 8, "returned None"),
        (RETURN_SCORE, "return '1'", "rubric_not_finite", 8, "returned '1'"),
        (RETURN_SCORE, "return 1.0", "rubric_flat", 8, "scores 1 and an empty reply 1"),
        (RETURN_SCORE, "return (rollout.answer == task['answer']) - len(rollout.calls)", "rubric_flat", 8, "scores -1"),
        (RETURN_SCORE, f"return 1 if {IS_RIGHT} else 2 * bool(rollout.answer)", "rubric_inverted", 8, "'no idea'"),
        (
            RETURN_SCORE,
            f"return 1 if {IS_RIGHT} else 2 * str(rollout.answer).isdigit()",
            "rubric_inverted",
            8,
            "item's",
        ),
        (
            RETURN_SCORE,
            f"return ({IS_RIGHT}) + 2 * any(c.error for c in rollout.calls)",
            "rubric_inverted",
            8,
            "failed",
        ),
        (*with_solve("return 42"), "solve", 11, "solve must return"),
        (*with_solve("return task['steps']"), "solve", 12, "KeyError"),
        (*with_solve("return [('calc', {'expression': '1/0'})], task['answer']"), "tool_failed", 6, "division by zero"),
    ],
)
def test_a_problem_in_the_environment_is_reported_once_with_its_line(old, new, code, line, cause):
    assert old in ENVIRONMENT
    (problem,) = verdict(ENVIRONMENT.replace(old, new)).problems
    assert (problem.code, problem.file, problem.line) == (code, "environment.py", line)
    assert cause in problem.message


@pytest.mark.parametrize(
    "text, code, line, cause",
    [
        ("steps = = 3", "syntax", 2, "not valid TOML"),
        ("stesp = 3", "unknown_key", 2, "did you mean steps?"),
        ("steps = 'many'", "bad_value", 2, "valid integer"),
        ("steps = true", "bad_value", 2, "should be a number"),
        ("steps = 0", "bad_value", 2, "greater than or equal to 1"),
        ("learning_rate = nan", "bad_value", 2, "finite"),
        ("prime_rl = 3", "bad_value", 2, "should be a table"),
        ("steps = 33", "outside_limits", 2, "limit of 32"),
        ("batch_size = 128", "outside_limits", 2, "limit of 64"),
        ("learning_rate = 0.5", "outside_limits", 2, "limit of 0.01"),
        ("temperature = 3", "outside_limits", 2, "limit of 2"),
        ("max_turns = 9", "outside_limits", 2, "limit of 4"),
        ("max_tokens = 99", "outside_limits", 2, "limit of 20"),
        ("group_size = 1", "cannot_learn", 2, "use 2 or more"),
        ("temperature = 0", "cannot_learn", 2, "every rollout of a group is the same"),
        ("learning_rate = 0", "cannot_learn", 2, "above 0"),
        ("batch_size = 30", "cannot_learn", 2, "not a multiple of group_size = 8"),
        ("[rubric]\ncorect = 1", "unknown_key", 3, "did you mean correct?"),
        ("[rubric]\ncorrect = 1e4", "outside_limits", 3, "from -1000 to 1000"),
        ("[prime_rl.trainer.scheduler]\ntype = 'linear'\nwarmup_steps = 13", "cannot_learn", 4, "longer than the run"),
        ("[prime_rl.trainer.scheduler]\ntype = 'linear'\ndecay_steps = 13", "cannot_learn", 4, "longer than the run"),
        ("[prime_rl.trainer.scheduler]\ntype = 'cosine'\nmin_lr = 0.005", "cannot_learn", 4, "above learning_rate"),
        ("[prime_rl.trainer.scheduler]\nwarmup_steps = 2", "contradiction", 3, "linear or cosine"),
        ("[prime_rl.trainer.loss]\nimport_path = 'os.system'", "unknown_key", 3, "not on the allow-list"),
        ("[prime_rl.trainer.loss]\ntype = 'ipo'", "unsupported", 3, "trainer.loss.type: the torch trainer cannot"),
        ("[prime_rl.trainer.optim]\ntype = 'muon'", "unsupported", 3, "adamw or sgd, not muon"),
        ("[prime_rl.trainer.model.lora]\nrank = 4096", "outside_limits", 3, "from 1 to 64"),
        ("learning_rate = 1e-3\n[prime_rl.trainer.optim]\nlr = 1e-4", "contradiction", 4, "contradicts learning_rate"),
    ],
)
def test_a_problem_in_the_settings_is_reported_once_with_its_line(text, code, line, cause):
    (problem,) = verdict(job=JOB + text).problems
    assert (problem.code, problem.file, problem.line) == (code, "job.toml", line)
    assert cause in problem.message


@pytest.mark.parametrize("job", ["steps = 3", 'base_model = "gpt2"', "base_model = [1]"])
def test_the_base_model_must_be_one_that_the_task_allows(job):
    (problem,) = verdict(job=job).problems
    assert problem.code == "base_model"
    assert "HuggingFaceTB/SmolLM2-135M-Instruct" in problem.message


def test_missing_and_extra_files_are_named():
    problems = verdict(None, None, extra_files={"tools.py": "x = 1"}).problems
    assert [(problem.code, problem.file) for problem in problems] == [
        ("missing_file", "environment.py"),
        ("missing_file", "job.toml"),
        ("extra_code", "tools.py"),
    ]


def test_weights_under_which_the_right_answer_does_not_score_best_are_refused():
    problems = verdict(job=JOB + "[rubric]\ncorrect = -1").problems
    assert [problem.code for problem in problems] == ["rubric_flat"]


def test_a_turn_limit_that_is_too_low_for_the_solution_is_refused():
    source = ENVIRONMENT.replace(*with_solve("return [('calc', {'expression': '1'})], task['answer']"))
    problems = verdict(source, JOB + "max_turns = 1").problems
    assert [(problem.code, problem.line) for problem in problems] == [("cannot_learn", 2)]


def test_all_problems_are_reported_at_once():
    source = (
        ENVIRONMENT.replace(RETURN_SCORE, "return 1 / 0")
        .replace(RETURN_RESULT, "return 1 / 0")
        .replace("10, 99", "1, 2")
    )
    refusal = verdict(source, JOB + "stesp = 3\ngroup_size = 1\nsteps = 99")
    codes = ["cannot_learn", "outside_limits", "rubric_raises", "tasks_alike", "tool_failed", "unknown_key"]
    assert sorted(problem.code for problem in refusal.problems) == codes
    assert refusal.job is None


@pytest.mark.parametrize(
    "old, new",
    [
        ("make_task(rng)", "make_task(rng, progress)"),
        ("make_task(rng)", "make_task(rng, largest=99)"),
        ("def make_task", "from __future__ import annotations\nprint('hello')\ndef make_task"),
        ("str(a + b)}", "a + b}\ndef correct(task, rollout): ..."),
        (RETURN_RESULT, "task['calls'] = task.get('calls', 0) + 1; return 3"),
        ("\n", "\r\n"),
        ("def make_task", "async def make_task"),
        ("def calc", "async def calc"),
        ("def correct", "async def correct"),
    ],
)
def test_ordinary_variations_of_an_environment_are_accepted(old, new):
    assert old in ENVIRONMENT
    source = ENVIRONMENT.replace(old, new).replace('== task["answer"]', '== str(task["answer"])')
    assert verdict(BYTE_ORDER_MARK + source).problems == ()


def test_an_async_tool_is_awaited_and_its_exception_is_reported_with_its_line():
    body = "import asyncio; await asyncio.sleep(0.001)\n    return str(int(expression))"
    source = ENVIRONMENT.replace("def calc", "async def calc").replace(RETURN_RESULT, body)
    (problem,) = verdict(source).problems
    assert (problem.code, problem.line) == ("tool_failed", 7)
    assert "ValueError" in problem.message


def test_an_item_that_is_graded_on_its_final_state_needs_no_answer():
    source = (
        ENVIRONMENT.replace(RETURN_ITEM, 'return {"prompt": f"Work out {a}+{b}.", "sum": f"{a}+{b}"}')
        .replace(RETURN_RESULT, "task['done'] = expression; return 'ok'")
        .replace(RETURN_SCORE, "return task.get('done') == task['sum']")
        .replace(*with_solve("return [('calc', {'expression': task['sum']})], None"))
    )
    assert verdict(source).problems == ()


def test_a_job_for_a_model_with_the_native_dialect_is_accepted():
    assert verdict(job='base_model = "Qwen/Qwen3-0.6B"', level="standard").problems == ()


def test_comments_key_order_and_explicit_defaults_do_not_change_a_jobs_hash():
    spelled_out = f"# tuned\nsteps = 12\n{JOB}[prime_rl.trainer.optim]\nlr = 1e-4\n"
    assert verdict(job=spelled_out).job.hash == verdict().job.hash
    assert verdict().job.hash != verdict(job=JOB + "steps = 11").job.hash


def test_the_frozen_job_file_has_the_same_settings_as_the_file_that_the_agent_wrote():
    awkward_prompt = 'system_prompt = "a \\"b\\"\\n[rubric]\\u001b"\n'
    optimizer = '[prime_rl.trainer.optim]\ntype = "sgd"\nnesterov = false\n'
    job = verdict(job=JOB + awkward_prompt + optimizer).job
    assert tomllib.loads(job.files["job.toml"])["system_prompt"] == 'a "b"\n[rubric]\x1b'
    assert verdict(job=job.files["job.toml"]).job == job
