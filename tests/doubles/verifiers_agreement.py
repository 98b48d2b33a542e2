"""Scores the same replies with verifiers' own `vf-eval` command and with the family `verifiers`."""

import json
import os
import re
import sys
import threading
from collections import defaultdict
from pathlib import Path

import trainwright as tw
from installing import run
from loopback import LoopbackServer
from trainwright.rollout.loop import Rules
from trainwright.tasks.family import describe_tools
from trainwright_verifiers.splits import read_taskset

BEHAVIOURS = ("right", "wrong", "no call", "bad call", "endless calls", "cut off", "two calls")


class VariedModel(LoopbackServer):
    """Takes each new prompt in the next of `BEHAVIOURS`, and keeps its turns in `turns`, by prompt.

    It passes the quoted words of the prompt to the first tool and repeats the result. Without tools, it reverses the
    prompt, inside any tag that the system prompt mentions.
    """

    def __init__(self):
        super().__init__()
        self.turns = defaultdict(list)
        self._lock = threading.Lock()

    def handle(self, request):
        messages = request.body["messages"]
        prompt = next(message["content"] for message in messages if message["role"] == "user")
        with self._lock:
            turns = self.turns[prompt]
            behaviour = BEHAVIOURS[list(self.turns).index(prompt) % len(BEHAVIOURS)]
        turn = next_turn(behaviour, prompt, messages, request.body.get("tools"), len(turns))
        turns.append(turn)
        return 200, as_event_stream(turn, len(turns)), {"Content-Type": "text/event-stream"}


def as_event_stream(turn, number):
    """Return a turn as a streamed chat completion of one chunk."""
    functions = [{"name": call.name, "arguments": json.dumps(call.arguments)} for call in turn.calls]
    calls = [
        {"index": index, "id": f"call_{number}_{index}", "type": "function", "function": function}
        for index, function in enumerate(functions)
    ]
    delta = {"role": "assistant", "content": turn.text, "tool_calls": calls or None}
    choice = {"index": 0, "delta": delta, "finish_reason": "tool_calls" if calls else turn.stop_reason}
    chunk = {"id": "r", "object": "chat.completion.chunk", "created": 0, "model": "scripted", "choices": [choice]}
    return f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n"


def next_turn(behaviour, prompt, messages, tools, number):
    if tools and behaviour != "no call" and (number == 0 or behaviour == "endless calls"):
        function = tools[0]["function"]
        argument = "nothing" if behaviour == "bad call" else re.search('"(.*?)"', prompt)[1]
        call = tw.ToolCall(function["name"], {next(iter(function["parameters"]["properties"])): argument})
        return tw.Turn(calls=(call, call) if behaviour == "two calls" else (call,))
    text = messages[-1]["content"] if tools else prompt[::-1]
    if behaviour in ("wrong", "no call"):
        text = text[len(text) // 2 :]
    if tag := re.search(r"<(\w+)>", messages[0]["content"]):
        text = f"<{tag[1]}>{text}</{tag[1]}>"
    return tw.Turn(text, stop_reason="length" if behaviour == "cut off" else "stop")


class Recorded:
    """A policy that repeats the turns that the model gave to verifiers, and then keeps making its last turn."""

    def __init__(self, turns_by_prompt):
        self._turns_by_prompt = turns_by_prompt

    async def act(self, messages, tools):
        turns = self._turns_by_prompt[next(message["content"] for message in messages if message["role"] == "user")]
        return turns[min(len(turns) - 1, sum(message["role"] == "assistant" for message in messages))]


def evaluate_with_verifiers(taskset, count, max_turns, folder, config=None):
    """Run `vf-eval` on the package or module at the path `taskset`. Returns the rewards and the turns, by prompt."""
    with VariedModel() as model:
        settings = {
            "env.taskset.id": taskset.stem,
            **{f"env.taskset.{key}": value for key, value in (config or {}).items()},
            "env.agent.harness.id": "null",
            "env.agent.runtime.type": "subprocess",
            "env.agent.max-turns": max_turns,
            "client.base-url": f"{model.url}/v1",
            "client.api-key-var": "NO_SUCH_KEY",
            "model": "scripted",
            "select.limit": count,
            "max-concurrent": 4,
            "output-dir": folder,
        }
        arguments = [part for key, value in settings.items() for part in (f"--{key}", value)]
        programs = Path(sys.executable).parent
        variables = {"PYTHONPATH": str(taskset.parent), "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
        run(programs / "vf-eval", "--no-push", "--no-rich", *arguments, **variables)
    rewards = {}
    for episode in tw.read_json_lines(next(folder.rglob("traces.jsonl"))):
        (trace,) = episode["traces"]
        assert trace["ok"], trace["errors"]
        parts = trace["rewards"].values()
        rewards[trace["task"]["data"]["prompt"]] = sum(part["score"] * part["weight"] for part in parts)
    return rewards, dict(model.turns)


async def score_both_ways(engine, task, count, folder):
    """Return verifiers' reward and Trainwright's score for each of the taskset's first `count` tasks."""
    family = engine.family(task)
    max_turns = task.limits.max_turns
    taskset = Path(family.config.taskset)
    rewards, turns = evaluate_with_verifiers(taskset, count, max_turns, folder, family.config.config)
    items = read_taskset(family.config).items[:count]
    rules = Rules(family.system_prompt, describe_tools(family), "native", max_turns, plain=not family.tools)
    serving = tw.Serving(lambda: Recorded(turns), concurrency=8, hardware="none")
    attempts = await tw.attempt_items(family, items, rules, serving, lambda done: None)
    return [rewards[item["prompt"]] for item in items], [attempt.score(family) for attempt in attempts]
