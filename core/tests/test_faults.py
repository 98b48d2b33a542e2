"""Which failures count against the agent and which are retried. The jobs run in the real runner's process."""

import os
import shutil
import signal
import sys
import time
import types

import pytest

import trainwright as tw
from lab import TASK
from stand_ins import BUSY_WORK_SECONDS, PAUSE_SECONDS, SUBMIT, Script, edit
from trainwright.jobs.blame import fault_in_training
from trainwright.jobs.pace import Pace
from trainwright.sandbox.host import Sandbox


@pytest.mark.parametrize(
    "stage, faults, status, attempts",
    [
        ("train", ["nan"], "job_failed", 1),
        ("train", ["kill"], "completed", 2),
        ("train", ["kill", "kill"], "job_failed", 2),
        ("train", ["kill", "infra"], "completed", 3),
        ("train", ["infra"], "completed", 2),
        ("train", ["infra", "disk"], "infra_failed", 2),
        ("train", ["term", "term"], "infra_failed", 2),
        ("train", ["bug", "bug"], "job_failed", 2),
        ("train", ["native_disk", "native_disk"], "infra_failed", 2),
        ("save", ["bug", "bug"], "infra_failed", 2),
        ("save", ["kill", "kill"], "infra_failed", 2),
        ("prepare", ["kill", "kill"], "infra_failed", 2),
        ("evaluate", ["kill", "kill"], "infra_failed", 2),
        ("baseline", ["infra", "infra"], "infra_failed", 2),
    ],
)
async def test_only_the_jobs_own_faults_count_against_the_agent(lab, stage, faults, status, attempts):
    lab.fail(stage, *faults)
    episode = await lab.episode(Script(SUBMIT))
    assert (episode.status, len(lab.arrivals(stage))) == (status, attempts)
    if status != "completed":
        # A job that failed by its own fault keeps the reward for passing validation. Any other failure has no reward.
        reward = 0.35 if status == "job_failed" else None
        assert (episode.reward, episode.post) == (reward, None)
        assert episode.error


async def test_a_job_that_met_an_infrastructure_fault_runs_again_for_the_next_episode(lab):
    lab.fail("train", "infra", "infra")
    await lab.episode(Script(SUBMIT))
    again = await lab.episode(Script(SUBMIT))
    assert (again.status, again.cached) == ("completed", False)


async def test_nothing_is_spent_on_an_agent_when_there_is_no_baseline(lab):
    lab.fail("baseline", "infra", "infra")
    episode = await lab.episode(Script(SUBMIT, usd=1.0))
    assert episode.cost_usd == 0


async def test_an_environment_that_raises_only_in_training_fails_its_job_and_names_the_line(lab):
    # The assertion fails only at a progress of 4/7, which the fifth of eight steps has and validation never tries.
    late = "def make_task(rng, progress):\n    assert not 0.5 < progress < 0.6 or 7 * progress % 1 > 1e-9, 'late'"
    episode = await lab.episode(Script(edit("def make_task(rng):", late, "environment.py"), SUBMIT))
    assert episode.status == "job_failed"
    assert episode.error.startswith("environment.py:")
    assert episode.error.endswith("AssertionError: late")


async def test_an_exception_in_a_tool_is_counted_and_the_job_goes_on(lab):
    failing_tool = "assert not expression.isdigit()\n    result = evaluate(expression)"
    agent = Script(edit("result = evaluate(expression)", failing_tool, "environment.py"), SUBMIT)
    episode = await lab.episode(agent)
    # Each of the 8 steps has 4 rollouts, in which the stand-in model calls the tool with a plain number.
    assert (episode.status, episode.result.trained.tool_errors) == ("completed", 8 * 4)


async def test_the_time_limit_ends_a_trainer_that_hangs(lab):
    (lab.folder / "task.toml").write_text(TASK + "[limits]\ntrain_seconds = 0.5\n")
    lab.hold("train")
    episode = await lab.episode(Script(SUBMIT))
    assert (episode.status, episode.error) == ("job_failed", "training ran past its limit of 0.5 s")

    lab.release("train")
    (lab.folder / "task.toml").write_text(TASK + "[limits]\ntrain_seconds = 0.5\n")
    await lab.episode(Script(SUBMIT))
    assert len(lab.arrivals("train")) == 2, "a timeout depends on the machine, so it must not be reused"


@pytest.mark.slow
async def test_a_pause_counts_neither_against_the_limit_nor_as_training_time(lab):
    (lab.folder / "task.toml").write_text(TASK + f"[limits]\ntrain_seconds = {PAUSE_SECONDS - 0.5}\n")
    lab.fail("train", "pause")
    episode = await lab.episode(Script(SUBMIT))
    assert (episode.status, len(lab.arrivals("train"))) == ("completed", 1)
    assert episode.train_seconds < PAUSE_SECONDS


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports waits for a processor")
async def test_a_busy_machine_counts_neither_against_the_limit_nor_as_training_time(lab):
    limit = 3 * BUSY_WORK_SECONDS  # With a quarter of a core, the work takes four times as long.
    (lab.folder / "task.toml").write_text(TASK + f"[limits]\ntrain_seconds = {limit}\n")
    lab.fail("train", "busy")
    episode = await lab.episode(Script(SUBMIT))
    assert (episode.status, len(lab.arrivals("train"))) == ("completed", 1), episode.error
    assert episode.train_seconds > BUSY_WORK_SECONDS / 2


