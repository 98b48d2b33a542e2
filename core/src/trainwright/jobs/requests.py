"""The two requests that the queue serves, and the keys under which their results are stored and reused.

A train request is keyed by everything that can change the weights. An eval request is keyed by the weights, the items
and the evaluator. A baseline, a dev score, a hidden score and a test score are all eval requests.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from trainwright.jobs.evaluation import Evaluator
from trainwright.jobs.recipe import Recipe
from trainwright.jobs.result import Result
from trainwright.jobs.trainer import InnerTrainer, with_options_of
from trainwright.rollout.digest import digest
from trainwright.sandbox.libraries import find_libraries
from trainwright.tasks.family import Family, Item, Split, evaluation_rules
from trainwright.tasks.task import Model, Task

KEY_LENGTH = 32


@dataclass(frozen=True)
class TrainRequest:
    """Asks for a recipe to be trained."""

    recipe: Recipe
    key: str

    @classmethod
    def of(cls, recipe: Recipe, trainer: InnerTrainer, *, simulated: bool, unsafe_no_sandbox: bool) -> Self:
        """Make the request for training a recipe with this trainer."""
        recipe = with_options_of(trainer, recipe)
        limits = recipe.limits
        # A job without libraries keeps the key that it has always had.
        libraries = [find_libraries(recipe.libraries).versions] if recipe.libraries else []
        key = digest(
            ("train", recipe.job.files, recipe.environment, recipe.options, recipe.seed, *libraries),
            (recipe.model.model_dump(), recipe.rules.as_json()),
            (limits.max_tokens, limits.context_tokens, limits.train_seconds),
            (trainer.identity(), simulated, unsafe_no_sandbox),
        )
        return cls(recipe, key[:KEY_LENGTH])


@dataclass(frozen=True)
class EvalRequest:
    """Asks for a model to be scored on the items of one split."""

    task: Task
    model: Model
    split: Split
    items: tuple[Item, ...]
    baseline_key: str
    """The key of this evaluation for the untrained model. It covers everything but the trained weights."""

    @classmethod
    async def of(
        cls,
        family: Family,
        task: Task,
        model: Model,
        split: Split,
        items: Sequence[Item],
        evaluator: Evaluator,
        *,
        simulated: bool,
    ) -> Self:
        """Make the request for scoring a model with this evaluator. The key must never change, as baselines use it."""
        key = digest(
            (family.identity(), task.level, items, (await evaluation_rules(family, task, model)).as_json()),
            (model.model_dump(), task.limits.max_tokens, task.limits.context_tokens),
            (evaluator.identity(), simulated),
        )
        return cls(task, model, split, tuple(items), key[:KEY_LENGTH])


def eval_key(baseline_key: str, train_key: str, training: Result) -> str:
    """Return the key of an evaluation of the weights that a train request produced.

    A simulated job has no weights to hash, so the train request's own key stands for them.
    """
    weights = training.trained.weights if training.trained else None
    return digest("eval", baseline_key, weights or train_key)[:KEY_LENGTH]
