"""Episodes that run through the bridge, with the cookbook's real rollout loop and renderers."""

import asyncio
import json
from pathlib import Path

import pytest
import tinker
import tomlkit
from hypothesis import given
from hypothesis import strategies as st
from tinker_cookbook.completers import TokenCompleter, TokensWithLogprobs
from tinker_cookbook.renderers import ToolCall
from tinker_cookbook.rl.data_processing import trajectory_to_data

import trainwright as tw
from stand_ins import SUBMIT, Script, edit
from toy_agent import END, xml
from trainwright.episodes.agent_tools import AgentTools
from trainwright.episodes.workspace import Workspace
from trainwright.rollout.dialects import agent_dialect
from trainwright.rollout.loop import perform_call
from trainwright_tinker.bridge import EpisodeBridge
from trainwright_tinker.chat import TokenizedChat, load_renderer
from trainwright_tinker.config import Prices, TinkerConfig
from trainwright_tinker.journal import Journal
from trainwright_tinker.policy import TinkerPolicy

RENDERERS = ("qwen3_5", "qwen3_5_disable_thinking", "qwen3_5_preserve_thinking")
FREE = Prices(prefill=0, sample=0, train=0)
DELIMITERS = ("<tool_call>", "</tool_call>", "<function=f>", "</function>", "<parameter=p>", "</parameter>")


def tokens_for(renderer, turn):
    """Return the tokens that a model would sample for one of a Script's turns, as the renderer writes them."""
    if isinstance(turn, tuple):
        name, arguments = turn
        call = ToolCall(function=ToolCall.FunctionBody(name=name, arguments=json.dumps(arguments)))
        message = {"role": "assistant", "content": "", "tool_calls": [call]}
    else:
        message = {"role": "assistant", "content": turn.text}
    question = {"role": "user", "content": "."}
    conversation = renderer.tokenizer.decode(renderer.build_supervised_example([question, message])[0].to_ints())
    reply = conversation.partition("<|im_start|>assistant\n")[2].removeprefix("<think>\n\n</think>\n\n")
    prompt = renderer.tokenizer.decode(renderer.build_generation_prompt([question]).to_ints())
    if prompt.endswith("<think>\n"):
        reply = "Let me see.\n</think>\n\n" + reply
    return renderer.tokenizer.encode(reply, add_special_tokens=False)


class ScriptedCompleter(TokenCompleter):
    """Returns each of `replies` in turn, or raises it if it is an exception. `requests` records prompts and limits."""

    def __init__(self, replies):
        self.replies = list(replies)
        self.requests = []

    async def __call__(self, model_input, stop, *, max_tokens=None):
        self.requests.append((model_input.to_ints(), max_tokens))
        reply = self.replies.pop(0)
        if isinstance(reply, Exception):
            raise reply
        tokens = reply[:max_tokens]
        return TokensWithLogprobs(tokens, [-1.0] * len(tokens), "stop" if tokens == reply else "length")


async def run_bridged(lab, agent, turns, **settings):
    """Run one episode in which the model takes `turns`. Return the bridge, the completer and the renderer."""
    config = TinkerConfig(model=agent, **{"renderer": "qwen3_5", **settings})
    renderer = load_renderer(config)
    completer = ScriptedCompleter(turn if isinstance(turn, Exception) else tokens_for(renderer, turn) for turn in turns)
    async with lab.engine("provider.type=simulator", "episode.workspace=starter") as engine:

        async def run_episode(queue_completer):
            policy = TinkerPolicy(queue_completer, TokenizedChat(renderer), config, FREE)
            return await engine.run_episode(engine.task(), policy, 0)

        bridge = EpisodeBridge(run_episode, Journal(lab.folder / "journal.jsonl", 0))
        await bridge.run(completer)
    return bridge, completer, renderer


def stored_data(episode):
    """Return an episode's record, messages and workspace, without the fields that depend on the agent or the time."""
    record = episode.model_dump(exclude={"id", "started", "agent", "input_tokens", "output_tokens", "cached"})
    lines = [json.loads(line) for line in Path(episode.path, "trajectory.jsonl").read_text().splitlines()]
    messages = [{key: value for key, value in line.items() if key != "reasoning_content"} for line in lines]
    workspace = {path.name: path.read_bytes() for path in Path(episode.path, "workspace").iterdir()}
    return record, messages, workspace


