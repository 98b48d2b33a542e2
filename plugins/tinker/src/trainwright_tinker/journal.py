"""An episode's tokens, written down before the engine acts on them.

A job belongs to the very tokens that wrote it. Without them, a resumed run could not learn from a job that it has
paid for.
"""

import json
from pathlib import Path
from typing import Any

import tinker
from tinker_cookbook.completers import TokensWithLogprobs
from tinker_cookbook.rl.types import Trajectory, Transition


class Recalled(TokensWithLogprobs):
    """A reply that an earlier process has paid for."""


class Journal:
    """One JSON line for each turn. `version` counts the updates of the weights that sampled it."""

    def __init__(self, path: Path, version: int) -> None:
        self._path, self._now = path, version
        self._turns = [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []
        self._earlier: list[dict[str, Any]] | None = None

    def __len__(self) -> int:
        return len(self._turns)

    @property
    def version(self) -> int:
        return int(self._turns[0]["version"]) if self._turns else self._now

    @property
    def tokens(self) -> int:
        return sum(len(turn["shown"]) + len(turn["sampled"]) for turn in self._turns)

    def begin(self) -> None:
        """The episode is played anew, from what an earlier process wrote for as long as the prompts are the same."""
        self._earlier, self._turns = self._turns, []
        self._path.parent.mkdir(parents=True, exist_ok=True)

    def recall(self, prompt: tinker.ModelInput) -> Recalled | None:
        if self._earlier and self._earlier[0]["shown"] == prompt.to_ints()[self.tokens :]:
            self._turns.append(turn := self._earlier.pop(0))
            return Recalled(turn["sampled"], turn["logprobs"])
        if self._earlier is not None:
            with self._path.open("a", encoding="utf-8") as file:
                file.truncate(sum(len(json.dumps(turn)) + 1 for turn in self._turns))
            self._earlier = None
        return None

    def add(self, prompt: tinker.ModelInput, reply: TokensWithLogprobs) -> None:
        shown = prompt.to_ints()[self.tokens :]
        turn = {"version": self._now, "shown": shown, "sampled": list(reply.tokens), "logprobs": list(reply.logprobs)}
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(turn) + "\n")
        self._turns.append(turn)

    def trajectory(self) -> Trajectory:
        tokens: list[int] = []
        transitions = []
        for turn in self._turns:
            prompt = tinker.ModelInput.from_ints([*tokens, *turn["shown"]])
            reply = TokensWithLogprobs(turn["sampled"], turn["logprobs"])
            transitions.append(Transition(prompt, reply, reward=0.0, episode_done=turn is self._turns[-1]))
            tokens += turn["shown"] + turn["sampled"]
        return Trajectory(transitions, tinker.ModelInput.empty())
