"""The `openai` agent, against a fake endpoint on loopback."""

import json
import time
from email.utils import formatdate

import pytest

import trainwright as tw
from chat_server import USAGE, failure, reply
from trainwright import testing
from trainwright_agents import OpenAIAgent
from trainwright_agents.replies import TransientError, read_turn

SUBMIT = reply(("submit_job", "{}"))
LIST = reply(("list_files", "{}"))
KEY = "sk-or-made-up-for-this-test"


class TestConformance(testing.AgentSuite):
    plugin = OpenAIAgent

    @pytest.fixture(autouse=True)
    def endpoint(self, server):
        self.config = {"model": "m", "base_url": server.url}


@pytest.fixture
def run(lab, server):
    """Return a function that runs one episode against the given replies, and expects the exit code `code`."""

    def run(replies, *settings, code=0):
        server.replies += replies
        settings = ("episode.workspace=starter", "agent.retry_seconds=0", "agent.retries=2", *settings)
        options = [part for setting in settings for part in ("--set", setting)]
        return lab.json("run", "--provider", "simulator", "--model", "m", "--base-url", server.url, *options, code=code)

    return run


def tool_replies(server):
    return [message["content"] for message in server.requests[-1]["messages"] if message["role"] == "tool"]


def test_a_model_writes_a_job_from_a_blank_workspace_and_every_call_is_in_the_ledger(lab, server, run):
    engine = lab.engine()
    files = engine.family(engine.task()).reference(engine.task())
    writes = [("write_file", json.dumps({"path": path, "content": text})) for path, text in files.items()]
    episode = run([reply(*writes), SUBMIT], "episode.workspace=auto")
    assert (episode["status"], episode["agent"], episode["scripted"]) == ("completed", "openai", False)
    assert (episode["input_tokens"], episode["output_tokens"], episode["cost_usd"]) == (200, 20, 0.02)
    assert lab.json("costs")["kinds"][0]["entries"] == 2
    assert [len(request["tools"]) for request in server.requests] == [6, 6]


@pytest.mark.parametrize(
    "bad_response, billed",
    [
        ((200, {"error": {"code": 502, "message": "provider down"}}, {}), None),
        ((200, {"error": "overloaded", "usage": USAGE}, {}), 0.01),
        (reply(("write_file", '{"path": "half'), finish="error"), 0.01),
        (reply(content=""), 0.01),
        ((200, {"choices": [], "usage": USAGE}, {}), 0.01),
        ((200, "<html>Bad gateway</html>", {}), None),
        (failure(429, "slow down"), 0),
        (failure(503, "no provider"), 0),
        ((500, "", {}), 0),
        (failure(504, "timed out"), None),
        ("drop", None),
    ],
)
def test_a_transient_error_is_retried_with_the_same_request_and_charged_if_billed(server, run, bad_response, billed):
    episode = run([bad_response, SUBMIT])
    assert (episode["status"], episode["cost_usd"]) == (
        "completed",
        None if billed is None else pytest.approx(0.01 + billed),
    )
    assert server.requests[0] == server.requests[1]


