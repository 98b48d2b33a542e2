"""Tests the viewer in Chromium while another process trains in its home. See `asynchronous_run.py`."""

import contextlib
import json
import re
import shlex
import signal
import sqlite3
from pathlib import Path

import pytest
from playwright.sync_api import expect

import trainwright as tw
from browsing import CHROMIUM, card, check_back_from_a_transcript, fact, refresh, running_viewer
from lab import Lab, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="there is no Chromium or Chrome")]

RANGES = "chart => [chart.layout.xaxis.range, chart.layout.yaxis.range]"


class LiveRun:
    """A run in another process, which takes a step only when it is told to."""

    def __init__(self, lab):
        self.lab = lab
        self.start()
        wait_until(lambda: self.is_alive() and tw.Home.exists(lab.home) and self.read("runs"))
        self.id = self.read("runs")[0]["id"]

    def start(self, *run_to_resume):
        with contextlib.chdir(self.lab.folder):
            self.process = self.lab.spawn_python(Path(__file__).with_name("asynchronous_run.py"), *run_to_resume)

    def is_alive(self):
        assert self.process.poll() is None, self.process.communicate()[1]
        return True

    def read(self, table, *arguments, **filters):
        with tw.Archive(self.lab.home) as archive:
            return getattr(archive, table)(*arguments, **filters)

    def signal(self, name):
        (self.lab.signals / name).touch()

    def step(self):
        """Let the run take a step, wait until it has finished the group that it then began, and return the step."""
        number = self.read("run", self.id)["steps"] + 1
        self.signal(f"step-{number}")

        def is_waiting_again():
            next_group = [row for row in self.read("episodes", status="completed") if row["seed"] == number + 1]
            return self.is_alive() and len(next_group) >= 2 and not self.read("pods")

        wait_until(is_waiting_again)
        return number

    def dollars(self, **whose):
        """Return the real and the simulated dollars of a run or an episode, as the viewer writes them."""
        costs = self.read("costs", **whose)
        sums = (sum(row["usd"] for row in costs if row["simulated"] == simulated) for simulated in (False, True))
        return [f"${usd:.4f}" if usd < 0.1 else f"${usd:.2f}" for usd in sums]

    def set_cap(self, usd):
        """Change the cap in the run's stored settings, as resuming it with another cap would."""
        with self.connect() as database:
            database.execute("UPDATE runs SET settings = json_set(settings, '$.budget.run_usd', ?)", (usd,))

    def connect(self, name="trainwright.db"):
        return contextlib.closing(sqlite3.connect(self.lab.home / name, isolation_level=None, timeout=60))


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    with (
        pytest.MonkeyPatch.context() as patch,
        contextlib.closing(Lab(tmp_path_factory.mktemp("a b"), patch, None)) as lab,
    ):
        patch.setenv("STAND_IN_WARM", "1")
        run = LiveRun(lab)
        with contextlib.chdir(lab.folder):  # The mock provider writes no transcripts, so one episode is a real one.
            real_episode = lab.spawn("run")
        with running_viewer(lab.home) as run.url:
            run.step()
            run.real_episode = json.loads(real_episode.communicate()[0])["id"]
            yield run


def finish_a_refresh(page):
    """Run a refresh to its end, for a test that expects it to change nothing."""
    page.evaluate("showPage({ isRefresh: true })")


def zoom(page, chart):
    """Drag across the middle of a chart, and return the ranges of its axes."""
    chart.scroll_into_view_if_needed()
    box = chart.locator(".nsewdrag").bounding_box()
    page.mouse.move(box["x"] + 0.2 * box["width"], box["y"] + 0.2 * box["height"])
    page.mouse.down()
    page.mouse.move(box["x"] + 0.8 * box["width"], box["y"] + 0.8 * box["height"], steps=3)
    page.mouse.up()
    expect(chart.locator("..").get_by_role("button", name="Reset zoom")).to_be_visible()
    return chart.evaluate(RANGES)


def wait_for_points(page, chart, count):
    """Wait until a chart has been drawn with a trace of `count` points."""
    chart.scroll_into_view_if_needed()
    drawn = "([chart, count]) => chart.data?.some(trace => trace.name && trace.x.length === count)"
    page.wait_for_function(drawn, arg=[chart.element_handle(), count])


