"""Chromium, on a home of real episodes: the engine, sandbox and runner, with the stand-in trainer."""

import asyncio
import contextlib
import json
import os
import re
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect

import trainwright as tw
from browsing import CHROMIUM, browser_page, viewing
from lab import Lab
from stand_ins import SUBMIT, Script, edit
from trainwright.cli.main import execute
from trainwright_viewer import offline

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="there is no Chromium or Chrome")]
expect.set_options(timeout=60_000)

MARKUP = "<img src=x onerror=console.error(1)></script><b>bold</b>"
MOCK = "provider={type='mock', speed=100000}"


async def fill(lab):
    async with lab.engine("outer.type=repeater", "outer.steps=2") as engine:
        run = await engine.train()
    async with lab.engine("outer.type=repeater", "outer.steps=1", "budget.run_usd=9", MOCK) as engine:
        simulated = await engine.train()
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
    hostile = await lab.episode(agent)
    # No agent can make such a name, and no stand-in gives such a reply.
    Path(hostile.path, "workspace", "<img src=x onerror=console.error(2)>.txt").write_text("x")
    text = (transcripts := Path(hostile.path, "hidden_eval.jsonl")).read_text()
    transcripts.unlink()
    transcripts.write_text(text.replace("answer(", MARKUP))
    return {"home": lab.home, "run": run, "simulated": simulated, "hostile": hostile}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(1) as apart:
        patch.chdir(folder := tmp_path_factory.mktemp("viewed"))
        return apart.submit(asyncio.run, fill(Lab(folder, patch, None))).result()


@pytest.fixture(scope="module")
def url(made):
    with viewing(made["home"]) as url:
        yield url


@pytest.fixture
def page():
    with browser_page() as page:
        yield page


def from_the_curve_to_a_transcript(page, made):
    point = page.get_by_role("img", name="Reward", exact=True).locator(".point").last
    expect(point).to_be_visible()
    box = point.bounding_box()
    page.mouse.move(*(at := (box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)))
    expect(page.locator(".hovertext")).to_contain_text(f"{made['run']['steps'][1]['mean_reward']:.3f}")
    page.mouse.click(*at)
    expect(page.locator("h1")).to_contain_text("Step 2 of")

    with tw.Archive(made["home"]) as archive:
        best, other = sorted(map(archive.episode, made["run"]["steps"][1]["episode_ids"]), key=lambda e: -e.reward)
    advantage = page.get_by_role("row").filter(has_text="advantage").get_by_role("cell").nth(1)
    assert float(advantage.inner_text()) == pytest.approx((best.reward - other.reward) / 2, abs=1e-3)
    expect(page.get_by_role("cell", name="steps", exact=True)).to_have_count(0)
    page.get_by_role("link", name=best.id[-8:]).focus()
    page.keyboard.press("Enter")

    expect(page.locator("h1")).to_have_text(f"{best.id}{'cached' * best.cached}scripted")
    expect(page.get_by_role("row").filter(has_text="sum")).to_contain_text(f"= {best.reward:.3f}")
    expect(page.locator(".added").first).to_contain_text("learning_rate = 0.")
    expect(page.get_by_role("img", name="Inner training").locator(".scatterlayer .trace")).to_have_count(3)
    fixed = page.locator("section").filter(has_text=f"Training fixed {round(64 * best.uplift)} of 64")
    prompt = fixed.get_by_role("link").first.inner_text()
    fixed.get_by_role("link").first.click()

    expect(page.locator("section").filter(has_text="Before training: score 0")).to_contain_text("answer(-1)")
    page.reload()
    expect(page.locator("section").filter(has_text="After training: score 1")).to_contain_text(prompt)


def filters_and_sorts(page, count):
    page.get_by_role("link", name="Episodes", exact=True).click()
    expect(page.locator("tbody tr")).to_have_count(count)
    page.get_by_role("link", name="reward").click()
    expect(page.get_by_role("link", name="reward ▼")).to_be_focused()
    rewards = list(map(float, page.locator("tbody td:nth-child(6)").all_inner_texts()))
    assert rewards == sorted(rewards, reverse=True)
    page.get_by_label("Status").select_option("completed")
    page.wait_for_url(re.compile("status=completed"))
    page.goto(page.url + "&min=0.99")
    expect(page.get_by_text("0 episodes, page 1 of 1")).to_be_visible()


def test_from_the_runs_curve_to_one_transcript(page, url, made):
    page.goto(url)
    page.get_by_role("link", name=made["run"]["id"]).click()
    from_the_curve_to_a_transcript(page, made)
    filters_and_sorts(page, 7)