@pytest.mark.parametrize(
    "usage, usd",
    [
        ({"prompt_tokens": 100, "completion_tokens": 0}, 0.1),
        ({"input_tokens": 100, "output_tokens": 10}, 0.11),
        ({"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 150}, 0.15),
        ({"prompt_tokens": 100, "completion_tokens": None}, None),
        ({"prompt_tokens": 0, "completion_tokens": 0}, None),
        ({"total_tokens": 110}, None),
        ({}, None),
    ],
)
def test_a_cost_is_computed_only_from_both_counts_of_tokens(server, run, usage, usd):
    prices = ("agent.usd_per_million_input=1000", "agent.usd_per_million_output=1000")
    assert run([reply(("submit_job", "{}"), usage=usage)], *prices)["cost_usd"] == pytest.approx(usd)


def test_a_call_that_hangs_is_retried_and_its_cost_is_unknown(run):
    episode = run(["hang", SUBMIT], "agent.timeout_seconds=2")
    assert (episode["status"], episode["cost_usd"]) == ("completed", None)


@pytest.mark.parametrize("status", [429, 503])
def test_retry_after_is_honoured(server, run, status):
    run([failure(status, "later", Retry_After=1), SUBMIT])
    assert server.times[1] - server.times[0] >= 1


def retry_after_of(header):
    with pytest.raises(TransientError) as caught:
        read_turn(429, {}, header)
    return caught.value.retry_after


def test_retry_after_may_be_a_date():
    assert retry_after_of(formatdate(2**31, usegmt=True)) > 3600
    assert retry_after_of(formatdate(time.time() + 100, usegmt=True)) == pytest.approx(100, abs=10)


@pytest.mark.parametrize("header, seconds", [("7", 7), (" 7 ", 7), ("1.5", 1.5), (formatdate(0, usegmt=True), 0)])
def test_retry_after_is_converted_to_seconds(header, seconds):
    assert retry_after_of(header) == seconds


@pytest.mark.parametrize(
    "header",
    [None, "", "soon", "-1", "nan", "inf", "Mon, 01 Jan 99999 00:00:00 GMT", pytest.param("9" * 5000, id="huge")],
)
def test_a_missing_or_invalid_retry_after_is_ignored(header):
    assert retry_after_of(header) is None


@pytest.mark.parametrize(
    "replies, requests, cause",
    [
        ([failure(402, "Insufficient credits")], 1, "out of credit"),
        ([(200, {"error": {"code": 402, "message": "Insufficient credits"}}, {})], 1, "out of credit"),
        ([failure(401, "No auth")], 1, "check the API key"),
        ([failure(503, "down")] * 3, 3, "503: down"),
    ],
)
def test_a_permanent_error_gives_no_reward_and_keeps_the_cost_so_far(server, run, replies, requests, cause):
    episode = run([LIST, *replies], code=1)
    assert (episode["status"], episode["reward"], episode["cost_usd"]) == ("infra_failed", None, 0.01)
    assert cause in episode["error"]
    assert len(server.requests) == 1 + requests


def test_a_model_that_sends_only_empty_replies_counts_as_stalled(run):
    episode = run([reply(content=None)] * 9)
    assert (episode["status"], episode["stop_reason"]) == ("no_submission", "stalled")


def test_a_full_context_ends_the_episode_and_the_episode_is_scored(run):
    episode = run([LIST, failure(400, "This endpoint's maximum context length is 8192 tokens.")])
    assert (episode["status"], episode["stop_reason"], episode["reward"]) == ("no_submission", "context", -0.1)


@pytest.mark.parametrize(
    "name, arguments, expected",
    [
        ("list_files", None, "job.toml"),
        ("list_files", "", "job.toml"),
        ("list_files", "null", "job.toml"),
        ("read_file", {"path": "job.toml"}, "base_model"),
        ("read_file", json.dumps(json.dumps({"path": "job.toml"})), "base_model"),
        ("read_file", '{"path": "job.to', "not valid JSON"),
        ("read_file", '{"path": NaN}', "not valid JSON"),
        ("read_file", '{"path": "\\ud800"}', "not valid JSON"),
        ("read_file", "[1]", "must be a JSON object"),
        (None, "{}", "there is no tool"),
    ],
)
def test_malformed_arguments_are_repaired_or_reported_and_never_sent_back(server, run, name, arguments, expected):
    assert run([reply((name, arguments)), SUBMIT])["status"] == "completed"
    assert expected in tool_replies(server)[0]


def test_a_submission_that_cannot_be_parsed_does_not_count(run):
    assert run([reply(("submit_job", "{oops"))])["status"] == "no_submission"


def test_reasoning_details_are_sent_back_unchanged(server, run):
    details = [{"type": "reasoning.encrypted", "data": "é==", "index": 0, "format": None}]
    run([reply(("list_files", "{}"), reasoning_details=details), SUBMIT])
    assert server.requests[1]["messages"][2]["reasoning_details"] == details


def test_the_budget_is_checked_before_every_call_including_retries(server, run):
    episode = run([LIST, reply(content=""), SUBMIT], "budget.episode_usd=0.025")
    assert (episode["status"], episode["stop_reason"], len(server.requests)) == ("no_submission", "budget", 2)


def test_no_call_is_made_once_the_total_budget_is_spent(server, run):
    run([SUBMIT])
    episode = run([SUBMIT], "budget.total_usd=0.01", code=1)
    assert (episode["status"], len(server.requests)) == ("over_budget", 1)


def test_without_a_reported_cost_prices_are_used_or_the_cost_is_unknown(run):
    unpriced = reply(("submit_job", "{}"), usage={"prompt_tokens": 1000, "completion_tokens": 100})
    assert run([unpriced], "agent.usd_per_million_input=1", "agent.usd_per_million_output=10")["cost_usd"] == 0.002
    assert run([unpriced])["cost_usd"] is None


def test_the_api_key_is_sent_to_the_endpoint_and_never_stored(lab, server, run):
    (lab.folder / ".env").write_text(f"MY_ROUTER={KEY}\n")
    episode = run(
        [reply(content=f"I saw {KEY}"), failure(401, f"bad key {KEY}")], "agent.api_key_env=MY_ROUTER", code=1
    )
    assert server.headers[0]["Authorization"] == f"Bearer {KEY}"
    assert KEY not in json.dumps(episode)
    assert not [path for path in lab.home.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


def test_the_openrouter_key_is_not_sent_to_another_host(server, run, monkeypatch):
    monkeypatch.setenv("OPENROUTER_API_KEY", KEY)
    run([SUBMIT])
    assert KEY not in str(server.headers[0])


def test_a_missing_key_is_refused_before_any_call():
    engine = tw.Engine(tw.Settings(agent={"model": "m"}))
    with pytest.raises(tw.ConfigError, match="OPENROUTER_API_KEY"):
        engine.policy(engine.task(), 0)


def test_a_small_model_can_use_the_compact_dialect(server, run):
    assert run([reply(content="submit_job()")], "agent.dialect=compact", "agent.brief=true")["status"] == "completed"
    assert "tools" not in server.requests[0]