def test_charts_keep_their_zoom_and_hidden_lines_when_a_step_ends(page, live):
    page.goto(f"{live.url}#/run/{live.id}")
    charts = [page.get_by_role("img", name=name, exact=True) for name in ("Reward", "Real spending")]
    ranges = [zoom(page, chart) for chart in charts]
    score = page.get_by_role("img", name="Simulated score")
    score.locator(".legendtoggle").last.click()
    expect(score.locator(".point")).to_have_count(live.read("run", live.id)["steps"])

    step = live.step()
    refresh(page)
    for chart, zoomed in zip(charts, ranges, strict=True):
        wait_for_points(page, chart, step)
        assert chart.evaluate(RANGES) == zoomed
    wait_for_points(page, score, step)
    expect(score.locator(".point")).to_have_count(step)

    page.get_by_role("button", name="Reset zoom").first.click()
    expect(page.get_by_role("button", name="Reset zoom")).to_have_count(1)
    assert charts[0].evaluate(RANGES)[0] == [0.6, step + 0.4]
    charts[1].dblclick()
    expect(page.get_by_role("button", name="Reset zoom")).to_have_count(0)


def test_the_fleets_timeline_keeps_its_zoom_when_more_pods_have_worked(page, live):
    page.goto(f"{live.url}#/fleet")
    chart = page.get_by_role("img", name="Latest pods of mock")
    minutes, _ = zoom(page, chart)
    live.step()
    refresh(page)
    wait_for_points(page, chart, sum(span["state"] == "job" for span in live.read("pod_spans")))
    assert chart.evaluate(RANGES)[0] == minutes
    page.get_by_role("button", name="Reset zoom").click()


def test_the_sections_of_a_running_episode_stay_as_the_user_left_them(page, live):
    (straggler,) = (row["id"] for row in live.read("episodes", run=live.id) if row["seed"] == 0)
    page.goto(f"{live.url}#/episode/{straggler}")
    expect(card(page, "Reward")).to_contain_text("has not ended")
    page.locator("summary", has_text="The notes in z.txt").click()
    page.get_by_text("All of job.toml").click()
    diff = page.locator("pre.scroll", has_text="The notes in z.txt")
    diff.evaluate("pane => pane.scrollTo(0, 200)")

    live.signal("straggler")
    wait_until(lambda: live.read("episode", straggler).status == "completed" and not live.read("pods"))
    refresh(page)
    expect(fact(page, "status")).to_have_text("completed")
    expect(page.get_by_text("All of a.txt")).to_be_visible()
    expect(page.locator("details[open] > summary")).to_have_text([re.compile("The notes in z.txt"), "All of job.toml"])
    expect(page.get_by_text("All of job.toml")).to_be_focused()
    assert diff.evaluate("pane => pane.scrollTop") == 200


def test_the_header_says_when_updates_are_paused_and_they_resume_afterwards(page, live):
    page.goto(f"{live.url}#/episodes")
    status, rows = page.get_by_role("status"), page.locator("tbody tr")
    expect(status).to_have_text("following")
    for label in ("Status", "Reward from"):
        page.get_by_label(label).focus()
        expect(status).to_have_text("updates are paused while a field has the focus")
        page.locator("h1").click()
        expect(status).to_have_text("following")
    page.get_by_label("Family").focus()
    page.get_by_label("Family").select_option("calc_chain")
    expect(status).to_have_text("following")

    page.locator("h1").select_text()
    expect(status).to_have_text("updates are paused while text is selected")
    count = rows.count()
    live.step()
    finish_a_refresh(page)
    assert (rows.count(), page.evaluate("getSelection().toString().trim()")) == (count, "Episodes")
    page.evaluate("getSelection().removeAllRanges()")
    expect(rows).to_have_count(count + 2)
    expect(status).to_have_text("following")


