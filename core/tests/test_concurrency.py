"""A family's code need not be thread-safe, and a slow family must not stall the event loop."""

import ast
import asyncio
import collections
import contextlib
import functools
import threading
import time

import trainwright as tw
from lab import TASK
from stand_ins import SUBMIT, Script
from trainwright.tasks.splits import draw
from trainwright_calc_chain import CalcChain


class OverlapDetector:
    """Records whether a family's code ever runs at the same time as itself or as the event loop's thread.

    Create it in the event loop's thread. A family's code may run elsewhere only while that thread is blocked.
    """

    def __init__(self):
        self.calls = collections.Counter()
        self.overlaps = []
        self._loop = asyncio.get_running_loop()
        self._loop_thread = threading.current_thread()
        self._in_family_code = threading.RLock()

    def watch(self, function):
        @functools.wraps(function)
        def watched(*arguments, **keywords):
            with self._watching(function.__name__):
                return function(*arguments, **keywords)

        return watched

    @contextlib.contextmanager
    def _watching(self, name):
        self.calls[name] += 1
        if not self._in_family_code.acquire(blocking=False):
            self.overlaps.append(f"{name} ran while another thread was in the family's code")
            self._in_family_code.acquire()
        try:
            if threading.current_thread() is self._loop_thread:
                time.sleep(0.001)  # Sleeping releases the GIL, which gives any other thread its chance to overlap.
            elif self._loop_responds():
                self.overlaps.append(f"{name} ran in another thread while the event loop was running")
            yield
        finally:
            self._in_family_code.release()

    def _loop_responds(self):
        responded = threading.Event()
        self._loop.call_soon_threadsafe(responded.set)
        return responded.wait(0.05)


def watched_family(detector):
    """Return a copy of calc_chain whose `item`, `solve` and tools report to the detector."""

    class Watched(CalcChain):
        name = "watched"
        item = detector.watch(CalcChain.item)
        solve = detector.watch(CalcChain.solve)

    Watched.tools = tuple(detector.watch(tool) for tool in CalcChain.tools)
    return Watched


def engine_for(lab, family):
    """Return an engine on the simulator, whose task uses this family."""

    class Plugin:
        @tw.hookimpl
        def register_task_families(self, register):
            register(family)

    (lab.folder / "task.toml").write_text(TASK.replace("calc_chain", family.name))
    return lab.engine("provider.type=simulator", registry=tw.Registry([Plugin()]))


async def test_a_familys_code_never_overlaps_with_itself_or_with_the_event_loop(lab):
    detector = OverlapDetector()
    async with engine_for(lab, watched_family(detector)) as engine:
        task = engine.task()
        episodes = await asyncio.gather(*(engine.run_episode(task, Script(SUBMIT), seed) for seed in range(3)))
    assert [episode.status for episode in episodes] == ["completed"] * 3
    assert set(detector.calls) == {"item", "solve", "calc"}
    assert detector.overlaps == []


async def test_the_detector_notices_family_code_in_a_thread_beside_the_event_loop():
    detector = OverlapDetector()
    family = watched_family(detector)()
    await asyncio.to_thread(draw, family, "tiny", "hidden", 8, "seed")
    assert "item ran in another thread while the event loop was running" in detector.overlaps


async def test_an_episode_leaves_ast_parse_unpatched(lab):
    await lab.episode(Script(SUBMIT), "provider.type=simulator")
    assert ast.parse.__code__.co_filename == ast.__file__
    assert not hasattr(ast.parse, "__wrapped__")


async def test_other_coroutines_run_while_an_episode_draws_its_hidden_items(lab):
    """The queue's leases are renewed by coroutines, and some families take a minute to draw their items."""
    ticks = 0
    ticks_at_each_item = set()

    class Ticked(CalcChain):
        name = "ticked"

        def item(self, level, rng):
            ticks_at_each_item.add(ticks)
            return super().item(level, rng)

    async with engine_for(lab, Ticked) as engine:
        task = engine.task()
        episode = asyncio.create_task(engine.run_episode(task, Script(SUBMIT), 0))
        while not episode.done():
            ticks += 1
            await asyncio.sleep(0)
    assert episode.result().status == "completed"
    assert len(ticks_at_each_item) >= task.eval_items
