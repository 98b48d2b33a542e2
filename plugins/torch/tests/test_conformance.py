"""Runs the conformance suites on this package's three plugins, with a toy model."""

import pytest

import trainwright as tw
from trainwright import testing
from trainwright_torch import LocalOuterTrainer, TorchEvaluator, TorchTrainer

pytestmark = pytest.mark.slow


class UsesToyModel:
    @pytest.fixture(autouse=True)
    def use_toy_model(self, toy):
        self.model = tw.Model(name=toy, dialect="compact")


class TestTrainer(UsesToyModel, testing.InnerTrainerSuite):
    plugin = TorchTrainer
    evaluator = {"type": "torch"}


class TestEvaluator(UsesToyModel, testing.EvaluatorSuite):
    plugin = TorchEvaluator


class TestOuterTrainer(testing.OuterTrainerSuite):
    plugin = LocalOuterTrainer

    @pytest.fixture(autouse=True)
    def use_toy_model(self, toy):
        self.config = {"model": toy, "max_tokens": 4, "warm_start_steps": 1}
