"""Stores an episode's tokens on disk before the engine acts on them.

A job's reward can train only the exact tokens that wrote the job. Without those tokens, a resumed run could not learn
from a job that it has already paid for.
"""

import json
from pathlib import Path
from typing import TypedDict

import tinker
from tinker_cookbook.completers import TokensWithLogprobs
from tinker_cookbook.rl.types import Trajectory, Transition

from trainwright import read_json_lines


class ReplayedReply(TokensWithLogprobs):
    """A reply from the journal. An earlier process paid for it, so it is not charged again."""


class _StoredTurn(TypedDict):
    """One line of a journal."""

    version: int
    """The number of updates that the sampling weights had received."""
    shown: list[int]
    """The prompt tokens that were added since the previous reply."""
    sampled: list[int]
    logprobs: list[float]


class Journal:
    """A JSON Lines file with one line for each turn of an episode.

    `version` is the number of updates that the current weights have received. It is stored with each new turn.
    """

    def __init__(self, path: Path, version: int) -> None:
        self._path = path
        self._current_version = version
        self._turns: list[_StoredTurn] = read_json_lines(path)
        self._to_replay: list[_StoredTurn] | None = None
        """The stored turns that have not been replayed yet, or None if no replay is in progress."""

    def __len__(self) -> int:
        return len(self._turns)

    @property
    def version(self) -> int:
        """The version of the weights that sampled the first turn, or the current version if there is no turn yet."""
        return int(self._turns[0]["version"]) if self._turns else self._current_version

    @property
    def token_count(self) -> int:
        """The length of the conversation so far."""
        return sum(len(turn["shown"]) + len(turn["sampled"]) for turn in self._turns)

    def start_replay(self) -> None:
        """Restart the episode from its first turn. `replay` then returns the stored replies while the prompts match."""
        self._to_replay = self._turns
        self._turns = []
        self._path.parent.mkdir(parents=True, exist_ok=True)

    def replay(self, prompt: tinker.ModelInput) -> ReplayedReply | None:
        """Return the stored reply to this prompt, or None if a new reply must be sampled.

        The first prompt without a stored reply ends the replay, and the rest of the file is discarded.
        """
        if self._to_replay is None:
            return None
        if self._to_replay and self._to_replay[0]["shown"] == self._new_tokens(prompt):
            turn = self._to_replay.pop(0)
            self._turns.append(turn)
            return ReplayedReply(turn["sampled"], turn["logprobs"])
        replayed_bytes = sum(len(_to_line(turn)) for turn in self._turns)
        with self._path.open("a", encoding="utf-8") as file:
            file.truncate(replayed_bytes)
        self._to_replay = None
        return None

    def append(self, prompt: tinker.ModelInput, reply: TokensWithLogprobs) -> None:
        turn = _StoredTurn(
            version=self._current_version,
            shown=self._new_tokens(prompt),
            sampled=list(reply.tokens),
            logprobs=list(reply.logprobs),
        )
        with self._path.open("a", encoding="utf-8") as file:
            file.write(_to_line(turn))
        self._turns.append(turn)

    def trajectory(self) -> Trajectory:
        """Return the episode in the cookbook's format. Its rewards are zero, because the group supplies the reward."""
        tokens: list[int] = []
        transitions = []
        for turn in self._turns:
            prompt = tinker.ModelInput.from_ints([*tokens, *turn["shown"]])
            reply = TokensWithLogprobs(turn["sampled"], turn["logprobs"])
            transitions.append(Transition(prompt, reply, reward=0.0, episode_done=turn is self._turns[-1]))
            tokens += turn["shown"] + turn["sampled"]
        return Trajectory(transitions, tinker.ModelInput.empty())

    def _new_tokens(self, prompt: tinker.ModelInput) -> list[int]:
        return prompt.to_ints()[self.token_count :]


def _to_line(turn: _StoredTurn) -> str:
    return json.dumps(turn) + "\n"
