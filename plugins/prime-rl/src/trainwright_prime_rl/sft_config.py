"""Translates the recipe of a supervised stage into the `sft.toml` of prime-rl v0.8.0."""

from typing import Any

from trainwright import Recipe
from trainwright_prime_rl.rl_config import NO_COMPILATION, OUTPUT_FOLDER, nest, runnable_options, uses_lora
from trainwright_prime_rl.sft_data import DATA_FOLDER

RENDERER_FOLDER = "renderer"
"""The folder from which the trainer's process imports `templates/token_renderer.py`."""

_WARMUP_SHARE = 0.03
_SHARED_TABLES = ("trainer.optim.", "trainer.scheduler.", "trainer.model.")


def build_sft_config(recipe: Recipe, model: str) -> dict[str, Any]:
    """Return the contents of `sft.toml` as nested dicts. `model` is the name or folder of the model to start from.

    The size of a batch is not included, because `write_dataset` chooses it.
    """
    steps = recipe.settings.steps
    options = runnable_options(recipe.options | _default_schedule(recipe), steps)
    dotted_config = {
        "output_dir": OUTPUT_FOLDER,
        "max_steps": steps,
        "model.name": model,
        "model.compile": NO_COMPILATION,
        "deployment": {"type": "single_node", "num_gpus": 1},
        "file_monitor": {},
        "ckpt.weights_only": True,
        "ckpt.weights.save_adapter_separately": uses_lora(recipe),
        # TokenRenderer is registered under this name, whatever the model is.
        "renderer.name": "qwen3",
        "env_vars": {"PYTHONPATH": RENDERER_FOLDER, "HF_DATASETS_CACHE": f"{OUTPUT_FOLDER}/datasets"},
        "data": {"type": "sft", "name": DATA_FOLDER, "shuffle": False, "micro_batch_size": 1},
        **{key.removeprefix("trainer."): value for key, value in options.items() if key.startswith(_SHARED_TABLES)},
    }
    return nest(dotted_config)


def _default_schedule(recipe: Recipe) -> dict[str, Any]:
    """Return a short warm-up and a linear decay, as in the torch trainer, unless the job chooses a scheduler."""
    if "trainer.scheduler.type" in recipe.settings.prime_rl:
        return {}
    steps = recipe.settings.steps
    warmup_steps = int(_WARMUP_SHARE * steps)
    schedule = {"type": "linear", "warmup_steps": warmup_steps, "decay_steps": steps - warmup_steps}
    return {f"trainer.scheduler.{key}": value for key, value in schedule.items()}
