"""Prints progress to standard error as lines, each with the activity, its step and the time left."""

import math
import time

from trainwright.cli.terminal import format_duration, print_note
from trainwright.jobs.result import Progress

OUTER_STEP = "outer step"

_SILENT_STAGE_ENDINGS = ("starting", ": queued")
_SECONDS_BETWEEN_LINES = 15


class ProgressPrinter:
    """An engine's `on_progress`. If `many_episodes` run at once, each line names its episode."""

    def __init__(self, *, many_episodes: bool) -> None:
        self._many_episodes = many_episodes
        self._started = time.monotonic()
        self._last_printed: dict[str, float] = {}
        """The time of each activity's latest line."""
        self.episode_ids: dict[str, None] = {}
        """The episodes that have reported progress, in order."""
        self._warnings: set[tuple[str, str]] = set()

    def __call__(self, episode: str, progress: Progress) -> None:
        if episode:
            self.episode_ids[episode] = None
        if progress.warning and (episode, progress.warning) not in self._warnings:
            self._warnings.add((episode, progress.warning))
            print_note(": ".join(filter(None, ["warning", self.name_of(episode), progress.warning])))
        self.show(episode, progress)

    def close(self) -> None:
        """Remove whatever is shown only while the work is under way. Lines stay."""

    def name_of(self, episode: str) -> str:
        """Return the end of an episode's id if it has to be told from other episodes, and otherwise ""."""
        return episode[-8:] if self._many_episodes else ""

    def show(self, episode: str, progress: Progress) -> None:
        """Print a line about the progress, unless it is routine and its activity has had a line lately."""
        if progress.stage.endswith(_SILENT_STAGE_ENDINGS):
            return
        now = time.monotonic()
        is_recent = now - self._last_printed.get(progress.stage, -math.inf) < _SECONDS_BETWEEN_LINES
        if is_recent and self._is_routine(episode, progress):
            return
        self._last_printed[progress.stage] = now

        parts = [f"[{format_duration(now - self._started)}]"]
        if name := self.name_of(episode):
            parts.append(name)
        parts.append(progress.stage)
        if progress.step is not None:
            parts.append(f"{progress.step}/{progress.steps}" if progress.steps else f"turn {progress.step}")
        if metric := describe_metric(progress):
            parts.append(f" {metric}")
        if progress.seconds_left:
            parts.append(f" {format_duration(progress.seconds_left)} left")
        print_note(" ".join(parts))

    def _is_routine(self, episode: str, progress: Progress) -> bool:
        """Return whether the progress is from one of many episodes, or from the middle of an activity."""
        if self.name_of(episode):
            return True
        return is_under_way(progress) and not progress.stage.endswith(OUTER_STEP)


def is_under_way(progress: Progress) -> bool:
    """Return whether the activity has a known length, and has not reached its end."""
    if progress.steps:
        return (progress.step or 0) < progress.steps
    return bool(progress.seconds_left)


def describe_metric(progress: Progress) -> str:
    """Return a supervised step's loss, or any other step's reward, or "" if the progress has neither."""
    if progress.loss is not None:
        return f"loss {progress.loss:.3f}"
    if progress.reward is not None:
        return f"reward {progress.reward:.3f}"
    return ""
