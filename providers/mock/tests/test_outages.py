"""What the ledger says of a pod that vanished while no controller watched. The tests turn the clock themselves."""

import asyncio
import contextlib

import pytest

import trainwright as tw
from clouds import bundle
from trainwright_fleet.roll_call import roll_call
from trainwright_fleet.tending import Tender


class Scene:
    """One job, and the pod that was just rented for it."""

    def __init__(self, site):
        self.time, self.site, self.cloud = 1000.0, site, site.backend
        self.cloud.clock.now = lambda: self.time

    async def watch(self, until):
        tender = Tender(self.site, self.rental().name)
        while not until(self.rental()):
            await roll_call(self.site)
            self.time += await tender._step(self.rental())

    def rental(self):
        (rental,) = self.site.rentals.live()
        return rental

    def pod(self):
        return self.cloud.db.execute("SELECT * FROM pods").fetchone()

    async def come_back(self, at):
        """The seconds in the ledger, less those that the cloud billed."""
        self.time = at
        for _ in range(3):
            await roll_call(self.site)
        assert not self.site.rentals.live()
        return (
            sum(row["seconds"] for row in self.site.home.ledger.by("kind")) - self.cloud.statement()["billed_seconds"]
        )


@pytest.fixture
async def scene(folder):
    mock = tw.Registry().get("provider", "mock")
    fleet = mock(mock.Config(ladder=[{"gpu": "NVIDIA A40"}], idle_minutes=10), folder)
    scene = Scene(fleet._site)
    scene.site.orders.add("job-1", await asyncio.to_thread(bundle), scene.time)
    await fleet._renter.grow()
    with contextlib.closing(scene.site.home):
        yield scene


@pytest.mark.parametrize("later", [1, 36000])
@pytest.mark.parametrize("stage", ["never listed", "job begun", "job half done", "idle"])
async def test_a_pod_that_deleted_itself_is_billed_until_then(scene, stage, later):
    moments = {
        "never listed": lambda _: True,
        "job begun": lambda rental: rental.state == "job" and scene.time > rental.since,
        "job half done": lambda rental: rental.state == "job" and scene.time > rental.since + 300,
        "idle": lambda rental: rental.state == "idle" and scene.time > rental.since + 300,
    }
    await scene.watch(until=moments[stage])
    unknown_boot = 60 * scene.cloud.config.pod_boot_minutes * (stage == "never listed")
    assert await scene.come_back(scene.pod()["forgotten"] + later) == pytest.approx(-unknown_boot, abs=5)


async def test_a_pod_that_was_lost_before_its_watchdog_was_due_is_billed_for_half_the_outage(scene):
    await scene.watch(until=lambda rental: rental.state == "job")
    scene.cloud.db.execute("UPDATE pods SET dies = ?", (scene.time + 100,))
    assert await scene.come_back(scene.time + 1000) == pytest.approx(400, abs=5)
