"""Builds a `Recipe` directly, for tests that need one without playing an episode."""

import trainwright as tw
from trainwright.jobs.environments import environment_type_of
from trainwright.jobs.recipe import recipe_for
from trainwright.rollout.concurrency import run_blocking
from trainwright.tasks.family import evaluation_rules
from trainwright_prime_rl import PrimeRlTrainer
from validation import validate


def recipe_of(spec, change=lambda files: files):
    """Return the recipe of a task's reference job, validated for the prime-rl trainer.

    `spec` names the task. `change` takes the job's files, as a dict of text by path, and returns the files to use.
    """
    engine = tw.Engine()
    task = engine.task(spec)
    family = engine.family(task)
    files = change(dict(family.reference(task)))
    verdict = validate(files, family, task, PrimeRlTrainer())
    assert verdict.ok, verdict.problems
    model = task.model(verdict.job.settings.base_model).model_copy(update={"revision": "abc123"})
    recipe = recipe_for(task, verdict.job, model, 7, run_blocking(evaluation_rules(family, task, model)))
    return recipe.model_copy(update={"guest": environment_type_of(task, engine.registry).guest()})
