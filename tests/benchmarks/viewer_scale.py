"""Measures how long each viewer page takes to appear, in a home with 20,000 copies of 8 simulated episodes."""

import asyncio
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import trainwright as tw
from trainwright.store import episodes as records
from trainwright.store.ledger import Payer

sys.path.insert(0, str(Path(__file__).parents[1] / "doubles"))
from browsing import browser_page, running_viewer

STEPS = 500
EPISODES_PER_STEP = 40
GROUP_SIZE = 8
LEDGER_ENTRIES_PER_EPISODE = ["agent"] * 10 + ["job", "pod_job"]
PAGES = (
    "runs",
    "run/run-large",
    "run/run-large/step/250",
    "episodes",
    "episodes?sort=-reward&page=200",
    "episode/ep-250-0",
    "fleet",
)

# Opens a page, and returns the milliseconds until its text appears and until its first chart is drawn.
TIME_NAVIGATION = """async (hash) => {
    const start = performance.now();
    const oldHeading = document.querySelector("h1");
    async function timeUntil(condition) {
        do await new Promise(requestAnimationFrame); while (!condition());
        return performance.now() - start;
    }
    const chartIsDrawn = () => !document.querySelector(".chart") || document.querySelector(".chart svg");
    location.hash = hash;
    return [await timeUntil(() => !oldHeading.isConnected), await timeUntil(chartIsDrawn)];
}"""


async def fill_home(folder):
    overrides = [f"home={folder}", "provider={type='mock', speed=100000}"]
    async with tw.Engine(tw.load_settings(overrides=overrides)) as engine:
        task = engine.task()
        home = engine.home
        rng = random.Random(0)
        originals = await tw.together(
            engine.run_episode(task, engine.policy(task, seed, "search"), 0) for seed in range(8)
        )
        outer_settings = engine.settings.outer.model_copy(update={"steps": STEPS})
        settings = engine.settings.model_copy(update={"outer": outer_settings})
        home.runs.save("run-large", settings.model_dump(mode="json"), "", None)
        run = tw.Run("run-large", (task,), (), STEPS, None, home, settings, engine.registry)
        records.write_atomically = lambda *_: None  # The copies need only database rows, so no files are written.
        with home.database.transaction():
            for step in range(1, STEPS + 1):
                episodes = []
                for index in range(EPISODES_PER_STEP):
                    fields = {"id": f"ep-{step}-{index}", "seed": index // GROUP_SIZE, "run": run.id, "step": step}
                    episode = rng.choice(originals).model_copy(update=fields)
                    episodes.append(episode)
                    home.episodes.save(episode)
                    for kind in LEDGER_ENTRIES_PER_EPISODE:
                        home.ledger.add(kind, 0.01, Payer(episode=episode.id, run=run.id, step=step), simulated=True)
                run.record_step(episodes)


def time_page(page, url, path):
    """Return the median seconds, over three visits, until a page's text appears and until its first chart does."""
    text_seconds = []
    chart_seconds = []
    for _ in range(3):
        page.goto(f"{url}#/nothing")
        page.get_by_text("Not found").wait_for()
        text_ms, chart_ms = page.evaluate(TIME_NAVIGATION, f"#/{path}")
        text_seconds.append(text_ms / 1000)
        chart_seconds.append(chart_ms / 1000)
    return statistics.median(text_seconds), statistics.median(chart_seconds)


def main(home):
    asyncio.run(fill_home(home))
    with running_viewer(home) as url, browser_page() as page:
        start = time.monotonic()
        page.goto(url, wait_until="commit")
        page.locator("h1").wait_for()
        print(f"first visit: {time.monotonic() - start:.2f} s")
        page.wait_for_load_state()
        for path in PAGES:
            text_seconds, chart_seconds = time_page(page, url, path)
            print(f"{path}: {text_seconds:.2f} s, with its first chart {chart_seconds:.2f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
