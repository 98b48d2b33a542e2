"""Tests the viewer in Chromium, on episodes from the real engine, sandbox and runner with a stand-in trainer."""

import asyncio
import contextlib
import json
import os
import re
import sqlite3
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect

import trainwright as tw
from browsing import CHROMIUM, browser_page, running_viewer
from lab import Lab
from stand_ins import SUBMIT, Script, edit
from trainwright.cli.main import execute
from trainwright_viewer import offline_report

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="there is no Chromium or Chrome")]
expect.set_options(timeout=60_000)

MARKUP = "<img src=x onerror=console.error(1)></script><b>bold</b>"
MOCK_PROVIDER = "provider={type='mock', speed=100000}"


async def fill_home(lab):
    """Record a real run, a simulated run, and an episode in which the agent writes HTML wherever it can."""
    async with lab.engine("outer.type=repeater", "outer.steps=2") as engine:
        run = await engine.train()
    async with lab.engine("outer.type=repeater", "outer.steps=1", "budget.run_usd=9", MOCK_PROVIDER) as engine:
        simulated_run = await engine.train()
    agent = Script(
        tw.Turn(MARKUP),
        ("write_file", {"path": MARKUP, "content": MARKUP}),
        ("write_file", {"path": "notes.txt", "content": MARKUP}),
        edit("correct = 1.0", f"'{MARKUP}' = 1.0"),
        SUBMIT,
        edit(f"'{MARKUP}'", "correct"),
        edit("RUBRIC = [", f"progress.__name__ = {MARKUP!r}\nRUBRIC = [", "environment.py"),
        edit("progress = 0.0", ""),
        SUBMIT,
    )
    markup_episode = await lab.episode(agent)
    # An agent cannot create this file name and the stand-in model never gives this reply, so both are added here.
    Path(markup_episode.path, "workspace", "<img src=x onerror=console.error(2)>.txt").write_text("x")
    transcripts = Path(markup_episode.path, "hidden_eval.jsonl")
    text = transcripts.read_text()
    transcripts.unlink()
    transcripts.write_text(text.replace("answer(", MARKUP))
    return types.SimpleNamespace(home=lab.home, run=run, simulated_run=simulated_run, markup_episode=markup_episode)


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(1) as executor:
        folder = tmp_path_factory.mktemp("viewed")
        patch.chdir(folder)
        # A separate thread keeps this event loop apart from any loop in the test's own thread.
        return executor.submit(asyncio.run, fill_home(Lab(folder, patch, None))).result()


@pytest.fixture(scope="module")
def url(example):
    with running_viewer(example.home) as url:
        yield url


@pytest.fixture
def page():
    with browser_page() as page:
        yield page


