"""The ways in which real endpoints differ, and endpoints that are set up wrongly."""

import json
from pathlib import Path

import pytest
from openai.types.responses import Response

from chat_server import failure, reply
from loopback import LoopbackServer

SUBMIT = reply(("submit_job", "{}"))
LIST = reply(("list_files", "{}"))


@pytest.fixture
def run(lab, server):
    def run(replies, *settings, code=0, url=server.url, resume=False):
        server.replies += replies
        settings = ("episode.workspace=starter", "agent.retry_seconds=0", "agent.retries=1", *settings)
        options = [part for setting in settings for part in ("--set", setting)] + ["--resume"] * resume
        return lab.json("run", "--provider", "simulator", "--model", "m", "--base-url", url, *options, code=code)

    return run


def test_unknown_fields_of_a_message_and_of_a_call_are_sent_back_even_after_a_resume(server, run):
    signed = reply(("list_files", "{}"), reasoning="Hmm.", refusal=None)
    signed[1]["choices"][0]["message"]["tool_calls"][0] |= {"extra_content": {"signature": "c2ln"}, "index": 0}
    run([signed, failure(401, "expired")], code=1)
    assert run([SUBMIT], resume=True)["status"] == "completed"
    for request in server.requests[1:]:
        message = request["messages"][2]
        assert message.keys() == {"role", "content", "reasoning", "tool_calls"}
        assert message["tool_calls"][0].keys() == {"id", "type", "function", "extra_content"}
        assert message["tool_calls"][0]["extra_content"] == {"signature": "c2ln"}


def test_broken_unicode_anywhere_in_a_reply_does_not_stop_the_episode(server, run):
    broken = reply(("list_files", "{}"), content="a\ud83d", reasoning_details=[{"text": "b\ud83d"}])
    broken[1]["choices"][0]["message"]["tool_calls"][0]["id"] = "c\ud83d"
    assert run([broken, SUBMIT])["status"] == "completed"
    assert server.requests[1]["messages"][2]["reasoning_details"] == [{"text": "b?"}]


def test_an_error_in_a_list_is_read(run):
    episode = run([(400, [{"error": {"code": 400, "message": "API key not valid \ud83d"}}], {})], code=1)
    assert episode["error"] == "the endpoint answered 400: API key not valid ?"


def test_the_token_limit_is_renamed_if_the_endpoint_asks(server, run):
    run([failure(400, "Unsupported: 'max_tokens'. Use 'max_completion_tokens'."), LIST, SUBMIT], "agent.max_tokens=99")
    limits = [{key: value for key, value in request.items() if "tokens" in key} for request in server.requests]
    assert limits == [{"max_tokens": 99}, *[{"max_completion_tokens": 99}] * 2]


REASONING = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "c2VjcmV0"}


class ResponsesServer(LoopbackServer):
    """Takes tools only on the Responses route. Its replies are checked against the OpenAI SDK's own types."""

    def __init__(self):
        super().__init__()
        self.requests = []

    def handle(self, request):
        if request.path != "/v1/responses":
            return failure(400, "Function tools with reasoning are not supported here. Please use /v1/responses.")
        self.requests.append(request.body)
        name = "list_files" if len(self.requests) == 1 else "submit_job"
        call = {"type": "function_call", "id": "fc_1", "call_id": f"call_{name}", "name": name, "arguments": "{}"}
        body = {"id": "r", "created_at": 0, "model": "m", "object": "response", "output": [REASONING, call]}
        body |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": [], "status": "completed", "error": None}
        Response.model_validate(body)
        return 200, body | {"usage": {"input_tokens": 100, "output_tokens": 10}}, {}


