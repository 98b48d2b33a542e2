"""The command line, for a worker that will be killed."""

from trainwright.cli.main import main
from trainwright.store import queue
from trainwright_mock.clock import SimulatedClock

LONGEST_OUTAGE = 300
"""Simulated seconds. Otherwise a busy machine, where a worker is slow to start, would test another storm."""
free_running = SimulatedClock.now


def now(clock):
    return min(free_running(clock), clock._db.execute("SELECT simulated FROM clock").fetchone()[0] + LONGEST_OUTAGE)


if __name__ == "__main__":
    SimulatedClock.now = now
    queue.LEASE_SECONDS = 3  # This only shortens the wait after a kill.
    main()
