"""The conformance suites must fail for plugins that have a flaw."""

import asyncio
import random
import types

import click
import pytest

import trainwright as tw
from trainwright import testing
from trainwright.tasks.splits import draw
from trainwright.testing import fakes


def suite(suite_class, plugin, folder):
    """Return a suite for a plugin, whose test methods can be called directly."""
    return type("Suite", (suite_class,), {"plugin": plugin, "folder": folder})()


def toy_with(**changes):
    """Return the toy family with some of its world's functions replaced."""
    world = types.SimpleNamespace(**vars(fakes.world) | changes)
    return type("Flawed", (fakes.ToyFamily,), {"world": world})()


def accepts_any_answer_that_contains_the_right_one(item, rollout):
    return item["answer"] in (rollout.answer or "")


@pytest.mark.parametrize(
    "family, test",
    [
        (toy_with(correct=accepts_any_answer_that_contains_the_right_one), "test_grading_refuses_a_list_of_answers"),
        (toy_with(correct=lambda item, rollout: rollout.answer is None), "test_grading_forgives_spacing_and_case"),
        (toy_with(solve=lambda item: ([("peek", {})], "0")), "test_the_solver_scores_1_within_the_limits"),
        (
            toy_with(solve=lambda item: ([("peek", {})] * 9, item["answer"])),
            "test_the_solver_scores_1_within_the_limits",
        ),
        (
            toy_with(make_item=lambda _, rng: {"prompt": str(rng.random()), "answer": "7"}),
            "test_cheap_strategies_score_near_chance",
        ),
        (
            toy_with(make_item=lambda _, rng: dict.fromkeys(("prompt", "answer"), str(rng.random()))),
            "test_cheap_strategies_score_near_chance",
        ),
    ],
)
def test_the_family_suite_catches_a_flaw(folder, family, test):
    check = getattr(suite(testing.FamilySuite, type(family), folder), test)
    check(fakes.ToyFamily(), "tiny", draw(fakes.ToyFamily(), "tiny", "hidden", 100, "s"))
    with pytest.raises(AssertionError):
        check(family, "tiny", draw(family, "tiny", "hidden", 100, "s"))


def test_the_family_suite_catches_a_solver_that_reads_the_answer_without_a_tool(folder):
    family = toy_with(solve=lambda item: ([], item["answer"]))
    family_suite = suite(testing.FamilySuite, type(family), folder)
    with pytest.raises(AssertionError):
        family_suite.test_the_solver_needs_only_the_tools(family, draw(family, "tiny", "dev", 9, "s"))


def test_the_reward_suite_catches_a_term_that_is_not_pure(folder):
    impure = type("Impure", (fakes.ToyReward,), {"score": lambda self, record: random.random()})
    with pytest.raises(AssertionError):
        suite(testing.RewardSuite, impure, folder).test_it_is_a_finite_and_pure_function_of_the_stored_record("gain")


def test_the_provider_suite_catches_a_provider_that_runs_nothing(folder):
    provider_suite = suite(testing.ProviderSuite, fakes.ToyProvider, folder)
    with pytest.raises(AssertionError):
        provider_suite.test_it_brings_back_the_runners_scores_and_files(job=True, skill=fakes.TRAINED_SKILL)


class SendsOnlyTheBundle(fakes.ToyProvider):
    """Runs real bundles, but transfers nothing except their JSON, and brings back no files."""

    async def start(self, bundle, key):
        job = tw.JobFolder(self.folder / key)
        job.prepare(tw.Bundle.model_validate_json(bundle.model_dump_json()))
        await asyncio.to_thread(tw.run_bundle, job.path)
        return {"key": key}

    async def collect(self, handle, folder):
        return tw.JobFolder(self.folder / handle["key"]).collect(self.folder / "elsewhere")


def test_the_provider_suite_demands_the_weights_folder_only_from_a_provider_that_promises_it(folder):
    def check(transfers_weights):
        provider = type("Mine", (SendsOnlyTheBundle,), {"transfers_weights": transfers_weights})
        own_folder = folder / str(transfers_weights)
        own_folder.mkdir()
        provider_suite = suite(testing.ProviderSuite, provider, own_folder)
        provider_suite.test_weights_in_the_home_reach_the_evaluator_and_are_left_unchanged()

    check(transfers_weights=False)
    with pytest.raises(AssertionError):
        check(transfers_weights=True)


@pytest.mark.parametrize("evaluates_after_training, outcome", [(False, AssertionError), (True, pytest.xfail.Exception)])
def test_lost_weights_fail_only_a_provider_that_gets_bundles_without_items(folder, evaluates_after_training, outcome):
    provider = type("Mine", (SendsOnlyTheBundle,), {"evaluates_after_training": evaluates_after_training})
    provider_suite = suite(testing.ProviderSuite, provider, folder)
    with pytest.raises(outcome, match="adapter/skill"):
        provider_suite.test_a_bundle_without_items_is_trained_and_its_weights_come_back()


def test_the_ladder_suite_catches_a_dropped_rung(folder):
    def check(order):
        ladder = type("Mine", (tw.Ladder,), {"name": "mine", "order": order})
        suite(testing.LadderSuite, ladder, folder).test_it_orders_the_rungs_without_inventing_or_changing_any()

    check(lambda self, rungs: rungs[::-1])
    with pytest.raises(AssertionError):
        check(lambda self, rungs: rungs[:1])


def test_the_command_suite_catches_a_command_without_help(folder):
    suite(testing.CommandSuite, click.Command("x", help="Do it."), folder).test_it_has_help()
    with pytest.raises(AssertionError):
        suite(testing.CommandSuite, click.Command("x"), folder).test_it_has_help()