async def test_a_pause_does_not_use_up_the_agents_time(lab):
    class PausedOnce(Script):
        async def act(self, messages, tools):
            if len(self.turns) == 2:
                time.sleep(2.5)  # Nothing in the process runs meanwhile, as after Ctrl-Z.
            return await super().act(messages, tools)

    episode = await lab.episode(PausedOnce(("list_files", {}), SUBMIT), "episode.max_seconds=2")
    assert (episode.status, episode.stop_reason) == ("completed", "submitted")


@pytest.mark.parametrize("kills, problems", [(1, []), (2, ["crashed"])])
async def test_validation_blames_the_code_only_for_a_kill_that_recurs(lab, monkeypatch, kills, problems):
    ask, killed = Sandbox.ask, []

    def ask_after_a_kill(sandbox, operation, *seconds, **arguments):
        if operation == "make_task" and len(killed) < kills:
            killed.append(sandbox)
            os.kill(sandbox._process.pid, signal.SIGKILL)
        return ask(sandbox, operation, *seconds, **arguments)

    async with lab.engine() as engine:
        task = engine.task()
        monkeypatch.setattr(Sandbox, "ask", ask_after_a_kill)
        verdict = await engine.validate_files(task, engine.family(task).starter(task))
    assert (len(killed), [problem.code for problem in verdict.problems]) == (kills, problems)


async def test_a_repeated_crash_is_tried_again_for_the_next_episode(lab):
    lab.fail("train", "kill", "kill")
    assert (await lab.episode(Script(SUBMIT))).status == "job_failed"
    assert (await lab.episode(Script(SUBMIT))).status == "completed"


def test_a_failure_that_must_recur_is_reused_until_the_user_retries_it(lab):
    lab.fail("train", "nan")
    first = lab.json("run")
    _, report, _ = lab.cli("run")
    assert "trainwright retry" in report and len(lab.arrivals("train")) == 1
    retried = lab.json("retry", first["id"])
    assert (retried["status"], retried["cached"], retried["seed"]) == ("completed", False, first["seed"])
    assert lab.json("show", first["id"])["status"] == "job_failed"
    assert lab.json("run")["post"] == retried["post"]
    assert lab.json("retry")["cached"] and len(lab.arrivals("train")) == 2


@pytest.mark.parametrize(
    "error, free_bytes, kind",
    [
        (RuntimeError("unforeseen"), 10**10, "unexplained"),
        (RuntimeError("unforeseen"), 10**6, "infrastructure"),
        (tw.JobFault("the loss is NaN"), 10**6, "job"),
        (tw.EnvironmentFault("raised", "OSError: No space left on device"), 10**10, "job"),
        (tw.EnvironmentFault("raised", "OSError: No space left on device"), 10**6, "infrastructure"),
        (tw.EnvironmentFault("crashed", "the process ended with status -9", fatal=True), 10**10, "unexplained"),
        (tw.EnvironmentFault("raised", "the process ended with status -9"), 10**10, "job"),
    ],
)
def test_the_machines_health_decides_and_not_the_words_of_agent_code(folder, monkeypatch, error, free_bytes, kind):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=free_bytes))
    assert fault_in_training(error, str(error), folder, steps_are_done=False).kind == kind


def test_a_corrected_task_does_not_run_its_old_request(lab):
    for gigabytes, code in ((240, 1), (24, 0)):
        (lab.folder / "task.toml").write_text(TASK + f"[limits]\ngpu_memory_gb = {gigabytes}\n")
        lab.json("run", "--provider", "mock", code=code)


@pytest.mark.parametrize(
    "step_ends, stage_keys, first_warning",
    [([30], {}, 1), ([15, 30], {}, 2), ([15, 16, 17], {}, None), ([30, 60], {"max_seconds": 90}, None)],
)
def test_the_pace_warns_as_soon_as_the_limit_is_out_of_reach(step_ends, stage_keys, first_warning):
    pace = Pace([types.SimpleNamespace(steps=10, **stage_keys)], limit_seconds=100)
    warnings = [
        pace.warning({"step": step, "seconds": end}, began)
        for step, (began, end) in enumerate(zip([0, *step_ends], step_ends, strict=False), 1)
    ]
    assert next((step for step, warning in enumerate(warnings, 1) if warning), None) == first_warning


def test_the_user_is_warned_while_a_slow_job_is_still_training(lab):
    (lab.folder / "task.toml").write_text(TASK + "[limits]\ntrain_seconds = 100\nmax_steps = 1000\n")
    lab.json("init", "job", "--starter")
    job, code = lab.folder / "job/job.toml", lab.folder / "job/environment.py"
    job.write_text(job.read_text().replace("steps = 8", "steps = 1000"))
    slow_reward = "def slow(task, rollout):\n    __import__('time').sleep(0.04)\n    return 0\nRUBRIC.append(slow)\n"
    code.write_text(code.read_text() + slow_reward)
    process = lab.spawn("submit", "job")
    warning = next(line for line in process.stderr if line.startswith("warning: at this pace"))
    assert "its limit of 100 s" in warning and not lab.arrivals("save")
    process.terminate()
    process.wait()
