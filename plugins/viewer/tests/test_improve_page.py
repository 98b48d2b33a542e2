"""Tests the page of a result that the real `improve` command stored."""

import json
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect

from browsing import CHROMIUM, card, fact, refresh, running_viewer
from dataset_tasks import write_rows
from lab import install

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="there is no Chromium or Chrome")]

LABELS = ["card_lost", "card_lost", "<b>fees</b>", "top_up", "refund"]


def write_labelled_rows(name, count, prefix):
    return write_rows(name, [(f"{prefix} {n}: {LABELS[n % 5]}", LABELS[n % 5]) for n in range(count)])


def improve(lab):
    shutil.copy(Path(__file__).with_name("label_model.py"), lab.site)
    install(lab.site, "label-model", "label_model")
    train, test = write_labelled_rows("train.jsonl", 800, "message"), write_labelled_rows("test.jsonl", 40, "secret")
    plugins = ("--base-model", "weak", "--set", "inner.type=labels", "--set", "evaluator.type=labels")
    out, err = lab.spawn("improve", "--task", train, "--test", test, "--max-jobs", "1", *plugins).communicate()
    assert "test" in json.loads(out), out + err
    return json.loads(out)


def check_result_page(page, result):
    expect(fact(page, "test score")).to_have_text("0.800")
    low, high = result["test"]["interval"]
    scores = card(page, "Scores").locator("tbody tr")
    expect(scores.nth(0).get_by_role("cell")).to_have_text(["test, trained", "0.800", f"{low:.3f} to {high:.3f}", "40"])
    expect(scores.nth(1)).to_contain_text("untrained0.400")
    confusions = card(page, "Most confused labels on the test split")
    expect(confusions.get_by_role("cell")).to_have_text(["refund", "top_up", "8"])
    expect(card(page, "Stages").locator("tbody tr")).to_contain_text(["1sft"])
    curve = page.get_by_role("img", name="Inner training: sft loss")
    expect(curve.locator(".legendtext")).to_have_text(["training loss"])
    assert curve.evaluate("chart => chart.data[0].y[0]") == 2.25
    expect(page.locator(".notice code")).to_contain_text(f"trainwright export model {result['id']} DIR")
    page.get_by_role("link", name="Compare the replies").click()
    expect(page.locator(".reply.right", has_text="<b>fees</b>").first).to_be_visible()
    assert not page.locator("main b").count()


def test_the_viewer_and_a_report_show_the_result_of_improve_and_no_test_item(page, lab):
    with running_viewer(lab.home) as url:
        page.goto(url)
        result = improve(lab)
        refresh(page)
        card(page, "Results of improve").get_by_role("link", name=result["id"]).click()
        check_result_page(page, result)
        assert page.request.get(f"{url}api/improve/latest").json()["episode"]["id"] == result["id"]
        page.goto("about:blank")

    report = Path(lab.json("report", "latest")["path"])
    test_prompt = result["explanation"]["mistakes"][0]["prompt"]
    assert test_prompt.startswith("secret") and test_prompt not in report.read_text()
    assert json.dumps(str(lab.home))[1:-1] not in report.read_text()
    page.goto(report.as_uri())
    check_result_page(page, result)
