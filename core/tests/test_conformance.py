"""The suites fail for plugins that are wrong."""

import random
import types

import click
import pytest

import trainwright as tw
from trainwright import testing
from trainwright.tasks.splits import draw
from trainwright.testing import fakes as toys


def suite(kind, plugin, folder):
    return type("Suite", (kind,), {"plugin": plugin, "folder": folder})()


def toy_with(**changes):
    world = types.SimpleNamespace(**vars(toys.world) | changes)
    return type("Flawed", (toys.ToyFamily,), {"world": world})()


def lenient(task, rollout):
    return task["answer"] in (rollout.answer or "")


@pytest.mark.parametrize(
    "family, test",
    [
        (toy_with(correct=lenient), "test_grading_refuses_a_list_of_answers"),
        (toy_with(correct=lambda task, rollout: rollout.answer is None), "test_grading_forgives_spacing_and_case"),
        (toy_with(solve=lambda task: ([("peek", {})], "0")), "test_the_solver_scores_1_within_the_limits"),
        (
            toy_with(solve=lambda task: ([("peek", {})] * 9, task["answer"])),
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
    check(toys.ToyFamily(), "tiny", draw(toys.ToyFamily(), "tiny", "hidden", 100, "s"))
    with pytest.raises(AssertionError):
        check(family, "tiny", draw(family, "tiny", "hidden", 100, "s"))


def test_the_family_suite_catches_a_solver_that_peeks(folder):
    family = toy_with(solve=lambda task: ([], task["answer"]))
    with pytest.raises(AssertionError):
        suite(testing.FamilySuite, type(family), folder).test_the_solver_needs_only_the_tools(
            family, draw(family, "tiny", "dev", 9, "s")
        )


def test_the_reward_suite_catches_a_term_that_is_not_pure(folder):
    impure = type("Impure", (toys.ToyReward,), {"score": lambda self, record: random.random()})
    with pytest.raises(AssertionError):
        suite(testing.RewardSuite, impure, folder).test_it_is_a_finite_and_pure_function_of_the_stored_record("gain")


def test_the_provider_suite_catches_a_provider_that_runs_nothing(folder):
    with pytest.raises(AssertionError):
        suite(testing.ProviderSuite, toys.ToyProvider, folder).test_it_brings_back_the_runners_scores_and_files(
            True, 75
        )


def test_the_ladder_suite_catches_a_dropped_rung(folder):
    def check(order):
        ladder = type("Mine", (tw.Ladder,), {"name": "mine", "order": order})
        suite(testing.LadderSuite, ladder, folder).test_it_orders_the_rungs_without_inventing_or_changing_any()

    check(lambda self, rungs: rungs[::-1])
    with pytest.raises(AssertionError):
        check(lambda self, rungs: rungs[:1])


def test_the_command_suite_wants_help(folder):
    suite(testing.CommandSuite, click.Command("x", help="Do it."), folder).test_it_has_help()
    with pytest.raises(AssertionError):
        suite(testing.CommandSuite, click.Command("x"), folder).test_it_has_help()
