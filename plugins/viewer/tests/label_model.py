"""A stand-in trainer and evaluator for labelling. A test installs this file as a plugin.

A prompt ends with its label. The untrained model always says "card_lost", and the trained one is right except that it
takes "refund" for "top_up".
"""

import contextlib
import math

import trainwright as tw


class LabelModel:
    def __init__(self, is_trained):
        self.is_trained = is_trained

    async def act(self, messages, tools):
        label = messages[-1]["content"].rpartition(": ")[2]
        return tw.Turn(label.replace("refund", "top_up") if self.is_trained else "card_lost")


class Trainer(tw.InnerTrainer):
    name = "labels"
    stays_warm = True
    methods = {"sft": tw.SftStage}
    honours = {"trainer.model.lora.rank": None, "trainer.model.lora.alpha": None}

    def prepare(self, model):
        """There are no weights to download."""

    async def train(self, training, adapter):
        for step in range(training.settings.steps):
            loss = 0.25 + 2 * 0.9**step
            training.record(step, math.exp(-loss), {}, tokens=10, tool_errors=0, loss=loss)
        adapter.mkdir()
        (adapter / "weights").write_text("trained")


class Evaluator(tw.Evaluator):
    name = "labels"
    stays_warm = True

    @contextlib.asynccontextmanager
    async def serve(self, model, adapter, limits):
        yield tw.Serving(lambda: LabelModel(adapter is not None), concurrency=16, hardware="abacus")


@tw.hookimpl
def register_inner_trainers(register):
    register(Trainer)


@tw.hookimpl
def register_evaluators(register):
    register(Evaluator)
