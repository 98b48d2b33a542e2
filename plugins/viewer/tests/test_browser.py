"""Tests the viewer in Chromium, on episodes from the real engine, sandbox and runner with a stand-in trainer."""

import asyncio
import os
import re
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect

import trainwright as tw
from browsing import CHROMIUM, card, check_back_from_a_transcript, fact, running_viewer
from lab import Lab
from stand_ins import SUBMIT, Script, edit
from trainwright.cli.main import execute
from trainwright_viewer import offline_report

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="there is no Chromium or Chrome")]

MARKUP = "<img src=x onerror=console.error(1)></script><b>bold</b>"
MOCK_PROVIDER = "provider={type='mock', speed=100000}"


async def fill_home(lab):
    """Record a real run, a simulated run, and an episode in which the agent writes HTML wherever it can."""
    async with lab.engine("outer.type=repeater", "outer.steps=2") as engine:
        run = await engine.train()
    async with lab.engine("outer.type=repeater", "outer.steps=1", "budget.run_usd=5", MOCK_PROVIDER) as engine:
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
    async with lab.engine() as engine:
        engine.home.episodes.save(markup_episode.model_copy(update={"hidden_items_exposed": True}))
    # An agent cannot create this file name and the stand-in model never gives this reply, so both are added here.
    Path(markup_episode.path, "workspace", "<img src=x onerror=console.error(2)>.txt").write_text("x")
    transcripts = Path(markup_episode.path, "hidden_eval.jsonl")
    text = transcripts.read_text()
    transcripts.unlink()
    transcripts.write_text(text.replace("answer(", MARKUP).replace('"answer": "', f'"answer": "{MARKUP}'))
    return types.SimpleNamespace(home=lab.home, run=run, simulated_run=simulated_run, markup_episode=markup_episode)


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(1) as executor:
        folder = tmp_path_factory.mktemp("viewed")
        patch.chdir(folder)
        patch.setenv("STAND_IN_WARM", "1")  # One runner process then serves many jobs.
        # A separate thread keeps this event loop apart from any loop in the test's own thread.
        return executor.submit(asyncio.run, fill_home(Lab(folder, patch, None))).result()


@pytest.fixture(scope="module")
def url(example):
    with running_viewer(example.home) as url:
        yield url


@pytest.fixture(scope="module")
def report_url(example):
    """Write the real run's report, and return its URL."""
    path = example.home.parent / "a report.html"
    assert execute(["report", example.run["id"], "-o", str(path), "--home", str(example.home)]) == 0
    assert str(example.home) not in path.read_text()
    return path.as_uri()


@pytest.fixture(scope="module", params=["url", "report_url"])
def either_url(request):
    """Run a test on the live viewer, and again on the report."""
    return request.getfixturevalue(request.param)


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


def test_a_report_leads_from_a_runs_curve_to_a_transcript_offline(page, report_url, example):
    page.context.set_offline(True)
    page.goto(report_url)
    check_navigation_from_curve_to_transcript(page, example)
    check_episode_filters_and_sorting(page, 4)


def test_previous_and_next_follow_the_filter_and_the_replies_stand_side_by_side(page, either_url, example):
    with tw.Archive(example.home) as archive:
        episode = archive.episode(example.run["steps"][0]["episode_ids"][0])
    trained = tw.read_answers(Path(episode.path), "hidden")
    untrained = tw.read_answers(example.home / "jobs" / episode.baselines[0].key, "hidden")
    wrong = [index for index, answer in enumerate(trained) if answer.score < 1]
    fixed = next(index for index, answer in enumerate(trained) if answer.score > untrained[index].score)

    page.goto(f"{either_url}#/episode/{episode.id}")
    page.get_by_role("link", name=f"{len(wrong)} wrong hidden answers").click()
    expect(page.locator(".comparison a")).to_have_text([f"Item {index}" for index in wrong])
    page.locator(".comparison a").first.click()
    expect(page.get_by_text(f"1 of {len(wrong)}", exact=True)).to_be_visible()
    expect(page.get_by_role("link", name="Previous")).to_have_count(0)
    page.get_by_role("link", name="Next").click()
    expect(page.locator("h1")).to_contain_text(f"Item {wrong[1]} of")
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_contain_text(f"Item {wrong[2]} of")
    page.get_by_label("Show").select_option("")
    expect(page.get_by_text(f"{wrong[2] + 1} of 64", exact=True)).to_be_visible()
    page.get_by_role("link", name="Previous").click()
    expect(page.locator("h1")).to_contain_text(f"Item {wrong[2] - 1} of")

    page.goto(f"{either_url}#/episode/{episode.id}/items?show=fixed")
    replies = page.locator(".comparison").filter(has_text=trained[fixed].item["prompt"]).locator(".reply")
    expect(replies).to_have_text(
        [f"untrained, score 0{untrained[fixed].answer}", f"trained, score 1{trained[fixed].answer}"]
    )
    for width in (1360, 390):
        page.set_viewport_size({"width": width, "height": 900})
        left, right = (reply.bounding_box() for reply in replies.all())
        assert left["y"] == right["y"] and left["x"] + left["width"] < right["x"]


def test_a_run_links_to_what_its_agent_chose(page, either_url, example):
    with tw.Archive(example.home) as archive:
        first, second = archive.choices(example.run["id"])
    page.goto(f"{either_url}#/run/{example.run['id']}")
    page.get_by_role("link", name="What the agent chose").click()
    rows = card(page, "grpo, weak").locator("tbody tr")
    expect(rows.locator("td:nth-child(1)")).to_have_text(["1 to 1", "2 to 2"])
    expect(rows.locator("td:nth-child(2)")).to_have_text([f"{row['mean_reward']:.3f}" for row in (first, second)])
    expect(rows.locator("td:nth-child(3)")).to_have_text(["grpo 100%"] * 2)