def test_a_typed_bound_applies_even_if_tab_or_a_click_follows_before_the_server_answers(page, live):
    page.goto(f"{live.url}#/episodes")
    lowest, highest = page.get_by_label("Reward from"), page.get_by_label("to", exact=True)
    rewards = sorted({row["reward"] for row in live.read("episodes", status="completed")})
    bound = f"{(rewards[0] + rewards[-1]) / 2:.4f}"
    lowest.click()
    held_requests = []
    page.route("**/api/episodes*", lambda route: held_requests.append(route))
    page.keyboard.type(bound)
    page.keyboard.press("Tab")
    page.keyboard.type("0.99")
    page.get_by_role("link", name="reward").click()
    page.unroute_all()  # The requests that were held now reach the server.

    expect(page.get_by_role("link", name="reward ▼")).to_be_visible()
    assert held_requests and page.url.endswith(f"min={bound}&max=0.99&sort=-reward")
    assert (lowest.input_value(), highest.input_value()) == (bound, "0.99")
    matches = live.read("episodes", min_reward=float(bound), sort="-reward")
    expect(page.locator("tbody td:first-child")).to_have_text([row["id"] for row in matches])

    # Here the page is redrawn after each keystroke, even while the number is incomplete.
    lowest.clear()
    for key in "-0.05":
        with page.expect_response("**/api/episodes*"):
            page.keyboard.type(key)
    expect(page.locator("tbody tr")).to_have_count(len(live.read("episodes", status="completed")))
    assert lowest.input_value() == "-0.05"


def test_real_and_simulated_dollars_are_apart_and_a_distant_cap_does_not_flatten_them(page, live):
    page.goto(f"{live.url}#/run/{live.id}")
    for kind, usd in zip(("real", "simulated"), live.dollars(run=live.id), strict=True):
        expect(fact(page, f"{kind} cost")).to_have_text(usd)
        spending = card(page, f"{kind} spending")
        expect(spending).to_contain_text(f"This run has spent {usd} of its $5000.00 cap")
        spending.scroll_into_view_if_needed()
        expect(spending.locator(".legendtext")).to_contain_text(["agent" if kind == "real" else "pod job"])
        assert ("agent" in spending.locator(".legend").text_content()) == (kind == "real")
        _, (_, top) = spending.locator(".chart").evaluate(RANGES)
        assert top == pytest.approx(float(usd[1:]), rel=0.2)

    # Under a cap that is twice the real spending, the chart draws the cap.
    real_usd = float(live.dollars(run=live.id)[0][1:])
    live.set_cap(2 * real_usd)
    refresh(page)
    expect(card(page, "Real spending").locator(".legendtext")).to_have_text(["agent", "budget.run_usd"])
    live.set_cap(5000)

    episode = live.read("steps", live.id)[0]["episode_ids"][0]
    real, simulated = live.dollars(episode=episode)
    page.goto(f"{live.url}#/episode/{episode}")
    expect(fact(page, "real cost")).to_have_text("$0.0200")
    expect(fact(page, "simulated cost")).to_have_text(simulated)
    assert simulated not in (real, "$0.0000")


def test_a_simulated_episode_says_only_that_nothing_was_trained(page, live):
    page.goto(f"{live.url}#/episode/{live.read('steps', live.id)[0]['episode_ids'][0]}")
    expect(page.locator(".notice")).to_contain_text("Nothing was trained")
    expect(page.locator("main")).not_to_contain_text(re.compile("Training (took|fixed|broke)|also trained on"))


def test_latest_and_short_ids_resolve_and_a_wrong_id_is_not_a_lost_connection(page, live):
    for name in ("latest", live.id[-8:]):
        page.goto(f"{live.url}#/episodes?run={name}")
        expect(page.locator("h1")).to_have_text(f"Episodes of {live.id}")
        expect(page.locator("tbody tr")).to_have_count(len(live.read("episodes", run=live.id)))
        page.goto(f"{live.url}#/run/{name}/step/1")
        expect(page.locator("h1")).to_contain_text(f"Step 1 of {live.id}")

    page.goto(f"{live.url}#/run/latest?with=nope")
    expect(page.get_by_text("The run to overlay was not found")).to_be_visible()
    expect(fact(page, "state")).to_have_text("running")
    page.goto(f"{live.url}#/episodes?page=99")
    expect(page.locator("tbody tr")).to_have_count(len(live.read("episodes")))

    step = live.read("run", live.id)["steps"] + 1
    page.goto(f"{live.url}#/run/latest/step/{step}")
    expect(page.locator("h1")).to_have_text("Not found")
    finish_a_refresh(page)
    expect(page.get_by_role("status")).to_have_text("following")

    # The step appears once it exists. Its episodes began during the step before, and link to this one all the same.
    live.step()
    refresh(page)
    expect(card(page, "Group 1")).to_contain_text("Staleness 1.")
    episode = live.read("episode", live.read("steps", live.id)[-1]["episode_ids"][0])
    assert episode.step == step - 1
    page.get_by_role("link", name=episode.id[-8:]).click()
    expect(fact(page, "run")).to_have_text(f"{live.id}, step {step}")