@pytest.mark.parametrize("renderer", [*RENDERERS, "qwen3_instruct"])
async def test_a_bridged_episode_matches_a_direct_one_and_only_its_replies_are_trained(lab, toy_agent, renderer):
    turns = [
        ("read_file", {"path": "job.toml"}),
        tw.Turn("I am stalling."),
        ("write_file", {"path": "notes.json", "content": '{"version":  1.10}\n'}),
        edit("    value = rng", "    value  = rng", "environment.py"),
        ("read_file", {"path": "missing.txt"}),
        edit("group_size = 8", "group_size = 1"),
        SUBMIT,
        edit("group_size = 1", "group_size = 4"),
        edit("1.0\n\n", "1.10\n\n"),
        SUBMIT,
    ]
    direct = await lab.episode(Script(*turns), "provider.type=simulator")
    bridge, completer, renderer = await run_bridged(lab, toy_agent, turns, renderer=renderer)
    assert (direct.status, direct.attempts, direct.settings.temperature) == ("completed", 2, 1.1)
    assert stored_data(bridge.episode) == stored_data(direct)

    (datum,) = trajectory_to_data(Journal(lab.folder / "journal.jsonl", 1).trajectory(), 0.25)
    targets, advantages = (datum.loss_fn_inputs[name].tolist() for name in ("target_tokens", "advantages"))
    trained = [token for token, advantage in zip(targets, advantages, strict=True) if advantage]
    assert trained == [token for turn in turns for token in tokens_for(renderer, turn)]
    assert bridge.episode.input_tokens == sum(len(prompt) for prompt, _ in completer.requests)
    assert bridge.episode.output_tokens == len(trained)


async def test_an_interrupted_episode_replays_its_turns_and_experiments_and_samples_only_the_rest(lab, toy_agent):
    (lab.folder / "task.toml").write_text("max_jobs = 2\n" + (lab.folder / "task.toml").read_text())
    turns = [("run_experiment", {}), ("get_results", {"experiment": 1}), ("submit_job", {"experiment": 1})]
    with pytest.raises(ZeroDivisionError):
        await run_bridged(lab, toy_agent, [*turns[:2], ZeroDivisionError()])
    bridge, completer, renderer = await run_bridged(lab, toy_agent, turns[2:])
    assert (bridge.episode.status, bridge.episode.chosen, bridge.episode.cached) == ("completed", 1, True)
    assert (len(completer.requests), bridge.episode.output_tokens) == (1, len(tokens_for(renderer, turns[2])))
    transitions = Journal(lab.folder / "journal.jsonl", 1).trajectory().transitions
    assert [step.ac.tokens for step in transitions] == [tokens_for(renderer, turn) for turn in turns]


async def test_appending_tokens_gives_the_same_prompt_as_rendering_the_whole_conversation(lab, toy_agent):
    turns = [("list_files", {}), tw.Turn("Hmm."), SUBMIT]
    bridge, completer, renderer = await run_bridged(lab, toy_agent, turns, renderer="qwen3_5_preserve_thinking")
    system, *messages = stored_data(bridge.episode)[1][:-2]
    for message in messages:
        if message["role"] == "assistant":
            message["content"] = [
                {"type": "thinking", "thinking": "Let me see."},
                {"type": "text", "text": message["content"]},
            ]
        if "tool_calls" in message:
            message["tool_calls"] = [ToolCall.model_validate(call) for call in message["tool_calls"]]
    schemas = [tool.schema()["function"] for tool in TOOLS]
    prefix = renderer.create_conversation_prefix_with_tools(schemas, system["content"])
    expected = renderer.build_generation_prompt([*prefix, *messages]).to_ints()
    assert renderer.tokenizer.decode(completer.requests[-1][0]) == renderer.tokenizer.decode(expected)


async def test_a_reply_that_is_cut_off_ends_the_episode_and_makes_no_call(lab, toy_agent):
    bridge, _, _ = await run_bridged(lab, toy_agent, [edit("1e-05", "x" * 200), SUBMIT], max_tokens=100)
    assert (bridge.episode.stop_reason, bridge.episode.reward, len(bridge.journal)) == ("length", -0.1, 1)


async def test_no_request_exceeds_the_context_length(lab, toy_agent):
    reading = [("read_file", {"path": "environment.py"})] * 9
    bridge, completer, _ = await run_bridged(lab, toy_agent, reading, brief=True, context_tokens=6000)
    assert (bridge.episode.stop_reason, bridge.episode.reward) == ("context", -0.1)
    assert {len(prompt) + max_tokens for prompt, max_tokens in completer.requests} == {6000} and 1 < len(
        completer.requests
    ) < 9


@pytest.mark.parametrize(
    "error, status",
    [
        (ValueError("Prompt length plus max_tokens exceeds the model's context window"), "no_submission"),
        (tinker.TinkerError("the sampler is gone"), "infra_failed"),
    ],
)
async def test_a_refused_request_ends_only_its_episode(lab, toy_agent, error, status):
    bridge, _, _ = await run_bridged(lab, toy_agent, [("list_files", {}), error])
    assert (bridge.episode.status, len(bridge.journal)) == (status, 1)


