"""Progress on standard error: a line for each change, with the episode's stage, step, reward and time left."""

import time

from trainwright.cli.terminal import format_duration, print_note
from trainwright.jobs.result import Progress

_QUIET_STAGES = ("starting", ": starting", ": queued")


class ProgressLines:
    """With `labelled`, each line names its episode, since several run at once."""

    def __init__(self, *, labelled: bool) -> None:
        self._labelled, self._began = labelled, time.monotonic()

    def __call__(self, episode: str, progress: Progress) -> None:
        now = time.monotonic()
        if progress.stage.endswith(_QUIET_STAGES) or (
            self._labelled and progress.stage == "agent" and progress.step != 1
        ):
            return
        parts = [f"[{format_duration(now - self._began)}]", episode[-8:] if self._labelled else "", progress.stage]
        if progress.step is not None:
            parts.append(f"{progress.step}/{progress.steps}" if progress.steps else f"turn {progress.step}")
        if progress.reward is not None:
            parts.append(f" reward {progress.reward:.3f}")
        if left := progress.seconds_left:
            parts.append(f" {format_duration(left)} left")
        print_note(" ".join(filter(None, parts)))