@pytest.mark.parametrize("route", ["auto", "responses"])
def test_the_responses_route_carries_calls_results_reasoning_and_usage(run, route):
    with ResponsesServer() as server:
        episode = run([], f"agent.route={route}", "agent.max_tokens=99", url=f"{server.url}/v1")
    assert (episode["status"], episode["input_tokens"], episode["output_tokens"]) == ("completed", 200, 20)
    request = server.requests[1]
    reasoning, call, result = request["input"][2:]
    assert reasoning == REASONING
    assert call == {"type": "function_call", "call_id": "call_list_files", "name": "list_files", "arguments": "{}"}
    assert (result["call_id"], "job.toml" in result["output"]) == ("call_list_files", True)
    assert (request["store"], request["max_output_tokens"], request["tools"][0]["strict"]) == (False, 99, False)


def test_calls_that_are_left_in_the_text_are_made(run):
    note = "Keep what follows </think> in a reply."
    write = f"<function_calls>write_file(path='notes.txt', content={json.dumps(note)})</function_calls>"
    episode = run(
        [reply(content=write), reply(content="<tool_call>\n<function=submit_job>\n</function>\n</tool_call>")]
    )
    assert episode["status"] == "completed"
    assert Path(episode["path"], "workspace/notes.txt").read_text() == note


def counted(tokens):
    content = "I will look at the files before I change anything. " * 200
    return reply(("list_files", "{}"), content=content, usage={"prompt_tokens": tokens, "completion_tokens": 9})


@pytest.mark.parametrize(
    "replies, advice",
    [
        ([reply(content="[TOOL_CALLS]submit_job[ARGS]{}")], "--tool-call-parser"),
        ([reply(content='```json\n{"name": "submit_job", "arguments": {}}\n```')], "--tool-call-parser"),
        ([reply(content='<invoke name="list_files"></invoke>')], "--tool-call-parser"),
        ([reply(content="", reasoning='<tool_call>{"name": "submit_job"}</tool_call>')] * 2, "reasoning parser"),
        ([reply(content=None, finish="tool_calls")] * 2, "tool-call parser"),
        ([reply(content="", finish="length", reasoning="First")] * 2, "agent.max_tokens"),
        ([failure(400, "the model does not support tools")], 'dialect = "compact"'),
        ([counted(2000), counted(3900), counted(3700)], "OLLAMA_CONTEXT_LENGTH"),
        ([reply(("list_files", "{}"), usage={"prompt_tokens": 4096})] * 2, "OLLAMA_CONTEXT_LENGTH"),
        ([failure(400, "This model's maximum context length is 2048 tokens.")], "context is too short"),
        ([reply(content="", usage={"completion_tokens": 40})] * 2, "the reply is empty"),
    ],
)
def test_an_endpoint_that_is_set_up_wrongly_gives_advice_and_no_reward(run, replies, advice):
    episode = run(replies, code=1)
    assert (episode["status"], episode["reward"]) == ("infra_failed", None)
    assert advice in episode["error"]


def test_counts_that_grow_with_the_conversation_are_accepted(run):
    assert run([counted(2000), counted(4400), counted(6800), SUBMIT])["status"] == "completed"


def idle(prompt_tokens):
    return reply(
        content="I see no tools.", usage={"prompt_tokens": prompt_tokens, "completion_tokens": 5, "cost": 0.01}
    )


def test_an_endpoint_that_silently_drops_the_tools_earns_no_reward(server, run):
    episode = run([idle(900), idle(930), idle(930)], code=1)
    assert (episode["status"], episode["reward"]) == ("infra_failed", None)
    assert "silently dropping them" in episode["error"]
    _, with_tools, without_tools = server.requests
    assert with_tools["messages"] == without_tools["messages"]
    assert "tools" in with_tools and "tools" not in without_tools


@pytest.mark.parametrize("without_tools", [idle(600), failure(400, "tool_choice needs tools"), "drop"])
def test_an_idle_agent_is_scored_unless_the_tools_are_shown_to_be_dropped(run, without_tools):
    episode = run([idle(900), idle(930), without_tools, idle(960)])
    assert (episode["stop_reason"], episode["reward"]) == ("stalled", -0.1)


def test_an_agent_that_only_talks_about_its_tools_is_still_scored(run):
    episode = run([reply(content="I could call submit_job, or use the tool list_files.")] * 3)
    assert (episode["stop_reason"], episode["reward"]) == ("stalled", -0.1)
