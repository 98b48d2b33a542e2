"""`trainwright mcp`, as the MCP SDK's own client and a bare JSON-RPC client see it."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import trainwright as tw
from lab import wait_until

SERVER = ("-m", "trainwright", "mcp", "--set", "episode.workspace=starter")
SIMULATED = ("--provider", "simulator")
MORE_STEPS = {"path": "job.toml", "old": "steps = 8", "new": "steps = 9"}


class BareClient:
    """Starts the server, and checks that every line of its output is a message of the protocol."""

    def __init__(self, *arguments):
        pipe = subprocess.PIPE
        self.process = subprocess.Popen([sys.executable, *SERVER, *arguments], stdin=pipe, stdout=pipe, stderr=pipe)
        self._count = 0
        self._results = {}
        client = {"name": "bare", "version": "1"}
        self.greeting = self.result(
            self.send("initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo=client)
        )
        self.process.stdin.write(b'{"jsonrpc": "2.0", "method": "notifications/initialized"}\n')

    def send(self, method, **params):
        self._count += 1
        message = {"jsonrpc": "2.0", "id": self._count, "method": method, "params": params}
        self.process.stdin.write(json.dumps(message).encode() + b"\n")
        self.process.stdin.flush()
        return self._count

    def result(self, id):
        while id not in self._results:
            message = json.loads(self.process.stdout.readline())
            self._results[message["id"]] = message["result"]
        return self._results[id]

    def start(self, name, **arguments):
        return self.send("tools/call", name=name, arguments=arguments)

    def reply(self, id):
        return self.result(id)["content"][0]["text"]

    def call(self, name, **arguments):
        return self.reply(self.start(name, **arguments))

    def leave(self):
        """Close the connection, and return the server's exit code and what else it printed."""
        out, err = self.process.communicate()
        assert out == b""
        return self.process.returncode, err.decode()


@pytest.fixture
def connect(lab):
    clients = []

    def connect(*arguments):
        clients.append(BareClient(*arguments))
        return clients[-1]

    yield connect
    for client in clients:
        with client.process:
            client.process.kill()


def test_starting_trainwright_does_not_import_the_sdk():
    program = "import sys, trainwright as tw; tw.Registry().get('command', 'mcp'); print('mcp' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


def test_a_client_that_calls_no_tool_starts_nothing(lab, connect):
    client = connect()
    tools = client.result(client.send("tools/list"))["tools"]
    assert "INSTRUCTIONS.md" in client.greeting["instructions"]
    assert [tool["name"] for tool in tools][-2:] == ["get_baseline_scores", "submit_job"]
    assert client.leave() == (0, "")
    assert not lab.home.exists()


def test_json_output_is_refused(lab):
    assert "carries the protocol" in lab.json("mcp", code=2)["error"]


@pytest.mark.slow
async def test_the_sdks_client_plays_an_episode_with_two_experiments(lab):
    from mcp import Client, StdioServerParameters, stdio_client

    lab.allow(max_jobs=2)
    lab.hold("train")
    messages, replies = [], []

    async def on_progress(progress, total, message):
        messages.append(message)
        if message.startswith("experiment"):
            lab.release("train")

    parameters = StdioServerParameters(command=sys.executable, args=list(SERVER), env=dict(os.environ))
    with open("server.log", "w") as log:
        async with Client(stdio_client(parameters, log)) as client:

            async def call(name, **arguments):
                result = await client.call_tool(name, arguments, progress_callback=on_progress)
                replies.append(result.content[0].text)
                assert result.is_error == replies[-1].startswith("error:")
                return replies[-1]

            assert "run_experiment" in [tool.name for tool in (await client.list_tools()).tools]
            assert (await call("read_file", path="INSTRUCTIONS.md")).startswith("# Task: calc_chain:tiny")
            await call("run_experiment")
            assert await call("edit_file", **MORE_STEPS) == "ok"
            await call("run_experiment")
            first, second = json.loads(await call("get_results"))["results"]
            assert first["dev_score"] <= second["dev_score"] and second["failed_dev_items"]
            assert await call("submit_job", experiment=2) == "Accepted."
            assert await call("get_results") == "error: your work on this task has ended (submitted)"
            await asyncio.to_thread(wait_until, lambda: lab.json("show", "latest")["reward"] is not None)

    episode = lab.json("show", "latest")
    assert (episode["status"], episode["chosen"], len(episode["experiments"])) == ("completed", 2, 2)
    assert (episode["agent"], episode["cost_usd"], episode["hidden_items_exposed"]) == ("mcp", None, True)
    assert len(lab.arrivals("train")) == 2
    assert any(message.startswith("experiment") for message in messages)
    assert f"{episode['reward']:.3f}" not in Path("server.log").read_text()
    trajectory = tw.read_json_lines(Path(episode["path"], "trajectory.jsonl"))
    assert [message["content"] for message in trajectory if message["role"] == "tool"] == replies[:-1]
    assert "edit_file" in Path(lab.json("report", "latest", "-o", "report.html")["path"]).read_text()


@pytest.mark.slow
def test_files_can_be_edited_during_the_baseline_and_the_server_finishes_the_job_alone(lab, connect):
    lab.hold("baseline")
    client = connect()
    scores = client.start("get_baseline_scores")
    assert client.call("edit_file", **MORE_STEPS) == "ok"
    lab.release("baseline")
    assert json.loads(client.reply(scores))
    assert client.call("submit_job") == "Accepted."
    client.process.stderr.close()  # A client that has gone no longer reads the server's log.
    client.process.stdin.close()
    client.process.wait()
    assert lab.json("show", "latest")["status"] == "completed"
    assert not list((lab.home / "detached").iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_worker_finishes_the_episode_of_a_server_that_was_ended(lab, connect, number):
    lab.hold("train")
    client = connect("--set", "reward.weights.validation=3")
    assert client.call("submit_job") == "Accepted."
    wait_until(lambda: lab.arrivals("train"))
    client.process.send_signal(number)
    client.process.wait()
    lab.release("train")
    assert lab.json("show", "latest")["reward"] is None

    home = tw.Home(lab.home)
    home.database.execute("UPDATE jobs SET lease = 0")  # This saves waiting for the dead process's lease to lapse.
    home.close()
    Path("trainwright.toml").unlink()  # The worker must use the episode's own trainer, eval seed and reward.
    lab.json("worker", "--once")
    episode = lab.json("show", "latest")
    assert (episode["status"], episode["reward"], len(lab.arrivals("train"))) == ("completed", 3, 1)


@pytest.mark.slow
def test_a_server_that_is_ended_before_a_submission_leaves_no_score(lab, connect):
    client = connect(*SIMULATED)
    client.call("list_files")
    lab.json("worker", "--once", *SIMULATED)
    assert list((lab.home / "detached").glob("*.json")), "a worker must leave a live server's episode alone"
    client.process.terminate()
    assert client.process.wait() == 128 + signal.SIGTERM
    lab.json("worker", "--once", *SIMULATED)
    assert lab.json("show", "latest")["reward"] is None
    assert not list((lab.home / "detached").iterdir())


@pytest.mark.slow
def test_a_failed_baseline_is_not_the_clients_fault(lab, connect):
    lab.fail("baseline", "infra", "infra")
    client = connect()
    assert "not your doing" in client.call("submit_job")
    assert client.leave()[0] == 1
    episode = lab.json("show", "latest")
    assert (episode["status"], episode["reward"]) == ("infra_failed", None)