def check_navigation_from_curve_to_transcript(page, example):
    point = page.get_by_role("img", name="Reward", exact=True).locator(".point").last
    expect(point).to_be_visible()
    box = point.bounding_box()
    centre = (box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    page.mouse.move(*centre)
    expect(page.locator(".hovertext")).to_contain_text(f"{example.run['steps'][1]['mean_reward']:.3f}")
    page.mouse.click(*centre)
    expect(page.locator("h1")).to_contain_text("Step 2 of")

    with tw.Archive(example.home) as archive:
        episodes = [archive.episode(id) for id in example.run["steps"][1]["episode_ids"]]
    best, other = sorted(episodes, key=lambda episode: -episode.reward)
    advantage = page.get_by_role("row").filter(has_text="advantage").get_by_role("cell").nth(1)
    assert float(advantage.inner_text()) == pytest.approx((best.reward - other.reward) / 2, abs=1e-3)
    expect(page.get_by_role("cell", name="steps", exact=True)).to_have_count(0)
    page.get_by_role("link", name=best.id[-8:]).focus()
    page.keyboard.press("Enter")

    badges = "cachedscripted" if best.cached else "scripted"
    expect(page.locator("h1")).to_have_text(best.id + badges)
    expect(page.get_by_role("row").filter(has_text="sum")).to_contain_text(f"= {best.reward:.3f}")
    expect(page.locator(".added").first).to_contain_text("learning_rate = 0.")
    expect(page.get_by_role("img", name="Inner training").locator(".scatterlayer .trace")).to_have_count(3)
    fixed = page.locator("section").filter(has_text=f"Training fixed {round(64 * best.uplift)} of 64")
    prompt = fixed.get_by_role("link").first.inner_text()
    fixed.get_by_role("link").first.click()

    expect(page.locator("section").filter(has_text="Before training: score 0")).to_contain_text("answer(-1)")
    page.reload()
    expect(page.locator("section").filter(has_text="After training: score 1")).to_contain_text(prompt)


def check_episode_filters_and_sorting(page, episode_count):
    page.get_by_role("link", name="Episodes", exact=True).click()
    expect(page.locator("tbody tr")).to_have_count(episode_count)
    page.get_by_role("link", name="reward").click()
    expect(page.get_by_role("link", name="reward ▼")).to_be_focused()
    rewards = list(map(float, page.locator("tbody td:nth-child(6)").all_inner_texts()))
    assert rewards == sorted(rewards, reverse=True)
    page.get_by_label("Status").select_option("completed")
    page.wait_for_url(re.compile("status=completed"))
    page.goto(page.url + "&min=0.99")
    expect(page.get_by_text("0 episodes, page 1 of 1")).to_be_visible()


def test_the_live_viewer_leads_from_a_runs_curve_to_a_transcript(page, url, example):
    page.goto(url)
    page.get_by_role("link", name=example.run["id"]).click()
    check_navigation_from_curve_to_transcript(page, example)
    check_episode_filters_and_sorting(page, 7)


def test_a_report_leads_from_a_runs_curve_to_a_transcript_offline(page, example):
    assert execute(["report", example.run["id"], "-o", "a report.html", "--home", str(example.home)]) == 0
    assert str(example.home) not in Path("a report.html").read_text()
    page.context.set_offline(True)
    page.goto(Path("a report.html").resolve().as_uri())
    check_navigation_from_curve_to_transcript(page, example)
    check_episode_filters_and_sorting(page, 4)


def test_a_report_counts_the_episodes_left_out_and_overwrites_only_a_report(example, monkeypatch):
    monkeypatch.setattr(offline_report, "MAX_EPISODE_BYTES", 1000)
    Path("mine.html").write_text("mine")
    with tw.Archive(example.home) as archive:
        assert [offline_report.write_report(archive, example.run["id"], None)[1] for _ in range(2)] == [3, 3]
        with pytest.raises(tw.TrainwrightError, match="is not a report"):
            offline_report.write_report(archive, "latest", Path("mine.html"))


@pytest.mark.parametrize("live", [True, False])
def test_markup_from_an_agent_or_model_is_shown_as_text(page, url, example, live):
    id = example.markup_episode.id
    execute(["report", id, "--home", str(example.home)])
    viewer_url = url if live else Path(f"{id}.html").resolve().as_uri()
    episode_url = f"{viewer_url}#/episode/{id}"
    page.goto(episode_url)
    expect(page.locator(".legendtext").last).to_have_text(MARKUP)
    for title in ("The agent's turns", "Changes to the workspace", "Submissions"):
        expect(page.locator("section").filter(has_text=title)).to_contain_text(MARKUP)
    expect(page.get_by_text("All of <img src=x")).to_be_visible()
    assert not page.locator("main img, main b").count()
    page.goto(f"{episode_url}/item/0")
    expect(page.locator("section").filter(has_text="After training")).to_contain_text(MARKUP)
    assert not page.locator("main img, main b").count()


def test_simulated_results_are_marked_and_the_chosen_theme_is_remembered(page, url, example):
    page.emulate_media(color_scheme="dark")
    page.goto(f"{url}#/run/{example.simulated_run['id']}")
    expect(page.locator("h1 .mark").first).to_have_text("simulated")
    page.get_by_label("Overlay").select_option(example.run["id"])
    expect(page.get_by_role("img", name="Reward", exact=True).locator(".point")).to_have_count(3)
    spending = page.get_by_role("img", name="Spending so far")
    spending.scroll_into_view_if_needed()
    expect(spending).to_contain_text("pod job (simulated)")
    expect(spending).to_contain_text("budget.run_usd")

    page.get_by_role("link", name="Fleet").click()
    expect(page.get_by_role("img", name="Latest pods of mock").locator(".point").first).to_be_attached()
    expect(page.locator("section").filter(has_text="by GPU").locator(".mark").first).to_have_text("simulated")
    expect(page.locator("body")).to_have_css("background-color", "rgb(18, 21, 26)")
    page.get_by_role("button", name="Light").press("Enter")
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", "rgb(246, 247, 249)")


def test_the_viewer_follows_a_live_run_and_neither_blocks_the_other(page, lab):
    def train(*arguments):
        return json.loads(lab.spawn("train", *arguments).communicate()[0])

    run = train("--outer", "repeater", "--provider", "simulator", "--steps", "1")
    with running_viewer(lab.home) as url:
        with contextlib.closing(sqlite3.connect(lab.home / "trainwright.db", isolation_level=None)) as writer:
            writer.execute("BEGIN IMMEDIATE")
            page.goto(f"{url}#/run/{run['id']}")
            page.get_by_role("link", name="Step 1").focus()
        with tw.Archive(lab.home) as reader:
            reader._db.execute("BEGIN")
            reader.episodes()
            assert len(train("--resume", "--steps", "2")["steps"]) == 2
        expect(page.get_by_role("link", name="Step 2")).to_be_attached()
        expect(page.get_by_role("link", name="Step 1")).to_be_focused()
        page.goto("about:blank")


def test_foreign_hosts_other_methods_and_paths_outside_the_home_are_refused(url, example, tmp_path):
    secret = tmp_path / "secret.txt"
    secret.write_text("not for the viewer")
    folder = Path(example.markup_episode.path)
    (folder / "workspace/link.txt").symlink_to(secret)
    (folder / "job.log").unlink()
    (folder / "job.log").symlink_to(secret)
    with httpx.Client(base_url=url, trust_env=False) as client:
        assert "not for the viewer" not in client.get(f"api/episode/{folder.name}").raise_for_status().text
        for host in ("example.com", "127.0.0.1.example.com", "localhost.example.com:80"):
            assert client.get("api/runs", headers={"Host": host}).status_code == 400
        assert client.post("api/runs").status_code == 405
        outside = os.path.relpath(secret, example.home).replace("/", "%2F")
        for path in (outside, f"api/episode/{outside}", f"api/{secret}", "trainwright.db", "api/run/none"):
            assert client.get(path).status_code == 404, path
        for query in ("sort=row", "min=nan", "page=x"):
            assert client.get(f"api/episodes?{query}").status_code == 400
