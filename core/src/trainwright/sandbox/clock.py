"""A clock that stands still while the machine withholds time from a process, so that limits do not blame the process.

It leaves out pauses, such as Ctrl-Z or a sleeping laptop. On Linux it also leaves out the time that the process spent
waiting for a processor. Time in which the process chose to sleep, or waited for a GPU, does count.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

_TICK_SECONDS = 0.1
_PAUSE_SECONDS = 1.0
"""A clock is read much more often than this, so a longer gap between two readings means that it was suspended."""
_SEARCH_SECONDS = 2.0
"""How often the process's descendants are looked up."""


class FairClock:
    """Counts the seconds that a process has been given. Read it several times a second, or use `ticking`.

    By default it measures this process together with its descendants. With `pid`, it measures that process alone, and
    counts all its processor time, so that the process gains nothing by making its own threads wait for each other.
    """

    def __init__(self, start: float = 0.0, *, pid: int | None = None) -> None:
        self._pid = pid
        self._cores = 1 if pid else len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
        self._pids = [pid or os.getpid()]
        self._lock = threading.Lock()
        self.seconds = start
        """The latest reading."""
        self._read_at = self._searched_at = time.monotonic()
        self._threads = self._thread_times()

    def read(self) -> float:
        """Return the seconds so far."""
        with self._lock:
            now = time.monotonic()
            elapsed, self._read_at = now - self._read_at, now
            running, waiting = self._times_since_last_reading()
            if (
                elapsed > _PAUSE_SECONDS
            ):  # Native code can also keep the clock from being read, and then it was running.
                given = running
            elif waiting:
                active = min(elapsed, running + waiting)
                given = max(elapsed - active * waiting / (running + waiting), running / self._cores)
            else:
                given = elapsed
            self.seconds += min(given, elapsed)
            return self.seconds

    @contextlib.contextmanager
    def ticking(self, on_tick: Callable[[float], None] = lambda seconds: None) -> Iterator[None]:
        """Read the clock from a thread of its own during the block, and pass each reading to `on_tick`."""
        stopped = threading.Event()

        def tick() -> None:
            while not stopped.wait(_TICK_SECONDS):
                self._search_for_descendants()
                on_tick(self.read())

        thread = threading.Thread(target=tick, name="clock", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stopped.set()
            thread.join()

    def _times_since_last_reading(self) -> tuple[float, float]:
        before, self._threads = self._threads, self._thread_times()
        running = waiting = 0.0
        for thread in before.keys() & self._threads.keys():
            running += self._threads[thread][0] - before[thread][0]
            waiting += self._threads[thread][1] - before[thread][1]
        return running, waiting

    def _thread_times(self) -> dict[str, tuple[float, float]]:
        """Return how long each thread has run, and how long it has waited for a processor."""
        times = {}
        for pid in self._pids:
            with contextlib.suppress(OSError):  # A process or a thread may end at any moment.
                for thread in os.listdir(f"/proc/{pid}/task"):
                    running, waiting, _ = Path(f"/proc/{pid}/task/{thread}/schedstat").read_bytes().split()
                    times[thread] = (int(running) / 1e9, int(waiting) / 1e9)
        return times or {"no /proc": (time.process_time(), 0.0)}

    def _search_for_descendants(self) -> None:
        if self._pid or time.monotonic() - self._searched_at < _SEARCH_SECONDS:
            return
        self._searched_at = time.monotonic()
        children: dict[int, list[int]] = {}
        for stat in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                parent = int((stat / "stat").read_bytes().rpartition(b")")[2].split()[1])
                children.setdefault(parent, []).append(int(stat.name))
        pids = [os.getpid()]
        for pid in pids:
            pids += children.pop(pid, [])
        self._pids = pids
