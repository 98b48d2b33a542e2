"""A greedy policy that samples from an OpenAI-compatible completions endpoint.

The policy sends token ids, and leaves tool calls in the reply's text for Trainwright to parse. A chat endpoint would
render the earlier turns again, and vLLM's tool parser reads malformed calls differently from prime-rl's renderer.
Either would score the model on other prompts or rules than those it was trained on.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

import openai
import transformers

from trainwright import InfrastructureFault, Limits, Message, Policy, Tool, Transcript, Turn
from trainwright_prime_rl.checkpoints import read_json


def policy_factory(
    client: openai.AsyncOpenAI, served_name: str, base_weights: Path, limits: Limits
) -> Callable[[], Policy]:
    """Load the base model's tokenizer, and return a function that makes a new policy for each conversation."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(base_weights)
    generation_config = read_json(base_weights / "generation_config.json") or read_json(base_weights / "config.json")

    def new_policy() -> Policy:
        transcript = Transcript(tokenizer, generation_config.get("eos_token_id"))
        return CompletionsPolicy(client, served_name, transcript, limits)

    return new_policy


class CompletionsPolicy:
    """Plays one conversation with the model that the server knows as `served_name`."""

    def __init__(self, client: openai.AsyncOpenAI, served_name: str, transcript: Transcript, limits: Limits) -> None:
        self._client = client
        self._served_name = served_name
        self._transcript = transcript
        self._limits = limits

    async def act(self, messages: Sequence[Message], tools: Sequence[Tool]) -> Turn:
        """Sample the model's next turn.

        Raises InfrastructureFault if the reply comes from another model, or if the server aborted it.
        """
        transcript = self._transcript
        prompt = transcript.prompt(messages, tools)
        context_left = self._limits.context_tokens - len(prompt)
        if context_left < 1:
            return Turn(stop_reason="context")
        request = {
            "model": self._served_name,
            "prompt": list(prompt),
            "max_tokens": min(self._limits.max_tokens, context_left),
            "temperature": 0,
            "stop_token_ids": sorted(transcript.stop),
            "return_token_ids": True,
        }
        # vLLM still serves this route, but the OpenAI SDK has deprecated its method for it.
        reply = await self._client.post("/completions", body=request, cast_to=openai.types.Completion)
        choice = reply.choices[0]
        if reply.model != self._served_name or choice.finish_reason not in ("stop", "length"):
            raise InfrastructureFault(
                f"the server's reply came from model {reply.model} and ended in {choice.finish_reason}; "
                f"expected a reply from {self._served_name} that ends in stop or length"
            )
        sampled = list(getattr(choice, "token_ids", None) or transcript.encode(choice.text))
        # A server can leave the stop token out of its reply, and the transcript needs it to close the turn.
        if not sampled or (choice.finish_reason == "stop" and sampled[-1] not in transcript.stop):
            sampled.append(transcript.end)
        return transcript.record(prompt, sampled, (), full=context_left < self._limits.max_tokens)
