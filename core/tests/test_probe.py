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
TASK = 'return {"prompt": f"Start with {a}. Add {b}.", "answer": str(a + b)}'
SCORE = 'return float(rollout.answer == task["answer"])'
CALC = 'return str(eval(expression, {"__builtins__": {}}))'
ENGINE = tw.Engine()


def verdict(environment=ENVIRONMENT, job=JOB, level="tiny", **more):
    task = ENGINE.task(f"calc_chain:{level}")
    files = {name: text for name, text in {"environment.py": environment, "job.toml": job, **more}.items() if text}
    return validate(files, ENGINE.family(task), task, ENGINE.registry.get("inner_trainer", "torch")())


def with_solve(body):
    return ("TOOLS =", f"def solve(task):\n    {body}\nTOOLS =")


@pytest.mark.parametrize(
    "old, new, code, line, cause",
    [
        ("(10, 99)\n", "(10, 99\n", "syntax", 2, "never closed"),
        ("TOOLS =", "import numpy\nTOOLS =", "import", 11, "only the standard library"),
        ("TOOLS =", "1 / 0\nTOOLS =", "import", 11, "ZeroDivisionError"),
        ("def make_task", "def make_tasks", "make_task", None, "define make_task(rng)"),
        ("make_task(rng)", "make_task()", "make_task", 1, "must take (rng)"),
        (TASK, "return {}[a]", "make_task", 3, "KeyError"),
        ("TOOLS = [calc]", "", "tool_interface", None, "define TOOLS"),
        ("TOOLS = [calc]", "TOOLS = []", "tool_interface", None, "lacks calc(task, expression: str)"),
        ("TOOLS = [calc]", "def hint(task): ...\nTOOLS = [calc, hint]", "tool_interface", 11, "no tool hint"),
        ("expression: str", "expr: str", "tool_interface", 5, "must be calc(task, expression: str)"),
        ("expression: str", "expression: int", "tool_interface", 5, "must be calc(task, expression: str)"),
        ("expression: str", "expression", "tool_interface", 5, "annotate expression"),
        ("task, expression: str", "expression: str", "tool_interface", 5, "must be calc(task, expression: str)"),
        ("def calc", "async def calc", "tool_interface", 5, "not async"),
        (TASK, 'return "Add them"', "task_malformed", 1, "must return a dict"),
        (TASK, 'return {"answer": "1"}', "task_malformed", 1, '"prompt"'),
        (TASK, 'return {"prompt": f"{a}"}', "task_malformed", 1, '"answer"'),
        (TASK, 'return {"prompt": f"{a}", "answer": [1]}', "task_malformed", 1, "string or a number"),
        (TASK, 'return {"prompt": f"{a}", "answer": "1", "x": {1}}', "task_malformed", 1, "holds a set"),
        (
            TASK,
            'return {"prompt": f"{a}", "answer": "1", "x": {1: 2}}',
            "task_malformed",
            1,
            "key that is not a string",
        ),
        (TASK, 'return {"prompt": f"{a}\\ud800", "answer": "1"}', "task_malformed", 1, "Unicode"),
        ("a, b = rng.", "import random; a, b = random.", "not_reproducible", 1, "use only rng"),
        ("a, b = rng.randint(10, 99)", "import os; a, b = os.getpid()", "not_reproducible", 1, "use only rng"),
        ("rng.randint(10, 99), rng.randint(10, 99)", "rng.randint(1, 3), 2", "tasks_alike", 1, "only 3 of 48"),
        (TASK, 'return {"prompt": "Add.", "answer": "1", "salt": rng.random()}', "tasks_alike", 1, "only 1 of 48"),
        ('Add {b}."', 'Add {b}." * 60', "task_too_long", 1, "the context is 512"),
        (CALC, "return str(int(expression))", "tool_failed", 6, "ValueError"),
        (CALC, "return 'Error: unsupported'", "tool_failed", 5, "unsupported"),
        (CALC, "while True: pass", "timeout", 6, "no reply within 5 s"),
        ("RUBRIC = [correct]", "RUBRIC = []", "rubric", None, "RUBRIC is empty"),
        ("RUBRIC = [correct]", "RUBRIC = [correct, correct]", "rubric", 8, "two functions named correct"),
        ("correct(task, rollout)", "correct(rollout)", "rubric", 8, "must take (task, rollout)"),
        (SCORE, "return float(rollout.answer.strip() == task['answer'])", "rubric_raises", 9, "an empty reply"),
        (SCORE, "return float(int(rollout.answer or 0) == int(task['answer']))", "rubric_raises", 9, "'no idea'"),
        (SCORE, "return sum(float(c.result) for c in rollout.calls)", "rubric_raises", 9, "a failed call"),
        (SCORE, "return float('nan')", "rubric_not_finite", 8, "returned nan"),
        (SCORE, "return None", "rubric_not_finite", 8, "returned None"),
        (SCORE, "return '1'", "rubric_not_finite", 8, "returned '1'"),
        (SCORE, "return 1.0", "rubric_flat", 8, "scores 1 and an empty reply 1"),
        (SCORE, "return (rollout.answer == task['answer']) - len(rollout.calls)", "rubric_flat", 8, "scores -1"),
        (*with_solve("return 42"), "solve", 11, "solve must return"),
        (*with_solve("return task['steps']"), "solve", 12, "KeyError"),
        (*with_solve("return [('calc', {'expression': '1/0'})], task['answer']"), "tool_failed", 6, "division by zero"),
    ],
)
def test_a_fault_in_the_environment_is_told_once_with_its_line(old, new, code, line, cause):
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
def test_a_fault_in_the_settings_is_told_once_with_its_line(text, code, line, cause):
    (problem,) = verdict(job=JOB + text).problems
    assert (problem.code, problem.file, problem.line) == (code, "job.toml", line)
    assert cause in problem.message


