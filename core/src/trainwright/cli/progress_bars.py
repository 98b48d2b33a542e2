"""Shows progress in a terminal, as a bar with the time left for each activity that is under way."""

import time
from collections.abc import Callable

from rich import progress as rich_progress
from rich.console import Console
from rich.table import Column
from rich.text import Text

from trainwright.cli.progress import OUTER_STEP, ProgressPrinter, describe_metric, is_under_way
from trainwright.cli.terminal import format_duration, printable
from trainwright.jobs.result import Progress

_MOST_JOB_BARS = 6
_GRACE_SECONDS = 10
_RUN = ("", OUTER_STEP)


class ProgressBars(ProgressPrinter):
    """An engine's `on_progress` for a terminal. Anything that has no length or has finished is printed as a line.

    An activity's last step is not always reported. So a bar also goes when its episode turns to another activity, when
    it is overdue, or when `has_ended` says that its episode is over.
    """

    def __init__(self, console: Console, has_ended: Callable[[str], bool], *, many_episodes: bool) -> None:
        super().__init__(many_episodes=many_episodes)
        self._has_ended = has_ended
        self._last_tidied = 0.0
        self._bars: dict[tuple[str, str], rich_progress.Task] = {}
        """The bars by episode and experiment. Only experiments run at the same time within an episode."""
        self._display = rich_progress.Progress(
            rich_progress.TextColumn("{task.description}", markup=False, table_column=Column(overflow="ellipsis")),
            rich_progress.BarColumn(bar_width=20),
            _NumbersColumn(Column(no_wrap=True)),
            console=console,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=4,
        )

    def close(self) -> None:
        if self._display.live.is_started:
            self._display.stop()

    def show(self, episode: str, progress: Progress) -> None:
        subject = progress.stage.rpartition(": ")[0]
        key = (episode, subject if subject.startswith("experiment") else "")
        if progress.stage.endswith(OUTER_STEP) and progress.step is not None:
            super().show(episode, progress)
            # A step is announced when it begins, and is reported with the time left when it has finished.
            finished = progress.step - 1 if progress.seconds_left is None else progress.step
            self._update(_RUN, "outer steps", progress.model_copy(update={"step": finished}))
        elif is_under_way(progress):
            self._update(key, f"{self.name_of(episode)} {progress.stage}".strip(), progress)
        else:
            self._remove(key)
            super().show(episode, progress)
        self._tidy()

    def _update(self, key: tuple[str, str], label: str, progress: Progress) -> None:
        label = " ".join(printable(label).split())
        if key in self._bars and self._bars[key].description != label:
            self._remove(key)
        if key not in self._bars:
            self._display.add_task(label, total=progress.steps, visible=False, metric="", deadline=None)
            self._bars[key] = self._display.tasks[-1]
        bar = self._bars[key]
        self._display.update(bar.id, completed=progress.step or 0, total=progress.steps, reported=time.monotonic())
        if metric := describe_metric(progress):
            self._display.update(bar.id, metric=metric)
        if progress.seconds_left is not None:
            self._display.update(bar.id, deadline=time.monotonic() + progress.seconds_left)

    def _remove(self, key: tuple[str, str]) -> None:
        if bar := self._bars.pop(key, None):
            self._display.remove_task(bar.id)

    def _tidy(self) -> None:
        """Drop the bars of work that has ended, and show the run's bar and the oldest of the others."""
        if time.monotonic() - self._last_tidied > 1:
            self._last_tidied = time.monotonic()
            for (episode, experiment), bar in list(self._bars.items()):
                if episode and (_is_overdue(bar) or self._has_ended(episode)):
                    self._remove((episode, experiment))
        for position, (key, bar) in enumerate(self._bars.items()):
            self._display.update(bar.id, visible=position < _MOST_JOB_BARS or not key[0])
        if self._bars and not self._display.live.is_started:
            self._display.start()
            self._display.console.show_cursor()  # A suspended or killed command must not leave the cursor hidden.


def _is_overdue(bar: rich_progress.Task) -> bool:
    due: float = max(bar.fields["reported"], bar.fields["deadline"] or 0.0)
    return time.monotonic() > due + _GRACE_SECONDS


class _NumbersColumn(rich_progress.ProgressColumn):
    """The step, the reward or loss, and the time left. The time counts down between reports."""

    def render(self, task: rich_progress.Task) -> Text:
        parts = []
        if task.total:
            parts.append(f"{task.completed:.0f}/{task.total:.0f}")
        if task.fields["metric"]:
            parts.append(task.fields["metric"])
        deadline = task.fields["deadline"]
        seconds_left = task.time_remaining if deadline is None else max(0.0, deadline - time.monotonic())
        if seconds_left is not None:
            parts.append(f"{format_duration(seconds_left)} left")
        return Text("  ".join(parts))
