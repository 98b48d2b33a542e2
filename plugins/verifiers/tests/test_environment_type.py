"""The agent can write its environment for verifiers."""

import contextlib
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import trainwright as tw
from trainwright.jobs.environments import environment_type_of
from trainwright.rollout.environment import play
from trainwright.rollout.loop import Replay
from trainwright.tasks.family import evaluation_rules
from trainwright_evidence.control_jobs import control_jobs_for
from verifiers_agreement import evaluate_with_verifiers

pytestmark = pytest.mark.slow

FAMILIES = ("calc_chain", "persona_hops", "unit_ladder", "ledger_audit", "meeting_slot", "triage", "code_repair")
FROM_THE_INSTRUCTIONS = {
    "str: ...": "str: return str(eval(expression))",
    '"""Optional.': 'return [("calc", {"expression": self.data.answer})], self.data.answer\n        """',
    "prompt=..., answer=...": 'prompt=f"Start with {(n := rng.randrange(999))}.", answer=str(n)',
}


def task_of(family, form="verifiers", extra=""):
    Path("family.toml").write_text(f'family = "{family}"\nenvironment = "{form}"\n{extra}')
    return tw.Engine().task("family.toml")


def opened(task, files):
    return contextlib.closing(environment_type_of(task, tw.Registry()).open(files, unsafe_no_sandbox=False))


@pytest.fixture
def written(lab):
    """Return the environment that the instructions show, with its gaps filled in."""
    lab.allow(environment='"verifiers"')
    engine = lab.engine()
    engine.init(engine.task(), Path("job"))
    source = re.search(r"```python\n(.*?)```", Path("job/INSTRUCTIONS.md").read_text(), re.DOTALL)[1]
    for gap, text in FROM_THE_INSTRUCTIONS.items():
        assert gap in source
        source = source.replace(gap, text)
    return source


async def problems_of(lab, source):
    async with lab.engine() as engine:
        task = engine.task()
        return (await engine.validate_files(task, {"environment.py": source, "job.toml": task.job_toml()})).problems


@pytest.mark.parametrize("name", FAMILIES)
async def test_a_converted_starter_gives_the_same_replies_and_scores_as_the_plain_one(name):
    engine, native, plain = tw.Engine(), task_of(name), task_of(name, "python")
    rules = await evaluation_rules(engine.family(plain), plain, plain.models[0])
    files = engine.family(native).starter(native)
    assert (await engine.validate_files(native, files)).problems == ()
    with opened(native, files) as converted, opened(plain, engine.family(plain).starter(plain)) as original:
        item = await converted.make_task(0, 0)
        calls, answer = await converted.solve(item)
        for solution in ((calls, answer), (calls[:1], "wrong"), (calls, None), ([("nothing", {})], answer)):
            theirs = await play(converted, item, Replay(solution, rules), rules, {})
            ours = await play(original, item["data"]["item"], Replay(solution, rules), rules, {})
            assert (theirs.rollout, theirs.scores) == (ours.rollout, ours.scores)


async def test_a_data_sets_reference_job_is_converted_with_its_demonstrations():
    Path("rows.csv").write_text("prompt,answer\n" + "".join(f"Double {n}.,{2 * n}\n" for n in range(200)))
    engine, task = tw.Engine(), task_of("dataset", extra='[options]\nfile = "rows.csv"')
    verdict = await engine.validate_files(task, engine.family(task).reference(task))
    assert (verdict.problems, verdict.job.settings.stages[0].method) == ((), "sft")
    with opened(task, verdict.job.files) as environment:
        prompts = [item["prompt"] async for item in environment.demonstrations(0)]
    assert len(prompts) == len(set(prompts)) == len(engine.family(task).train_answers())


async def test_the_environment_that_the_instructions_show_is_trained_and_exports_as_itself(lab, written):
    async with lab.engine() as engine:
        task = engine.task()
        async with engine.open_episode(task) as session:
            await session.call("write_file", {"path": "environment.py", "content": written})
            await session.call("write_file", {"path": "job.toml", "content": task.job_toml(steps=2)})
            assert await session.call("submit_job") == "Accepted."
        assert session.record.status == "completed", session.record.error
        assert "seccomp" in session.record.result.trained.sandbox or sys.platform != "linux"
        engine.export_job(session.record.id, Path("exported"))
    assert Path("exported/taskset/environment.py").read_text() == written


def test_verifiers_itself_runs_a_converted_starter_with_its_tools(folder):
    task = task_of("calc_chain")
    source = tw.Engine().family(task).starter(task)["environment.py"]
    # The scripted model passes the quoted part of the prompt to the tool, and answers with the result.
    (folder / "environment.py").write_text(source.replace('" ".join(sentences)', "f'\"{expressions[-1]}\"'"))
    rewards, _ = evaluate_with_verifiers(folder / "environment.py", 1, 4, folder / "outputs")
    assert list(rewards.values()) == [1.5]  # The answer is right, and one of the solver's two results was reached.


@pytest.mark.parametrize(
    "old, new, code, message, line_text",
    [
        ('__all__ = ["JobTaskset"]', "", "import", "__all__ must name exactly one Taskset", None),
        ("TOOL_PREFIX = None", "pass", "tool_interface", "the evaluation has no tool tools_calc", "@vf.tool"),
        ("expression: str", "expression: int", "tool_interface", "must be calc", "@vf.tool"),
        ("float(trace.last_reply ==", "1 / 0 + (0 ==", "rubric_raises", "ZeroDivisionError", "1 / 0"),
        ("trace.last_reply ==", "trace.last_reply !=", "rubric_flat", "an empty reply", "@vf.reward"),
        ("trace: vf.Trace)", "trace: vf.Trace, runtime=None)", "import", "the reward correct needs a runtime", None),
        ("trace.last_reply ==", "trace.num_output_tokens ==", "rubric_raises", "a count of tokens", None),
        ("Random(self.config.seed)", "Random()", "not_reproducible", "different tasks for one seed", None),
    ],
)
async def test_a_mistake_is_reported_at_its_line(lab, written, old, new, code, message, line_text):
    assert old in written
    source = written.replace(old, new)
    problems = await problems_of(lab, source)
    (problem, *_) = [problem for problem in problems if problem.code == code and message in problem.message]
    if line_text:
        assert line_text in source.splitlines()[problem.line - 1]


async def test_a_finite_taskset_without_answers_is_accepted(lab, written):
    source = written.replace("INFINITE = True", "").replace("itertools.count()", "range(100)")
    source = re.sub(r"(?<=[ .])answer(?=[:=)])", "target", source).replace("def solve", "def unused")
    assert await problems_of(lab, source) == ()


async def test_a_control_job_has_only_the_controls_reward():
    engine, task = tw.Engine(), task_of("calc_chain")
    reference = (await engine.validate_files(task, engine.family(task).reference(task))).job
    control = control_jobs_for(reference, reference, environment_type_of(task, engine.registry))["format_only"]
    rules = await evaluation_rules(engine.family(task), task, task.models[0])
    with opened(task, control.files) as environment:
        item = await environment.make_task(0, 0)
        played = [await play(environment, item, Replay(([], answer), rules), rules, {}) for answer in ("wrong", None)]
    assert [scored.scores for scored in played] == [{"control": 1}, {"control": 0}]


def test_starting_up_imports_neither_verifiers_nor_mcp():
    code = """
        import sys
        from trainwright.cli.main import execute
        execute(["plugins"])
        assert "trainwright_verifiers" in sys.modules and not {"verifiers", "mcp"} & sys.modules.keys()
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(code)], check=True, capture_output=True)