@pytest.mark.parametrize("job", ["steps = 3", 'base_model = "gpt2"', "base_model = [1]"])
def test_the_base_model_must_be_one_of_the_tasks(job):
    (problem,) = verdict(job=job).problems
    assert problem.code == "base_model"
    assert "HuggingFaceTB/SmolLM2-135M-Instruct" in problem.message


def test_missing_and_extra_files_are_named():
    problems = verdict(None, None, **{"tools.py": "x = 1"}).problems
    assert [(p.code, p.file) for p in problems] == [
        ("missing_file", "environment.py"),
        ("missing_file", "job.toml"),
        ("extra_code", "tools.py"),
    ]


def test_weights_can_make_a_rubric_flat():
    assert [p.code for p in verdict(job=JOB + "[rubric]\ncorrect = -1").problems] == ["rubric_flat"]


def test_too_few_turns_for_the_solution_cannot_learn():
    source = ENVIRONMENT.replace(*with_solve("return [('calc', {'expression': '1'})], task['answer']"))
    assert [(p.code, p.line) for p in verdict(source, JOB + "max_turns = 1").problems] == [("cannot_learn", 2)]


def test_all_problems_come_back_at_once():
    source = ENVIRONMENT.replace(SCORE, "return 1 / 0").replace(CALC, "return 1 / 0").replace("10, 99", "1, 2")
    found = verdict(source, JOB + "stesp = 3\ngroup_size = 1\nsteps = 99")
    codes = ["cannot_learn", "outside_limits", "rubric_raises", "tasks_alike", "tool_failed", "unknown_key"]
    assert sorted(problem.code for problem in found.problems) == codes
    assert found.job is None


@pytest.mark.parametrize(
    "old, new",
    [
        ("make_task(rng)", "make_task(rng, progress)"),
        ("make_task(rng)", "make_task(rng, largest=99)"),
        ("def make_task", "from __future__ import annotations\nprint('hello')\ndef make_task"),
        ("str(a + b)}", "a + b}\ndef correct(task, rollout): ..."),
        (CALC, "task['calls'] = task.get('calls', 0) + 1; return 3"),
        ("\n", "\r\n"),
    ],
)
def test_ordinary_variations_pass(old, new):
    source = ENVIRONMENT.replace(old, new).replace('== task["answer"]', '== str(task["answer"])')
    assert verdict("\ufeff" + source).problems == ()


def test_a_task_graded_on_its_final_state_needs_no_answer():
    source = (
        ENVIRONMENT.replace(TASK, 'return {"prompt": f"Work out {a}+{b}.", "sum": f"{a}+{b}"}')
        .replace(CALC, "task['done'] = expression; return 'ok'")
        .replace(SCORE, "return task.get('done') == task['sum']")
        .replace(*with_solve("return [('calc', {'expression': task['sum']})], None"))
    )
    assert verdict(source).problems == ()


def test_the_native_dialect_is_probed_too():
    assert verdict(job='base_model = "Qwen/Qwen3-0.6B"', level="standard").problems == ()


def test_comments_order_and_defaults_make_no_new_job():
    spelled_out = f"# tuned\nsteps = 12\n{JOB}[prime_rl.trainer.optim]\nlr = 1e-4\n"
    assert verdict(job=spelled_out).job.hash == verdict().job.hash != verdict(job=JOB + "steps = 11").job.hash


def test_the_frozen_job_file_means_what_the_written_one_did():
    text = (
        JOB
        + 'system_prompt = "a \\"b\\"\\n[rubric]\\u001b"\n[prime_rl.trainer.optim]\ntype = "sgd"\nnesterov = false\n'
    )
    job = verdict(job=text).job
    assert tomllib.loads(job.files["job.toml"])["system_prompt"] == 'a "b"\n[rubric]\x1b'
    assert verdict(job=job.files["job.toml"]).job == job