def test_a_report_does_the_same_with_no_network(page, made):
    assert execute(["report", made["run"]["id"], "-o", "a report.html", "--home", str(made["home"])]) == 0
    assert str(made["home"]) not in Path("a report.html").read_text()
    page.context.set_offline(True)
    page.goto(Path("a report.html").resolve().as_uri())
    from_the_curve_to_a_transcript(page, made)
    filters_and_sorts(page, 4)


def test_a_report_says_what_it_has_no_room_for_and_replaces_only_a_report(made, monkeypatch):
    monkeypatch.setattr(offline, "MOST_BYTES", 1000)
    Path("mine.html").write_text("mine")
    with tw.Archive(made["home"]) as archive:
        assert [offline.write_report(archive, made["run"]["id"], None)[1] for _ in range(2)] == [3, 3]
        with pytest.raises(tw.TrainwrightError, match="is not a report"):
            offline.write_report(archive, "latest", Path("mine.html"))


@pytest.mark.parametrize("live", [True, False])
def test_markup_stays_text(page, url, made, live):
    id = made["hostile"].id
    execute(["report", id, "--home", str(made["home"])])
    page.goto(base := f"{url}#/episode/{id}" if live else Path(f"{id}.html").resolve().as_uri() + f"#/episode/{id}")
    expect(page.locator(".legendtext").last).to_have_text(MARKUP)
    for title in ("The agent's turns", "Changes to the workspace", "Probes"):
        expect(page.locator("section").filter(has_text=title)).to_contain_text(MARKUP)
    expect(page.get_by_text("All of <img src=x")).to_be_visible()
    assert not page.locator("main img, main b").count()
    page.goto(f"{base}/item/0")
    expect(page.locator("section").filter(has_text="After training")).to_contain_text(MARKUP)
    assert not page.locator("main img, main b").count()


def test_simulated_runs_are_marked_in_an_overlay_and_in_the_fleet_in_either_theme(page, url, made):
    page.emulate_media(color_scheme="dark")
    page.goto(f"{url}#/run/{made['simulated']['id']}")
    expect(page.locator("h1 .mark").first).to_have_text("simulated")
    page.get_by_label("Overlay").select_option(made["run"]["id"])
    expect(page.get_by_role("img", name="Reward", exact=True).locator(".point")).to_have_count(3)
    (spending := page.get_by_role("img", name="Spending so far")).scroll_into_view_if_needed()
    expect(spending).to_contain_text("pod job (simulated)")
    expect(spending).to_contain_text("budget.run_usd")

    page.get_by_role("link", name="Fleet").click()
    expect(page.get_by_role("img", name="Latest pods of mock").locator(".point").first).to_be_attached()
    expect(page.locator("section").filter(has_text="by GPU").locator(".mark").first).to_have_text("simulated")
    expect(page.locator("body")).to_have_css("background-color", "rgb(18, 21, 26)")
    page.get_by_role("button", name="Light").press("Enter")
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", "rgb(246, 247, 249)")


def test_it_follows_a_live_run_and_neither_waits_for_the_other(page, lab):
    def train(*arguments):
        return json.loads(lab.spawn("train", *arguments).communicate()[0])

    run = train("--outer", "repeater", "--provider", "simulator", "--steps", "1")
    with viewing(lab.home) as url:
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


def test_foreign_hosts_other_methods_and_paths_outside_the_home_are_refused(url, made, tmp_path):
    (secret := tmp_path / "secret.txt").write_text("not for the viewer")
    folder = Path(made["hostile"].path)
    (folder / "workspace/link.txt").symlink_to(secret)
    (folder / "job.log").unlink()
    (folder / "job.log").symlink_to(secret)
    with httpx.Client(base_url=url, trust_env=False) as client:
        assert "not for the viewer" not in client.get(f"api/episode/{folder.name}").raise_for_status().text
        for host in ("example.com", "127.0.0.1.example.com", "localhost.example.com:80"):
            assert client.get("api/runs", headers={"Host": host}).status_code == 400
        assert client.post("api/runs").status_code == 405
        outside = os.path.relpath(secret, made["home"]).replace("/", "%2F")
        for path in (outside, f"api/episode/{outside}", f"api/{secret}", "trainwright.db", "api/run/none"):
            assert client.get(path).status_code == 404, path
        for query in ("sort=row", "min=nan", "page=x"):
            assert client.get(f"api/episodes?{query}").status_code == 400
