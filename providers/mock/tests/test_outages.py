"""Tests of what the ledger bills for a pod that vanished while no controller was running."""

import asyncio
import contextlib

import pytest

from clouds import bundle
from trainwright_fleet.reconcile import reconcile
from trainwright_fleet.supervisor import PodSupervisor
from trainwright_mock import MockProvider


class ManualPool:
    """A pool with one job and one pod, whose clock is advanced by the test."""

    def __init__(self, state):
        self.time = 1000.0
        self.state = state
        self.cloud = state.backend
        self.cloud.clock.now = lambda: self.time

    async def supervise(self, until):
        """Run the pool until the pod's rental meets a condition."""
        supervisor = PodSupervisor(self.state, self.rental().name)
        while not until(self.rental()):
            await reconcile(self.state)
            self.time += await supervisor.step(self.rental())

    def rental(self):
        (rental,) = self.state.rentals.live()
        return rental

    def pod(self):
        return self.cloud.db.execute("SELECT * FROM pods").fetchone()

    async def overcount_after_returning(self, at):
        """Bring the controller back at this time, and return how many more seconds it bills than the cloud did."""
        self.time = at
        for _ in range(3):
            await reconcile(self.state)
        assert not self.state.rentals.live()
        ledger_seconds = sum(row["seconds"] for row in self.state.home.ledger.by("kind"))
        return ledger_seconds - self.cloud.statement()["billed_seconds"]


@pytest.fixture
async def pool(folder):
    provider = MockProvider(MockProvider.Config(ladder=[{"gpu": "NVIDIA A40"}], idle_minutes=10), folder)
    pool = ManualPool(provider._pool_state)
    pool.state.orders.add("job-1", await asyncio.to_thread(bundle), pool.time)
    await provider._autoscaler.scale_up()
    with contextlib.closing(pool.state.home):
        yield pool


@pytest.mark.parametrize("seconds_later", [1, 36000])
@pytest.mark.parametrize("outage_start", ["never listed", "job begun", "job half done", "idle"])
async def test_a_pod_that_deleted_itself_is_billed_until_it_did_so(pool, outage_start, seconds_later):
    conditions = {
        "never listed": lambda _: True,
        "job begun": lambda rental: rental.state == "job" and pool.time > rental.since,
        "job half done": lambda rental: rental.state == "job" and pool.time > rental.since + 300,
        "idle": lambda rental: rental.state == "idle" and pool.time > rental.since + 300,
    }
    await pool.supervise(until=conditions[outage_start])
    # If the pod was never listed, the controller cannot know how long it took to boot.
    unknown_boot = 60 * pool.cloud.config.pod_boot_minutes if outage_start == "never listed" else 0
    overcount = await pool.overcount_after_returning(pool.pod()["forgotten"] + seconds_later)
    assert overcount == pytest.approx(-unknown_boot, abs=5)


async def test_a_pod_that_was_lost_before_its_watchdog_was_due_is_billed_for_half_the_outage(pool):
    await pool.supervise(until=lambda rental: rental.state == "job")
    pool.cloud.db.execute("UPDATE pods SET dies = ?", (pool.time + 100,))
    assert await pool.overcount_after_returning(pool.time + 1000) == pytest.approx(400, abs=5)
