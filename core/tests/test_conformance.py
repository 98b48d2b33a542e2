"""Each conformance test must reject a plugin that has the flaw that the test is about."""

import asyncio
import inspect
import os
import signal

import pytest

import broken_plugins as broken
import trainwright as tw
from lab import install
from trainwright import testing
from trainwright.tasks.splits import draw
from trainwright.testing import fakes

REJECTED = {
    testing.FamilySuite: {
        "test_items_are_json_and_repeat_from_their_seed_in_any_process": [broken.UsesGlobalRandomness],
        "test_the_splits_share_no_content": [broken.SharesItemsBetweenSplits],
        "test_the_solver_scores_1_within_the_limits": [broken.SolvesWrongly, broken.NeedsTooManyTurns],
        "test_the_solver_needs_only_the_tools": [broken.ReadsTheAnswer],
        "test_cheap_strategies_score_near_chance": [broken.HasOneAnswer, broken.ShowsTheAnswer],
        "test_grading_forgives_spacing_and_case": [broken.RewardsSilence],
        "test_grading_refuses_a_list_of_answers": [broken.AcceptsAList],
        "test_the_starter_and_the_reference_job_pass_validation": [broken.HasAnInvalidStarter],
    },
    testing.ProviderSuite: {
        "test_it_brings_back_the_runners_scores_and_files": [broken.RunsNothing],
        "test_a_bundle_without_items_is_trained_and_its_weights_come_back": [broken.LeavesTheWeightsBehind],
        "test_an_adapter_that_comes_with_its_bundle_is_scored_and_not_trained": [broken.DropsInlineWeights],
        "test_weights_in_the_home_reach_the_evaluator_and_are_left_unchanged": [broken.DropsTheWeightsFolder],
        "test_a_restart_finds_a_job_and_never_runs_it_twice": [broken.ForgetsItsJobs],
        "test_a_failed_job_is_a_result_and_not_an_exception": [broken.BlamesTheMachine],
        "test_cancelling_stops_a_job_and_may_be_repeated": [broken.NeverStopsAJob],
    },
    testing.InnerTrainerSuite: {
        "test_it_reports_each_step_and_saves_what_the_evaluator_loads": [broken.ReportsNoSteps],
        "test_an_environment_that_raises_is_the_jobs_fault": [broken.HidesErrors],
    },
    testing.EvaluatorSuite: {
        "test_it_is_greedy_and_names_its_hardware": [broken.SamplesWithAFixedSeed],
        "test_an_adapter_that_it_cannot_read_is_never_scored_as_the_base_model": [broken.IgnoresTheAdapter],
    },
    testing.LadderSuite: {"test_it_orders_the_rungs_without_inventing_or_changing_any": [broken.DropsARung]},
    testing.RewardSuite: {
        "test_it_is_a_finite_and_pure_function_of_the_stored_record": [broken.RemembersEpisodes],
        "test_it_describes_itself_to_the_agent": [broken.HasNoDescription],
        "test_it_is_registered_by_an_installed_package": [type("Impostor", (fakes.ToyReward,), {"name": "validation"})],
    },
    testing.AgentSuite: {"test_two_episodes_at_once_are_scored_and_labelled": [broken.CountsNoTokens]},
    testing.OuterTrainerSuite: {
        "test_each_step_is_recorded_with_the_engines_episodes_and_a_checkpoint": [broken.SavesNoCheckpoint],
        "test_resuming_repeats_no_finished_step": [broken.RepeatsEpisodes],
    },
    testing.CommandSuite: {"test_it_has_help": [broken.HAS_NO_HELP]},
}
CASES = [
    pytest.param(suite_class, test, plugin, id=getattr(plugin, "__name__", plugin.name))
    for suite_class, tests in REJECTED.items()
    for test, plugins in tests.items()
    for plugin in plugins
]


@pytest.fixture
def installed(lab):
    """Install the broken plugins, and afterwards end any job that one of them has left running."""
    install(lab.site, "broken", "broken_plugins")
    yield
    while broken.NeverStopsAJob.leaked:
        os.killpg(broken.NeverStopsAJob.leaked.pop(), signal.SIGKILL)


def suite(suite_class, plugin, folder, **attributes):
    """Return a suite for a plugin, whose test methods can be called directly."""
    return type("Suite", (suite_class,), {"plugin": plugin, "folder": folder, **attributes})()


def test_every_conformance_test_has_a_plugin_that_it_must_reject():
    suites = [getattr(testing, name) for name in testing.__all__ if name.endswith("Suite")]
    tests = {name for suite_class in suites for name in dir(suite_class) if name.startswith("test_")}
    assert tests == {test for tests in REJECTED.values() for test in tests}


@pytest.mark.parametrize("suite_class, test, plugin", CASES)
@pytest.mark.slow
def test_a_conformance_test_rejects_a_broken_plugin(installed, folder, suite_class, test, plugin):
    check = getattr(suite(suite_class, plugin, folder, seconds_to_stop=1), test)
    arguments = {"level": "tiny", "case": "gain", "job": True, "skill": fakes.TRAINED_SKILL}
    if suite_class is testing.FamilySuite:
        arguments |= {"family": plugin(), "sample": draw(plugin(), "tiny", "hidden", 100, "s")}
    with pytest.raises(AssertionError):
        check(**{name: arguments[name] for name in inspect.signature(check).parameters})


@pytest.mark.slow
def test_an_evaluator_that_samples_is_rejected_even_if_it_always_repeats_itself(installed, folder, toy):
    model = tw.Model(name=toy, dialect="compact")
    evaluator_suite = suite(testing.EvaluatorSuite, broken.SeedsEachRollout, folder, model=model)
    with pytest.raises(AssertionError, match="likeliest"):
        evaluator_suite.test_it_is_greedy_and_names_its_hardware()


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
