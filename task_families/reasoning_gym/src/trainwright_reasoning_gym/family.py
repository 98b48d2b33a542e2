"""The base class that adapts one reasoning-gym generator to a Trainwright family."""

import functools
import json
import random
from collections.abc import Mapping
from importlib import resources
from typing import Any, ClassVar

from pydantic import ConfigDict

from trainwright import (
    ConfigError,
    Family,
    InfrastructureFault,
    Item,
    Level,
    Rollout,
    Solution,
    Table,
    Task,
    derive_seed,
    four_levels,
)

_MAX_TRAIN_ITEMS = 512
_MAX_TRAIN_BYTES = 200_000
_TOKEN_LIMITS = {
    "tiny": {"max_tokens": 64, "context_tokens": 8192},
    "small": {"max_tokens": 64, "context_tokens": 8192},
    "standard": {"max_tokens": 1024, "context_tokens": 16384},
}


def _make_levels() -> dict[str, Level]:
    """Return the levels. A level chooses the models, and the generator's own options set the difficulty."""
    defaults = four_levels("Teach the model to answer these questions.", calls=(0, 0, 0, 0))
    return {name: defaults[name].with_limits(**limits) for name, limits in _TOKEN_LIMITS.items()}


class GymFamily(Family):
    """A family whose items and scores come from the reasoning-gym generator that `generator` names."""

    generator: ClassVar[str]
    levels = _make_levels()
    generator_modules = ("reasoning_gym",)
    tools = ()
    system_prompt = "Give only the final answer."
    grading = "From 0 to 1, by reasoning-gym's own scorer for this generator, which may give partial credit."

    class Config(Table):
        """The generator's own settings, such as `max_terms`."""

        model_config = ConfigDict(extra="allow")

    def item(self, level: str, rng: random.Random) -> Item:
        # The library seeds item N with seed + N, so each item gets a data set of its own.
        seed = rng.getrandbits(32)
        _, entry = self._generate(seed)
        return {"prompt": entry["question"], "answer": str(entry["answer"]), "seed": seed}

    def content(self, item: Item) -> object:
        return item["prompt"]

    def grade(self, item: Item, rollout: Rollout) -> float:
        # Scorers read an entry's metadata, which is not always JSON, so the entry is generated again.
        dataset, entry = self._generate(item["seed"])
        if entry["question"] != item["prompt"]:
            raise InfrastructureFault(
                f"{self.name} generated a different question from the same seed: check the version of reasoning-gym"
            )
        if rollout.answer is None:
            return 0.0
        try:
            score = float(dataset.score_answer(rollout.answer.strip(), entry))
        except Exception:  # Some scorers raise on a malformed reply, which must still score zero.
            return 0.0
        return min(1.0, score) if score > 0 else 0.0

    def solve(self, item: Item) -> Solution:
        return [], item["answer"]

    def starter(self, task: Task) -> Mapping[str, str]:
        return self._job_files(task, steps=8, learning_rate=0.00001, rubric={"correct": 1.0, "answered": 0.0})

    def reference(self, task: Task) -> Mapping[str, str]:
        rubric = {"correct": 1.0, "answered": 0.1}
        if task.models[0].dialect == "compact":
            return self._job_files(task, steps=12, learning_rate=0.0003, rubric=rubric)
        return self._job_files(task, steps=40, learning_rate=0.0001, rubric=rubric)

    def _job_files(self, task: Task, **settings: Any) -> dict[str, str]:
        return {
            "environment.py": (resources.files(__package__) / "environment.py.txt").read_text("utf-8"),
            "job.toml": task.job_toml(temperature=1.0, **settings),
            "data/train.json": _train_json(type(self), self.config.model_dump_json()),
        }

    def _generate(self, seed: int) -> tuple[Any, dict[str, Any]]:
        """Return a data set of one entry, and that entry. Raises ConfigError if the generator rejects the options."""
        import reasoning_gym  # The import takes seconds, so it waits until an item is needed.

        try:
            dataset = reasoning_gym.create_dataset(self.generator, seed=seed, size=1, **self.config.model_extra)
        except (TypeError, ValueError, AssertionError) as error:
            raise ConfigError(f"{self.name}: options: {error}") from error
        return dataset, dataset[0]


@functools.lru_cache(maxsize=16)
def _train_json(family_class: type[GymFamily], config_json: str) -> str:
    """Return data/train.json. A job cannot import reasoning-gym, so its train items are generated in advance."""
    family = family_class(family_class.Config.model_validate_json(config_json))
    lines = []
    total_bytes = 0
    for number in range(_MAX_TRAIN_ITEMS):
        item = family.item("", random.Random(derive_seed("starter", number)))
        line = json.dumps({"prompt": item["prompt"], "answer": item["answer"]})
        total_bytes += len(line) + len(",\n")
        if total_bytes > _MAX_TRAIN_BYTES:
            break
        lines.append(line)
    return "[\n" + ",\n".join(lines) + "\n]\n"
