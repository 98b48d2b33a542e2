"""How soon each view appears in a home of 20,000 episodes, which are copies of one simulated step's."""

import asyncio
import random
import sys
import tempfile
import time
from pathlib import Path

import trainwright as tw
from trainwright.store import records
from trainwright.store.ledger import Payer

sys.path.insert(0, str(Path(__file__).parents[1] / "doubles"))
from browsing import browser_page, viewing

STEPS, A_STEP, A_GROUP = 500, 40, 8


async def fill(home):
    overrides = [f"home={home}", "provider={type='mock', speed=100000}"]
    async with tw.Engine(tw.load_settings(overrides=overrides)) as engine:
        task, home, rng = engine.task(), engine.home, random.Random(0)
        models = await tw.together(engine.run_episode(task, engine.policy(task, n, "search"), 0) for n in range(8))
        stored = engine.settings.model_copy(update={"outer": engine.settings.outer.model_copy(update={"steps": STEPS})})
        home.runs.save("run-large", stored.model_dump(mode="json"), "", None)
        run = tw.Run("run-large", (task,), (), STEPS, None, home, stored, frozenset(), lambda _: None)
        records.write_atomically = lambda *_: None  # The copies need no folders.
        with home.database.transaction():
            for step in range(1, STEPS + 1):
                place = {"run": run.id, "step": step}
                episodes = [
                    rng.choice(models).model_copy(update={"id": f"ep-{step}-{n}", "seed": n // A_GROUP, **place})
                    for n in range(A_STEP)
                ]
                for episode in episodes:
                    home.episodes.save(episode)
                    for kind in ("agent",) * 10 + ("job", "pod_job"):
                        home.ledger.add(kind, 0.01, Payer(episode=episode.id, **place), simulated=True)
                run.record_step(episodes)


def main(home):
    asyncio.run(fill(home))
    paths = ("runs", "run/run-large", "run/run-large/step/250", "episodes", "episodes?sort=-reward&page=200")
    with viewing(home) as url, browser_page() as page:
        began = time.monotonic()
        page.goto(url, wait_until="commit")
        page.locator("h1").wait_for()
        print(f"first visit: {time.monotonic() - began:.2f} s")
        page.wait_for_load_state()
        for path in (*paths, "episode/ep-250-0", "fleet"):
            times = []
            for _ in range(3):
                page.goto(f"{url}#/nothing")
                page.get_by_text("Nothing to show").wait_for()
                times.append(page.evaluate(_TIMED, f"#/{path}"))
            text, chart = (sorted(column)[1] / 1000 for column in zip(*times, strict=True))
            print(f"{path}: {text:.2f} s, with its first chart {chart:.2f} s")


_TIMED = """async (hash) => {
    const began = performance.now(), old = document.querySelector("h1");
    async function until(done) {
        do await new Promise(requestAnimationFrame); while (!done());
        return performance.now() - began;
    }
    const drawn = () => !document.querySelector(".chart") || document.querySelector(".chart svg");
    location.hash = hash;
    return [await until(() => !old.isConnected), await until(drawn)];
}"""

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
