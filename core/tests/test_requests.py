"""Training and evaluation are separate requests, so finished training is never paid for again."""

import json
import shutil
from pathlib import Path

import pytest

import released_provider
import trainwright as tw
from stand_ins import SUBMIT, Script, edit
from trainwright.scheduler import worker

PROVIDERS = ["local", "released"]
"""`local` stores the weights before it evaluates them. `released` does both in one visit, and carries only JSON."""


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(worker, "RETRY_WAITS", (0, 0))


async def play(lab, provider, *overrides, turns=(SUBMIT,)):
    registry = tw.Registry([released_provider])
    async with lab.engine(f"provider.type={provider}", *overrides, registry=registry) as engine:
        return await engine.run_episode(engine.task(), Script(*turns), 0)


def ledger_kinds(lab):
    with tw.Archive(lab.home) as archive:
        return {row["kind"]: row["entries"] for row in archive.costs() if row["kind"] != "agent"}


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("fault", ["infra", "kill"])
async def test_an_evaluation_that_fails_once_is_repeated_without_the_training(lab, provider, fault):
    lab.fail("evaluate", fault)
    episode = await play(lab, provider)
    assert episode.status == "completed"
    assert episode.post > episode.pre
    assert (len(lab.arrivals("train")), len(lab.arrivals("evaluate"))) == (1, 2)
    assert episode.result.trained.tokens == 80


@pytest.mark.parametrize("provider", PROVIDERS)
async def test_weights_outlive_an_evaluator_that_keeps_failing(lab, provider):
    lab.fail("evaluate", "infra", "infra")
    failed = await play(lab, provider)
    assert (failed.status, failed.reward) == ("infra_failed", None)
    assert Path(failed.path, "adapter/skill").is_file()

    assert (await play(lab, provider)).status == "completed"
    assert (len(lab.arrivals("train")), len(lab.arrivals("evaluate"))) == (1, 3)


@pytest.mark.parametrize("method", ["poll", "collect"])
async def test_a_passing_network_error_loses_no_training(lab, monkeypatch, method):
    real_method, errors = getattr(released_provider.ReleasedProvider, method), [ConnectionError(), ConnectionError()]

    async def flaky(self, *arguments):
        if errors and lab.arrivals("evaluate"):
            raise errors.pop()
        return await real_method(self, *arguments)

    monkeypatch.setattr(released_provider.ReleasedProvider, method, flaky)
    assert (await play(lab, "released")).status == "completed"
    assert not errors
    assert (len(lab.arrivals("train")), len(lab.arrivals("evaluate"))) == (1, 1)


@pytest.mark.parametrize("provider", PROVIDERS)
async def test_the_test_split_is_scored_with_the_weights_that_the_hidden_split_was(lab, provider):
    hidden = await play(lab, provider)
    test = await play(lab, provider, "eval.split=test")
    assert len(lab.arrivals("train")) == 1
    assert (hidden.cached, test.cached) == (False, True)
    assert test.result.trained.weights == hidden.result.trained.weights is not None

    hidden_lines, test_lines = (tw.read_json_lines(Path(e.path, "hidden_eval.jsonl")) for e in (hidden, test))
    assert tuple(line["score"] for line in test_lines) == test.result.scores
    assert not {line["item"]["prompt"] for line in hidden_lines} & {line["item"]["prompt"] for line in test_lines}


async def test_a_provider_of_the_first_release_still_needs_only_one_visit_for_a_job(lab):
    await play(lab, "released")
    assert lab.arrivals("evaluate") == lab.arrivals("train")
    assert ledger_kinds(lab) == {"baseline": 1, "job": 1}


async def test_the_local_provider_stores_the_weights_first_and_keeps_them_out_of_the_bundle(lab, monkeypatch):
    from trainwright_local import LocalProvider

    real_start, started = LocalProvider.start, []

    async def start(self, bundle, key):
        stored = [path.read_text() for path in lab.home.glob("jobs/*/adapter/skill")]
        started.append((bundle.trains, bool(bundle.items), bundle.adapter, stored))
        return await real_start(self, bundle, key)

    monkeypatch.setattr(LocalProvider, "start", start)
    episode = await play(lab, "local")
    assert started == [(False, True, {}, []), (True, False, {}, []), (False, True, {}, ["52"])]
    assert ledger_kinds(lab) == {"baseline": 1, "job": 1, "evaluation": 1}
    log = Path(episode.path, "job.log").read_text()
    assert log.index("step 8/8") < log.index("loading the weights")
    assert json.loads(Path(episode.path, "result.json").read_text())["scores"] == list(episode.result.scores)


async def test_two_jobs_with_the_same_weights_share_one_evaluation(lab):
    first = await play(lab, "local")
    # The stand-in trainer's weights depend only on the number of steps.
    second = await play(lab, "local", turns=(edit("temperature = 1.0", "temperature = 0.9"), SUBMIT))
    assert (len(lab.arrivals("train")), len(lab.arrivals("evaluate"))) == (2, 1)
    assert second.result.scores == first.result.scores
    assert not second.cached


@pytest.mark.parametrize("damage", ["deleted", "changed"])
async def test_weights_that_were_lost_are_trained_again_and_never_scored(lab, damage):
    await play(lab, "local")
    (adapter,) = lab.home.glob("jobs/*/adapter")
    if damage == "deleted":
        shutil.rmtree(adapter)
    else:
        (adapter / "skill").write_text("100")

    assert (await play(lab, "local")).status == "completed"
    assert len(lab.arrivals("train")) == 1, "a stored score needs no weights"
    test = await play(lab, "local", "eval.split=test")
    assert len(lab.arrivals("train")) == 2
    assert test.status == "completed"
    assert test.post < 1