def test_back_from_a_transcript_returns_to_the_same_place_with_the_same_sections_open(page, live):
    page.goto(f"{live.url}#/episode/{live.real_episode}")
    check_back_from_a_transcript(page, meanwhile=live.step)


def test_a_failed_refresh_keeps_the_page_and_says_so(page, live):
    page.goto(f"{live.url}#/run/{live.id}")
    expect(fact(page, "state")).to_have_text("running")
    # A request that really failed would log an error, which fails any test.
    page.evaluate("() => { window.realFetch = fetch; window.fetch = () => Promise.reject(new TypeError()) }")
    refresh(page)
    expect(page.get_by_role("status")).to_contain_text("no connection")
    expect(page.locator("h1")).to_contain_text(live.id)
    page.evaluate("() => { window.fetch = realFetch }")
    refresh(page)
    expect(page.get_by_role("status")).to_have_text("following")


def test_the_page_refreshes_by_itself_and_neither_it_nor_the_run_blocks_the_other(page, live):
    with live.connect() as writer:
        writer.execute("BEGIN IMMEDIATE")
        page.goto(f"{live.url}#/run/{live.id}")
        page.get_by_role("link", name="Step 1", exact=True).focus()
    with tw.Archive(live.lab.home) as reader:
        reader._db.execute("BEGIN")
        reader.episodes()
        step = live.step()
    expect(page.get_by_role("link", name=f"Step {step}")).to_be_attached()
    expect(page.get_by_role("link", name="Step 1", exact=True)).to_be_focused()


def test_a_killed_run_shows_as_stopped_and_its_timeline_is_readable_after_it_is_resumed(page, live):
    page.goto(f"{live.url}#/run/{live.id}")
    expect(fact(page, "state")).to_have_text("running")
    live.signal("kill")
    assert live.process.wait(120) == -signal.SIGKILL
    refresh(page)
    expect(fact(page, "state")).to_have_text("stopped")
    command = ["trainwright", "train", "--resume", live.id, "--home", str(live.lab.home)]
    assert shlex.split(page.locator(".notice code").inner_text()) == command

    with live.connect() as database:  # The leases of the killed process would lapse within ten seconds.
        database.executescript("UPDATE workers SET lease = 0; UPDATE jobs SET lease = 0; UPDATE waiters SET lease = 0")
    page.get_by_role("link", name="Fleet").click()
    expect(card(page, "Pods: 0 in use, 1 left behind")).to_contain_text("last seen: job")
    expect(card(page, "left behind").locator("code")).to_contain_text("trainwright pods down")
    expect(card(page, "Queue")).to_contain_text("No process is serving the jobs for mock")

    with live.connect("providers/mock/cloud.db") as cloud:  # The run is resumed a month later, by the mock's clock.
        cloud.execute("UPDATE clock SET simulated = simulated + 30 * 86400")
    live.start(live.id)
    live.step()
    refresh(page)
    expect(card(page, "Pods now: 0")).to_be_visible()
    spans, chart = live.read("pod_spans"), page.get_by_role("img", name="Latest pods of mock")
    jobs = [span for span in spans if span["state"] == "job"]
    assert jobs[-1]["ended"] - jobs[-1]["began"] < 0.001 * (spans[-1]["ended"] - spans[0]["began"])
    wait_for_points(page, chart, len(jobs))
    last_job = chart.locator(".trace.bars").nth(1).locator(".point").last
    assert last_job.bounding_box()["width"] > 0.01 * chart.bounding_box()["width"]
    expect(card(page, "Latest pods")).to_contain_text("breaks in the time axis")


def test_view_waits_in_a_new_home_and_says_how_to_start(page, lab):
    server = lab.spawn_python("-m", "trainwright", "view", "--port", "0")
    url = re.search(r"http://\S+", server.stdout.readline())[0]
    assert server.stdout.readline().endswith("in another terminal: trainwright run\n")
    page.goto(url)
    expect(card(page, "Waiting for the first run").locator("code").first).to_have_text("trainwright run")
    assert not lab.home.exists()
    assert lab.spawn("run", "--provider", "simulator").wait(120) == 0
    refresh(page)
    expect(card(page, "Latest episodes").locator("tbody tr")).to_have_count(1)
    expect(card(page, "Waiting")).to_have_count(0)
    page.goto("about:blank")
