"""Runs the command line for a worker that the chaos test will kill."""

from trainwright.cli.main import main
from trainwright.store import queue
from trainwright_mock.clock import SimulatedClock

MAX_OUTAGE_SECONDS = 300
"""The most simulated time that passes without a worker. Otherwise the outages would depend on the machine's load."""
unlimited_now = SimulatedClock.now


def now(clock):
    (last_stored,) = clock._db.execute("SELECT simulated FROM clock").fetchone()
    return min(unlimited_now(clock), last_stored + MAX_OUTAGE_SECONDS)


if __name__ == "__main__":
    SimulatedClock.now = now
    queue.LEASE_SECONDS = 3  # This only shortens the wait after a kill.
    main()
