"""Builds the data that compares the untrained and the trained model on the items of an episode's evaluation."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict

from trainwright import Archive, Baseline, Episode, TrainwrightError
from trainwright_viewer.files import HomeFiles

_TRANSCRIPTS_FILE = "hidden_eval.jsonl"
_MAX_PREVIEW_CHARACTERS = 300
_EPISODE_FIELDS = ("id", "split", "base_model", "cached", "scripted", "simulated")


class ItemScores(TypedDict):
    """One item's score before and after training."""

    index: int
    before: float
    after: float
    prompt: str | None
    """The start of the item's prompt, or None if the episode stored no transcripts."""


class ItemReplies(ItemScores):
    """One item's scores, with the start of its right answer and of each model's final reply."""

    answer: str | None
    reply_before: str | None
    reply_after: str | None


class ItemListPage(TypedDict):
    episode: dict[str, Any]
    items: list[ItemReplies]
    """The items that have a transcript."""


class ItemPage(TypedDict):
    episode: dict[str, Any]
    index: int
    before: dict[str, Any] | None
    """The base model's transcript, if it is stored."""
    after: dict[str, Any]
    """The trained model's transcript."""


class Transcripts:
    """The transcripts of an episode's trained model, and those of its base model on the same items."""

    def __init__(self, archive: Archive, episode_id: str) -> None:
        episode, files = archive.episode(episode_id), HomeFiles(archive.path)
        summary = episode.summary()
        self._episode = {name: summary[name] for name in _EPISODE_FIELDS}
        self._scores_before: tuple[float, ...] = ()
        self._before: dict[int, dict[str, Any]] = {}
        self._after: list[dict[str, Any]] = []
        if baseline := _baseline_of_trained_model(episode):
            baseline_file = archive.path / "jobs" / baseline.key / _TRANSCRIPTS_FILE
            self._scores_before = baseline.scores
            self._before = dict(enumerate(files.read_json_lines(baseline_file)))
            self._after = files.read_json_lines(Path(episode.path, _TRANSCRIPTS_FILE))

    def __len__(self) -> int:
        return len(self._after)

    def list_page(self) -> ItemListPage:
        """Return the page that lists both models' replies to every item."""
        items = [
            ItemReplies(
                index=index,
                before=self._scores_before[index],
                after=transcript["score"],
                prompt=_preview(transcript["item"]["prompt"]),
                answer=_preview(transcript["item"].get("answer")),
                reply_before=_preview(_final_reply(self._before.get(index))),
                reply_after=_preview(_final_reply(transcript)),
            )
            for index, transcript in enumerate(self._after)
        ]
        return ItemListPage(episode=self._episode, items=items)

    def item_page(self, index: int) -> ItemPage:
        """Return the page of one item. Raises TrainwrightError if no transcript has that index."""
        if not 0 <= index < len(self):
            raise TrainwrightError(f"episode {self._episode['id']} has no transcript of item {index}")
        return ItemPage(episode=self._episode, index=index, before=self._before.get(index), after=self._after[index])


def item_scores(files: HomeFiles, episode: Episode) -> list[ItemScores]:
    """Return each item's scores, whether or not the episode stored transcripts."""
    baseline = _baseline_of_trained_model(episode)
    if baseline is None or episode.result is None or not episode.result.scores:
        return []
    transcripts = files.read_json_lines(Path(episode.path, _TRANSCRIPTS_FILE))
    prompts = {index: _preview(transcript["item"]["prompt"]) for index, transcript in enumerate(transcripts)}
    return [
        ItemScores(index=index, before=before, after=after, prompt=prompts.get(index))
        for index, (before, after) in enumerate(zip(baseline.scores, episode.result.scores, strict=True))
    ]


def _baseline_of_trained_model(episode: Episode) -> Baseline | None:
    if episode.settings is None:
        return None
    for baseline in episode.baselines:
        if baseline.model.name == episode.settings.base_model:
            return baseline
    return None


def _final_reply(transcript: Mapping[str, Any] | None) -> str | None:
    """Return the answer that a model gave, or else the text with which it stopped."""
    if transcript is None:
        return None
    if transcript["answer"] is not None:
        return str(transcript["answer"])
    replies = [message["content"] for message in transcript["messages"] if message["role"] == "assistant"]
    return replies[-1] if replies else None


def _preview(value: object) -> str | None:
    if value is None:
        return None
    text = str(value)
    return text if len(text) <= _MAX_PREVIEW_CHARACTERS else f"{text[:_MAX_PREVIEW_CHARACTERS]}…"
