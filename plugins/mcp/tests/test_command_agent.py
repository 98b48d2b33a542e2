"""The agent `command`, whose program is `scripted_program.py`."""

import asyncio
import contextlib
import json
import os
import signal
import sys
import uuid
from pathlib import Path

import psutil
import pytest

from lab import alive, wait_until
from trainwright_mcp import agent, isolation

PROGRAM = (sys.executable, "-I", "-S", str(Path(__file__).with_name("scripted_program.py")))
SUBMIT = ("connect", "call submit_job")
EXPOSED = "within the agent's reach"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux can hide files and follow processes")


def configure(*steps, **keys):
    """Make the scripted program with these steps the agent of the test's folder."""
    table = {"type": "command", "command": [*PROGRAM, *steps], **keys}
    lines = "".join(f"{key} = {json.dumps(value)}\n" for key, value in table.items())
    with Path("trainwright.toml").open("a") as file:
        file.write(f"[provider]\ntype = 'simulator'\n[episode]\nworkspace = 'starter'\n[agent]\n{lines}")


def output_of(episode):
    return Path(episode["path"], "agent.log").read_text().splitlines()


def is_ready(lab):
    return any("ready" in log.read_text() for log in lab.home.glob("episodes/*/agent.log"))


def processes_with(marker):
    return [
        process for process in psutil.process_iter(["cmdline"]) if marker in " ".join(process.info["cmdline"] or ())
    ]


@pytest.fixture
def use_mechanism(monkeypatch):
    def use(mechanism):
        if mechanism != isolation.NONE and not isolation.works(mechanism, [Path(__file__)]):
            pytest.skip(f"this machine cannot use {mechanism}")

        async def choose(paths):
            return mechanism

        monkeypatch.setattr(agent, "choose_mechanism", choose)

    return use


def test_evaluate_scores_a_script_and_does_not_run_it_twice(lab):
    configure(*SUBMIT)
    evaluation = lab.json("evaluate", "command", "--episodes", 2)
    assert (evaluation["post"]["mean"], evaluation["left_out"], evaluation["scripted"]) == (0.75, 0, False)
    assert lab.json("costs")["unpriced"] == 2
    again = lab.json("evaluate", "command", "--episodes", 2, "--set", "agent.max_concurrent=1")
    assert again["episode_ids"] == evaluation["episode_ids"]


def test_compare_ranks_two_programs_and_says_if_they_could_read_the_hidden_items(lab, use_mechanism):
    use_mechanism(isolation.NONE)
    configure(**{"commands.idle": [*PROGRAM, "connect"], "commands.keen": [*PROGRAM, *SUBMIT]})
    code, out, _ = lab.cli("compare", "command:idle", "command:keen", "--episodes", 2)
    assert (code, out.count(EXPOSED)) == (0, 2)
    assert out.splitlines()[-1].split()[1].startswith("+0.")
    assert EXPOSED in lab.cli("show", "latest")[1]


def test_placeholders_are_filled_once_and_no_shell_reads_them(lab):
    steps = ("say {prompt}", "variable TRAINWRIGHT_PROMPT", "say {model} {seed} {other} $HOME; *", "read {mcp_server}")
    configure(*steps, *SUBMIT, model="{seed}")
    episode = lab.json("run", "--seed", 5)
    prompt, from_variable, *rest = output_of(episode)
    assert "INSTRUCTIONS.md" in prompt and prompt == from_variable
    assert rest == ["{seed} 5 {other} $HOME; *", "True", "Accepted."]
    assert (episode["status"], episode["cost_usd"]) == ("completed", None)