async def test_an_unexpected_exception_is_raised_and_not_recorded_as_a_fault(lab, toy_agent):
    with pytest.raises(ZeroDivisionError):
        await run_bridged(lab, toy_agent, [ZeroDivisionError()])


TOOLS = AgentTools(None, None, 1).tools
CALL_FORMATS = tw.installed_call_formats(tw.Registry())


def run_calls(renderer, files, tokens):
    """Run a reply's tool calls on a workspace of `files`. Return the files afterwards, and each call's result."""
    workspace = Workspace(files)
    prompt = renderer.build_generation_prompt([{"role": "user", "content": "."}]).to_ints()
    raw_turn = TokenizedChat(renderer).read_reply(prompt, TokensWithLogprobs(tokens, []), limited_by_context=False)
    turn = agent_dialect("native", CALL_FORMATS).read(raw_turn, TOOLS, 0)
    tools = AgentTools(workspace, None, 1)
    calls = [asyncio.run(perform_call(call, index, TOOLS, tools.call)) for index, call in enumerate(turn.calls)]
    return workspace.files, [call.result for call in calls]


TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=12)
EASILY_MISPARSED = st.sampled_from(
    ["1.10", "007", "1e5", "true", "null", '{"a": 1}', '"x"', "</think>", "<think>", "a < b", " ,", "e\u0301"]
)
VALUES = st.one_of(
    TEXT, EASILY_MISPARSED, st.integers(), st.floats(allow_nan=False), st.lists(st.integers(), max_size=3)
)
INDENTS = st.sampled_from(["", "    ", "\t", "\n\n  "])
LINE_ENDINGS = st.sampled_from(["", "\n", "\n\n", "\r\n", "  \n"])
PYTHON = st.lists(
    st.builds("{}x = {!r}  # {}{}".format, INDENTS, VALUES, EASILY_MISPARSED, LINE_ENDINGS), max_size=6
).map("".join)
TOML = st.dictionaries(TEXT, VALUES, max_size=4).map(tomlkit.dumps)
CONTENTS = st.one_of(PYTHON, TOML, st.builds("{}{}{}".format, INDENTS, EASILY_MISPARSED, LINE_ENDINGS))


@pytest.fixture(params=RENDERERS[:2])
def renderer(request, toy_agent):
    return load_renderer(TinkerConfig(model=toy_agent, renderer=request.param))


@given(content=CONTENTS, new=CONTENTS)
def test_files_reach_the_workspace_byte_for_byte(renderer, content, new):
    files, results = run_calls(renderer, {}, tokens_for(renderer, ("write_file", {"path": "file", "content": content})))
    assert (files, results) == ({"file": content}, ["ok"])
    if content:
        files, results = run_calls(renderer, files, tokens_for(renderer, edit(content, new, "file")))
        assert (files, results) == ({"file": new}, ["ok"])


@given(before=CONTENTS, tags=st.lists(st.sampled_from(DELIMITERS), min_size=1, max_size=4), after=CONTENTS)
def test_file_contents_that_contain_a_tag_on_its_own_line_give_an_error_and_change_nothing(
    renderer, before, tags, after
):
    call = ("write_file", {"path": "file", "content": "\n".join([before, *tags, after])})
    files, (result,) = run_calls(renderer, {"file": "kept"}, tokens_for(renderer, call))
    assert files == {"file": "kept"} and result.startswith("error: ")


def test_file_contents_that_close_their_own_call_do_not_write_a_partial_file(toy_agent):
    renderer = load_renderer(TinkerConfig(model=toy_agent, renderer="qwen3_5_disable_thinking"))
    reply = xml("write_file", path="file", content="half\n</parameter>\n</function>\n</tool_call>\nthe rest") + END
    files, (result,) = run_calls(renderer, {}, renderer.tokenizer.encode(reply))
    assert files == {} and "No line of a value may be one of these tags" in result


def test_a_call_inside_the_models_thinking_is_not_made(toy_agent):
    renderer = load_renderer(TinkerConfig(model=toy_agent, renderer="qwen3_5"))
    thought, made = (xml("write_file", path=name, content="x") for name in ("thought", "made"))
    assert run_calls(renderer, {}, renderer.tokenizer.encode(f"{thought}</think>{made}{END}"))[0] == {"made": "x"}
    assert run_calls(renderer, {}, renderer.tokenizer.encode(thought + END)) == ({}, [])
