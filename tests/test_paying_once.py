"""A command that a cap has stopped continues under a higher cap, and buys none of the agent's calls again."""

import json

import pytest

from chat_server import reply

STARTER = ("--set", "episode.workspace=starter")


def agent_that_looks_and_submits(server):
    """Make every episode take three calls of $0.01, in whatever order the episodes ask."""

    def handle(request):
        server.requests.append(request.body)
        turns = sum(message["role"] == "assistant" for message in request.body["messages"])
        if turns == 1:
            edit = {"path": "job.toml", "old": "steps = 8", "new": f"steps = {1 + len(server.requests) % 7}"}
            return reply(("edit_file", json.dumps(edit)))
        return reply(("submit_job" if turns else "list_files", "{}"))

    server.handle = handle
    return ("--set", f"agent.base_url={server.url}", *STARTER)


@pytest.mark.parametrize(
    "command, episodes",
    [(("evaluate", "openai:m", "--episodes", 4), 4), (("compare", "openai:m", "openai:n", "--episodes", 2), 4)],
)
def test_scoring_an_endpoint(lab, server, command, episodes):
    command = (*command, "--provider", "simulator", *agent_that_looks_and_submits(server))
    assert "total_usd" in lab.json(*command, "--set", "budget.total_usd=0.08", code=1)["error"]
    finished = lab.json(*command, "--set", "budget.total_usd=5", "--set", "agent.timeout_seconds=99")
    assert lab.json(*command) == finished
    assert len(server.requests) == 3 * episodes

    lab.json(*command, "--set", "agent.temperature=0.5")
    assert len(server.requests) == 6 * episodes, "another setting makes another agent"


def test_improve(lab, server):
    command = ("improve", "--max-jobs", 1, "--set", "agent.model=m", *agent_that_looks_and_submits(server))
    lab.json(*command, "--set", "budget.total_usd=0.02", code=1)
    assert len(server.requests) == 2
    finished = lab.json(*command, "--budget", 5)
    assert (finished["status"], len(server.requests)) == ("completed", 3)
    assert lab.json(*command, "--budget", 5)["id"] == finished["id"]


def test_benchmark(lab):
    gpus = "gpus={cheap={usd_per_hour=0.2}, dear={usd_per_hour=1}}, ladder=[{gpu='cheap'}, {gpu='dear'}]"
    command = ("benchmark", "--set", f"provider={{type='mock', speed=5000, {gpus}}}")

    def finished_jobs():
        return [episode["id"] for episode in lab.json("runs") if episode["status"] == "completed"]

    # The cap covers the reservation for a pod of the first rung, but not for one of the second.
    stopped = lab.json(*command, "--set", "budget.total_usd=1.4", code=1)
    (first,) = finished_jobs()
    assert "total_usd" in stopped["error"]
    assert all(measure["usd"] for measure in lab.json(*command)["measures"])
    assert len(finished_jobs()) == 2 and first in finished_jobs()
    lab.json(*command)
    assert len(finished_jobs()) == 4, "a benchmark that has finished is not reused"