def test_a_long_list_of_tasks_is_folded_away(page, url, example):
    def with_five_tasks(route):
        data = route.fetch().json()
        data["run"]["tasks"] = "one, two, three, four, five"
        route.fulfill(json=data)

    page.route(re.compile(rf"/run/{example.run['id']}(\?.*)?$"), with_five_tasks)
    page.goto(f"{url}#/run/{example.run['id']}")
    expect(page.get_by_text("four, five")).to_be_hidden()
    fact(page, "tasks").get_by_text("5 tasks").click()
    expect(page.get_by_text("four, five")).to_be_visible()
    page.unroute_all(behavior="ignoreErrors")


def test_back_returns_to_the_same_place_in_a_report(page, report_url, example):
    page.goto(f"{report_url}#/episode/{example.run['steps'][0]['episode_ids'][0]}")
    check_back_from_a_transcript(page)


def test_a_wrong_id_or_parameter_is_explained_and_a_page_past_the_end_is_the_last(page, either_url, example):
    run, episode = example.run["id"], example.run["steps"][0]["episode_ids"][0]
    messages = {
        "run/nope": "'nope'",
        "nothing": "no such page",
        "episode/nope": "'nope'",
        f"run/{run}/step/9": "no step 9|not in the report",
        "episodes?run=nope": "'nope'",
        f"episode/{episode}/item/64": "no transcript of item 64|not in the report",
        "episodes?sort=nope": "cannot be sorted by 'nope'",
        f"improve/{episode}": "no result of improve|not in the report",
        "episodes?min=low": "min must be a number",
        "episodes?page=1.5": "page must be a whole number",
        f"episode/{episode}/items?show=nope": "show must be one of wrong",
    }
    for address, message in messages.items():
        page.goto(f"{either_url}#/{address}")
        expect(page.locator(".notice")).to_contain_text(re.compile(message, re.IGNORECASE))
        expect(page.locator("h1")).to_have_text("Not found")

    page.goto(f"{either_url}#/run/{run}?with=nope")
    expect(page.locator("h1")).to_contain_text(run)
    expect(page.locator(".notice")).to_contain_text("The run to overlay was not found")
    for number in (99, -1):
        page.goto(f"{either_url}#/episodes?run={run}&page={number}")
        expect(page.get_by_text("4 episodes, page 1 of 1")).to_be_visible()
        expect(page.locator("tbody tr")).to_have_count(4)
        page.goto(f"{either_url}#/episode/{episode}/items?page={number}")
        expect(page.locator(".comparison")).to_have_count(14 if number == 99 else 50)


def test_a_report_resolves_latest_and_short_ids(page, report_url, example):
    run, episode = example.run["id"], example.run["steps"][0]["episode_ids"][0]
    headings = {
        "episodes?run=latest": f"Episodes of {run}",
        "run/latest/step/1": f"Step 1 of {run}",
        f"episodes?run={run[-8:]}": f"Episodes of {run}",
        f"episode/{episode[-8:]}/item/3": f"Item 3 of {episode}",
    }
    for address, heading in headings.items():
        page.goto(f"{report_url}#/{address}")
        expect(page.locator("h1")).to_contain_text(heading)
    page.goto(f"{report_url}#/run/latest")
    expect(fact(page, "state")).to_have_text("finished")
    expect(card(page, "Simulated spending")).to_have_count(0)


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
    expect(page.locator(".reply").last).to_contain_text(MARKUP)
    assert not page.locator("main img, main b").count()
    page.get_by_role("link", name="List these items").click()
    expect(page.locator("h1")).to_contain_text("Replies in")
    expect(page.locator(".reply").last).to_contain_text(MARKUP)
    assert not page.locator("main img, main b").count()


def test_simulated_results_are_marked_and_the_chosen_theme_is_remembered(page, url, example):
    page.emulate_media(color_scheme="dark")
    page.goto(f"{url}#/run/{example.simulated_run['id']}")
    expect(page.locator("h1 .mark").first).to_have_text("simulated")
    page.get_by_label("Overlay").select_option(example.run["id"])
    expect(page.get_by_role("img", name="Reward", exact=True).locator(".point")).to_have_count(3)
    spending = page.get_by_role("img", name="Simulated spending")
    spending.scroll_into_view_if_needed()
    expect(spending).to_contain_text("pod job")
    expect(card(page, "Simulated spending")).to_contain_text("of its $5.00 cap (budget.run_usd)")

    page.get_by_role("link", name="Fleet").click()
    expect(page.get_by_role("img", name="Latest pods of mock").locator(".point").first).to_be_attached()
    expect(page.locator("section").filter(has_text="by GPU").locator(".mark").first).to_have_text("simulated")
    expect(page.locator("body")).to_have_css("background-color", "rgb(18, 21, 26)")
    page.get_by_role("button", name="Light").press("Enter")
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", "rgb(246, 247, 249)")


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
        for query in ("sort=row", "min=nan", "page=x", "page=1.5", "page=inf"):
            assert client.get(f"api/episodes?{query}").status_code == 400


def test_an_episode_whose_hidden_items_were_exposed_says_so(page, url, example):
    page.goto(f"{url}#/episode/{example.markup_episode.id}")
    expect(page.get_by_text("The hidden items were within the agent's reach")).to_be_visible()
