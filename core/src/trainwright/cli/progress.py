"""Prints progress to standard error: one line for each change, with the stage, step, reward and time left."""

import time

from trainwright.cli.terminal import format_duration, print_note
from trainwright.jobs.result import Progress

_SILENT_STAGE_ENDINGS = ("starting", ": queued")
_MOST_LINES_PER_ACTIVITY = 100


class ProgressPrinter:
    """An engine's `on_progress`. If `many_episodes` run at once, each line names its episode."""

    def __init__(self, *, many_episodes: bool) -> None:
        self._many_episodes = many_episodes
        self._started = time.monotonic()
        self._printed_part: dict[tuple[str, str], int] = {}
        """The hundredth of each long activity that was printed last, by episode and activity."""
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
        """Print a line about the progress, unless that line would say nothing new."""
        if self._is_silent(progress) or self._is_too_soon(episode, progress):
            return
        parts = [f"[{format_duration(time.monotonic() - self._started)}]"]
        if name := self.name_of(episode):
            parts.append(name)
        parts.append(progress.stage)
        if progress.step is not None:
            parts.append(f"{progress.step}/{progress.steps}" if progress.steps else f"turn {progress.step}")
        if progress.reward is not None:
            parts.append(f" reward {progress.reward:.3f}")
        if progress.seconds_left:
            parts.append(f" {format_duration(progress.seconds_left)} left")
        print_note(" ".join(parts))

    def _is_silent(self, progress: Progress) -> bool:
        if progress.stage.endswith(_SILENT_STAGE_ENDINGS):
            return True
        # A line for every turn of every agent would bury the rest, so only each agent's first turn is shown.
        return self._many_episodes and progress.stage == "agent" and progress.step != 1

    def _is_too_soon(self, episode: str, progress: Progress) -> bool:
        """Return whether an activity of many steps already has a line for this hundredth of them."""
        if progress.step is None or not progress.steps or progress.steps <= _MOST_LINES_PER_ACTIVITY:
            return False
        part = progress.step * _MOST_LINES_PER_ACTIVITY // progress.steps
        previous = self._printed_part.get((episode, progress.stage))
        self._printed_part[episode, progress.stage] = part
        return part == previous
