"""Tests how the viewer and `show` present a job with stages and thousands of steps."""

import json
import math
from pathlib import Path

import pytest
from playwright.sync_api import expect

import trainwright as tw
from browsing import CHROMIUM, browser_page, card, running_viewer
from stand_ins import SUBMIT, Script
from trainwright_viewer.stages import MAX_CURVE_POINTS, stage_curves

SFT = tw.StoredStage(method="sft", steps=5000, batch_size=16, learning_rate=1e-3, max_seconds=600)
GRPO = tw.StoredStage(method="grpo", steps=12, batch_size=32, learning_rate=1e-5, kl_penalty=0.02, rubric={"right": 1})
EARLIER = [{"role": "user", "content": "Hello <b>there</b>"}, {"role": "assistant", "content": "How can I help?"}]


def staged_metrics():
    """Return the metrics of a job whose supervised stage ran out of time at step 3000. GRPO records a loss too."""
    lines = []
    for step in range(1, 3001):
        loss = 0.1 + 3 * math.exp(-step / 300)
        lines.append({"step": step, "stage": 1, "method": "sft", "loss": loss, "reward": math.exp(-loss), "rubric": {}})
    for step in range(1, 13):
        reward = 0.5 + step / 100
        lines.append({"step": 5000 + step, "stage": 2, "loss": -7, "reward": reward, "rubric": {"right": reward / 2}})
    return lines


def rewrite(path, rows):
    path.unlink()
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture
async def staged(lab):
    """Run an episode, and then give it two stages, and transcripts with earlier turns and no system message."""
    async with lab.engine() as engine:
        episode = await engine.run_episode(engine.task(), Script(SUBMIT), 0)
        episode = episode.model_copy(update={"settings": episode.settings.with_stages([SFT, GRPO])})
        engine.home.episodes.save(episode)
    rewrite(Path(episode.path, "metrics.jsonl"), staged_metrics())
    transcripts = tw.read_json_lines(Path(episode.path, "hidden_eval.jsonl"))
    for transcript in transcripts:
        transcript["item"]["earlier_messages"] = EARLIER
        transcript["messages"] = [*EARLIER, *transcript["messages"][1:]]
    rewrite(Path(episode.path, "hidden_eval.jsonl"), transcripts)
    return episode


def test_each_stage_has_its_own_metric_and_counts_its_own_steps():
    sft, grpo = stage_curves(tw.JobSettings(base_model="toy").with_stages([SFT, GRPO]), staged_metrics())
    assert (sft["metric"], sft["steps_run"], sft["steps"][-1]) == ("loss", 3000, 3000)
    assert len(sft["values"]) <= MAX_CURVE_POINTS
    assert sft["values"][-1] == pytest.approx(0.1, abs=1e-3)
    assert (grpo["metric"], grpo["steps"], grpo["values"][0]) == ("reward", list(range(1, 13)), 0.51)
    assert grpo["rubric"]["right"][0] == 0.255


def test_a_job_of_one_supervised_stage_has_a_loss_curve():
    lines = [{"step": 1, "method": "sft", "loss": 2.0, "reward": math.exp(-2), "rubric": {}}]
    (curve,) = stage_curves(tw.JobSettings(base_model="toy").with_stages([SFT]), lines)
    assert (curve["metric"], curve["values"]) == ("loss", [2.0])


def test_show_gives_each_stages_settings_and_outcome(lab, staged):
    lines = {" ".join(line.split()) for line in lab.cli("show", "latest")[1].splitlines()}
    assert {"batch_size 16, max_seconds 600", "loss 3.090 → 0.100, ended at step 3000"} <= lines
    assert {"batch_size 32, kl_penalty 0.02, rubric.right 1", "reward 0.510 → 0.620"} <= lines


def check_stages(page, url):
    page.goto(url)
    rows = card(page, "Stages").locator("tbody tr")
    expect(rows.nth(0)).to_contain_text("sft3000 of 5000loss 3.046 → 0.100")
    expect(rows.nth(1)).to_contain_text("learning_rate 0.00001, kl_penalty 0.02, rubric.right 1")
    expect(page.get_by_role("img", name="Inner training: sft loss").locator(".legendtext")).to_have_text(["stage 1"])
    rewards = page.get_by_role("img", name="Inner training: grpo reward")
    expect(rewards.locator(".legendtext")).to_have_text(["stage 2", "right"])
    expect(rewards.locator(".scatterlayer .point")).to_have_count(24)

    page.goto(f"{url}/item/0")
    before, after = (page.locator("section").filter(has_text=f"{when} training") for when in ("Before", "After"))
    roles = ".message > .faint"
    expect(after.locator(roles)).to_have_text(
        ["user, earlier turn", "assistant, earlier turn", "user", "assistant", "user", "assistant"]
    )
    expect(after).to_contain_text("Hello <b>there</b>")
    expect(before.locator(roles).first).to_have_text("system")


@pytest.mark.slow
@pytest.mark.skipif(not CHROMIUM, reason="there is no Chromium or Chrome")
def test_the_viewer_and_a_report_chart_each_stage_apart_and_mark_earlier_turns(lab, staged):
    report = Path(lab.json("report", staged.id)["path"]).resolve()
    with running_viewer(lab.home) as url, browser_page() as page:
        for viewer_url in (report.as_uri(), url):
            check_stages(page, f"{viewer_url}#/episode/{staged.id}")
        page.goto("about:blank")
