"""A Trainwright job as a verifiers v1 environment. The job's own code is imported only in the sandbox.

What verifiers calls a task is one item for the model that is being trained.
"""

import atexit
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import aiohttp
import verifiers.v1 as vf

from .portable.carried import CarriedJob, Message, Tool, Turn, parse_call

__all__ = ["JobHarness", "JobTaskset"]

JOB = CarriedJob(Path(__file__).parent)
atexit.register(JOB.close)


class JobData(vf.TaskData):
    item: str
    """The item as JSON text, because verifiers' wire format cannot hold every number that JSON can."""


class JobTask(vf.Task[JobData]):
    """Reports the scores that `JobHarness` stored in the trace.

    The harness runs the rubric itself, because the rubric must see any changes that the tools made to the item.
    """

    @vf.reward
    async def rubric(self, trace: vf.Trace) -> dict[str, float]:
        return {name: JOB.plan.weights.get(name, 1.0) * score for name, score in trace.info["scores"].items()}

    @vf.metric
    async def details(self, trace: vf.Trace) -> dict[str, float]:
        unweighted = {f"rubric/{name}": score for name, score in trace.info["scores"].items()}
        return {"tool_errors": trace.info["tool_errors"], **unweighted}


class JobTaskset(vf.Taskset[JobTask, vf.TasksetConfig]):
    INFINITE = True
    """The taskset is endless, because prime-rl shuffles a finite taskset, which would undo a curriculum."""

    def load(self) -> Iterator[JobTask]:
        for index in itertools.count():
            item = JOB.task(index)
            data = JobData(idx=index, prompt=item["prompt"], item=json.dumps(item))
            yield JobTask(data, self.config.task)


class JobHarness(vf.Harness[vf.HarnessConfig]):
    """Plays and scores one rollout with Trainwright's rollout loop."""

    APPENDS_SYSTEM_PROMPT = True
    EXECUTES_CODE = False
    NEEDS_CONTAINER = False

    async def launch(
        self,
        ctx: vf.ModelContext,
        trace: vf.Trace,
        runtime: vf.Runtime,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: JobData,
    ) -> vf.ProgramResult:
        headers = {"Authorization": f"Bearer {secret}"}
        async with aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout(total=None)) as session:
            scored = await JOB.play(json.loads(data.item), EndpointPolicy(session, endpoint, ctx))
        rollout = scored.rollout
        trace.info.update(
            scores=dict(scored.scores), tool_errors=len(scored.raised), answer=rollout.answer, stop=rollout.stop_reason
        )
        return vf.ProgramResult(exit_code=0, stdout="", stderr="")


class EndpointPolicy:
    """Samples from the model through the chat endpoint at which verifiers records each turn."""

    def __init__(self, session: aiohttp.ClientSession, endpoint: str, ctx: vf.ModelContext) -> None:
        self._session = session
        self._url = f"{endpoint}/chat/completions"
        self._model = ctx.model
        self._max_tokens = ctx.sampling.max_tokens or JOB.sampling["max_tokens"]
        self._history: list[Message] = []

    async def act(self, messages: Sequence[Message], tools: Sequence[Tool]) -> Turn:
        # The history keeps the model's replies exactly as the endpoint sent them. If a reply were changed, verifiers
        # would not recognise it and would tokenise it again.
        self._history += messages[len(self._history) :]
        request: dict[str, Any] = {"model": self._model, "messages": self._history, **JOB.sampling}
        if tools:
            request["tools"] = [tool.schema() for tool in tools]
        async with self._session.post(self._url, json=request) as response:
            text = await response.text()
        if response.status == 400 and re.search("context.length|maximum model length", text):
            return Turn(stop_reason="context")
        if response.status != 200:
            raise RuntimeError(f"the model's endpoint answered {response.status}: {text[:300]}")
        reply = json.loads(text)
        choice = reply["choices"][0]
        message = choice["message"]
        self._history.append(message)
        content = message.get("content") or ""
        calls = tuple(
            parse_call(call["function"]["name"], call["function"]["arguments"], call["id"])
            for call in message.get("tool_calls") or ()
        )
        if choice["finish_reason"] != "length":
            return Turn(content, calls)
        # A reply that was cut off before the token limit must have filled the context.
        usage = reply.get("usage") or {}
        sampled_tokens = usage.get("completion_tokens", self._max_tokens)
        return Turn(content, calls, "context" if sampled_tokens < self._max_tokens else "length")
