"""In a terminal, progress is shown as bars. Anywhere else it is printed as lines."""

import contextlib
import io
import os
import pty
import subprocess
import sys
import time
import types

import pytest
from rich.console import Console
from rich.text import Text

from trainwright import Progress
from trainwright.cli.progress import ProgressPrinter
from trainwright.cli.progress_bars import ProgressBars


def last_frame(events, ended=()):
    """Report each episode and its progress, and return the lines of the bars that are then on the screen."""
    screen = io.StringIO()
    console = Console(file=screen, force_terminal=True, force_interactive=True, width=100, _environ={"TERM": "xterm"})
    bars = ProgressBars(console, lambda episode: episode in ended, many_episodes=True)
    for episode, progress in events:
        bars(episode, progress)
    bars.close()
    frame = screen.getvalue().rpartition("\x1b[?25h")[0].rpartition("\x1b[2K")[2]
    return [" ".join(line.split()) for line in Text.from_ansi(frame).plain.splitlines() if "━" in line]


def training(step, stage="training"):
    return Progress(stage=stage, step=step, steps=8, reward=0.5, seconds_left=600.4)


@pytest.fixture
def lines_for(monkeypatch, capsys):
    """Return a function that reports one event a second to a printer, and returns the lines without their times."""

    def print_all(events, many_episodes=False):
        clock = types.SimpleNamespace(monotonic=lambda: clock.seconds, seconds=0)
        monkeypatch.setattr("trainwright.cli.progress.time", clock)
        printer = ProgressPrinter(many_episodes=many_episodes)
        for episode, progress in events:
            printer(episode, progress)
            clock.seconds += 1
        return [line.partition("] ")[2] or line for line in capsys.readouterr().err.splitlines()]

    return print_all


def test_an_activity_gets_a_line_at_both_ends_and_every_15_seconds_between(lines_for):
    lines = lines_for(("one", Progress(stage="training", step=step, steps=40)) for step in range(41))
    assert lines == [f"training {step}/40" for step in (0, 15, 30, 40)]


def test_many_episodes_share_their_lines_but_no_warning_or_outer_step_is_lost(lines_for):
    events = [(f"job-{number}", training(8)) for number in range(20)]
    events += [("job-20", Progress(stage="waiting for a pod")), ("job-21", Progress(stage="training", warning="slow"))]
    events += [("", training(step, "finished outer step")) for step in (1, 2)]
    assert [line.partition("  ")[0] for line in lines_for(events, many_episodes=True)] == [
        "job-0 training 8/8",
        "job-15 training 8/8",
        "job-20 waiting for a pod",
        "warning: job-21: slow",
        "finished outer step 1/8",
        "finished outer step 2/8",
    ]


def test_a_supervised_step_shows_its_loss_in_place_of_a_reward(lines_for):
    events = [("one", Progress(stage="training", step=1, steps=8, reward=0.135, loss=2.0))]
    assert lines_for(events) == ["training 1/8  loss 2.000"]
    assert " 1/8 loss 2.000" in last_frame(events)[0]


def test_a_bar_has_the_step_the_reward_and_the_time_left_and_shows_markup_as_text():
    (bar,) = last_frame([("one", training(step, "[/red] \x1b[2J: training")) for step in (1, 2)])
    assert bar.startswith("one [/red] \\x1b[2J: training ━")
    assert " 2/8 reward 0.500 " in bar and bar.endswith(" left")


def test_a_bar_goes_when_its_activity_or_its_episode_ends():
    events = [("ended", training(1)), ("finished", training(1)), ("finished", training(8)), ("going", training(3))]
    assert [bar.split()[0] for bar in last_frame(events, ended=["ended"])] == ["going"]


def test_a_bar_whose_last_step_was_never_reported_goes_when_the_next_activity_begins():
    (bar,) = last_frame([("one", training(7, "baseline of toy: evaluating")), ("one", training(1))])
    assert bar.startswith("one training")


@pytest.mark.parametrize("seconds_between, expected", [(500, ["1:", "2:"]), (700, ["2:"])])
def test_experiments_have_a_bar_each_until_they_are_overdue(monkeypatch, seconds_between, expected):
    def events():
        yield "one", training(7, "experiment 1: evaluating")
        later = time.monotonic() + seconds_between
        monkeypatch.setattr("trainwright.cli.progress_bars.time", types.SimpleNamespace(monotonic=lambda: later))
        yield "one", training(1, "experiment 2: training")

    assert [bar.split()[2] for bar in last_frame(events())] == expected


def test_a_run_keeps_its_bar_however_many_jobs_there_are():
    events = [(f"job-{number}", training(1)) for number in range(40)]
    events += [("", training(2, "finished outer step")), ("", Progress(stage="outer step", step=3, steps=8))]
    bars = last_frame(events)
    assert len(bars) == 7
    assert bars[-1].startswith("outer steps") and " 2/8 " in bars[-1] and bars[-1].endswith(" left")


@pytest.mark.slow
@pytest.mark.parametrize("terminal, has_bars", [("xterm", True), ("dumb", False)])
def test_bars_appear_only_in_a_terminal_that_can_redraw_them_and_never_in_the_result(terminal, has_bars):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "trainwright", "run", "--provider", "mock"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs, env=os.environ | {"TERM": terminal}) as run:
        os.close(theirs)
        shown = b""
        with open(ours, "rb", buffering=0) as screen, contextlib.suppress(OSError):  # Linux ends a terminal with EIO.
            while chunk := screen.read(4096):
                shown += chunk
        result = run.stdout.read().decode()
    assert b" left" in shown and ("━".encode() in shown) == has_bars
    assert result.startswith("episode ") and "\x1b" not in result