@pytest.mark.parametrize("mechanism", [isolation.NAMESPACES, isolation.LANDLOCK, isolation.NONE])
def test_the_program_cannot_read_what_reveals_the_hidden_items(lab, monkeypatch, use_mechanism, mechanism):
    use_mechanism(mechanism)
    monkeypatch.setenv("TRAINWRIGHT_EVAL__SEED", "secret")
    Path(".env").write_text("TRAINWRIGHT_EVAL__SEED=secret\n")
    Path("rows.csv").write_text("prompt,answer\n" + "".join(f"case {n},{n * n}\n" for n in range(60)))
    Path("task.toml").write_text("family = 'dataset'\n[options]\nfile = 'rows.csv'")
    private = [f"{{project}}/{name}" for name in ("runs/trainwright.db", "trainwright.toml", ".env", "rows.csv")]
    private += [f"/proc/{os.getpid()}/environ", f"/proc/{os.getpid()}/root{lab.home}/trainwright.db"]
    steps = [f"read {path}" for path in (*private, "{project}/weak/config.json")]
    configure(*steps, "variable TRAINWRIGHT_EVAL__SEED", "connect")
    episode = lab.json("run")
    is_exposed = mechanism == isolation.NONE
    assert output_of(episode) == [str(is_exposed)] * len(private) + ["True", "None"]
    assert episode["hidden_items_exposed"] == is_exposed


def test_a_seed_in_the_command_line_is_exposed_under_landlock(lab, use_mechanism):
    use_mechanism(isolation.LANDLOCK)
    configure("connect")
    assert EXPOSED in lab.cli("run", "--set", "eval.seed=secret")[1]


@pytest.mark.parametrize(
    ("steps", "status", "error"),
    [
        (
            ("say no such flag", "exit 2"),
            "infra_failed",
            "before it connected to the server. Its agent.log ends with: no",
        ),
        (("connect", "exit 1"), "infra_failed", "code 1 before its first tool call"),
        (("connect", "call list_files", "exit 3"), "no_submission", "exited with code 3"),
    ],
)
def test_a_program_that_fails_is_scored_only_if_it_had_begun(lab, steps, status, error):
    configure(*steps)
    episode = lab.json("run", code=int(status == "infra_failed"))
    assert episode["status"] == status and error in episode["error"]


def test_a_program_that_hangs_before_it_connects_is_not_scored(lab):
    configure("hang", max_seconds=0.2)
    assert "did not connect" in lab.json("run", code=1)["error"]
    assert "cannot continue" in lab.json("run", "--resume", code=1)["error"]


@pytest.mark.parametrize(
    ("setting", "error"),
    [
        ("agent.command=[]", "set agent.command"),
        ('agent.command=["./missing"]', "was not found"),
        ('agent.command=["sh", "{model}"]', "set agent.model"),
        ("agent.model=other", "has no 'other'"),
    ],
)
def test_a_mistaken_config_starts_no_episode(lab, setting, error):
    configure()
    assert error in lab.json("run", "--set", setting, code=2)["error"]
    assert lab.json("runs") == []


def test_a_cap_in_dollars_stops_a_program_unless_unknown_costs_are_allowed(lab):
    configure(*SUBMIT)
    assert lab.json("run", "--set", "budget.total_usd=5", code=1)["status"] == "over_budget"
    assert lab.json("run", "--set", "budget.total_usd=5", "--set", "budget.unknown_costs=allow")["reward"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("mechanism", [isolation.NAMESPACES, isolation.NONE])
def test_the_time_limit_ends_the_program_and_its_detached_children(lab, monkeypatch, use_mechanism, mechanism):
    @contextlib.contextmanager
    def expiring_when_ready(timeout, seconds):
        async def expire():
            await asyncio.to_thread(wait_until, lambda: is_ready(lab))
            timeout.reschedule(0)

        assert seconds == 900
        yield asyncio.create_task(expire())

    monkeypatch.setattr("trainwright.episodes.external.expiring_after", expiring_when_ready)
    use_mechanism(mechanism)
    marker = uuid.uuid4().hex
    configure(f"detach {marker}", "connect", "say ready", "hang", max_seconds=900)
    episode = lab.json("run")
    assert (episode["status"], episode["stop_reason"], output_of(episode)) == ("no_submission", "time_limit", ["ready"])
    assert not processes_with(marker)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_the_controller(lab, number):
    marker = uuid.uuid4().hex
    configure(f"detach {marker}", "say ready", "hang")
    controller = lab.spawn("run")
    wait_until(lambda: is_ready(lab))
    processes = processes_with(marker)
    assert len(processes) >= 3, "the supervisor, the program and its child"
    os.killpg(controller.pid, number)
    controller.wait()
    wait_until(lambda: not any(map(alive, processes)))
    assert lab.json("show", "latest")["reward"] is None
