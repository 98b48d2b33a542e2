"""The jobs that the planner can choose from. All of them are variations of the family's reference job."""

import math
import tomllib
from collections.abc import Mapping, Sequence
from typing import Any, Self

import tomlkit

from trainwright import Engine, Task

StageKeys = dict[str, Any]
"""The keys of one `[[stage]]` table."""

_SFT_BATCH_SIZE = 16
_SFT_LORA_RANK = 32
_SFT_LEARNING_RATES = {"compact": 1e-3, "native": 3e-4}
"""Models that need the compact dialect are the smallest, and learn best at a higher rate."""
_GRPO_DEFAULTS = {"steps": 12, "batch_size": 32, "group_size": 8, "learning_rate": 1e-4, "temperature": 1.0}
_GRPO_STEPS_AFTER_SFT = 40
_USUAL_EPOCHS, _MOST_EPOCHS = 5, 20
_USUAL_SFT_STEPS = 500
_MOST_SFT_STEPS_ON_GENERATED_ITEMS = 2000


class JobDesign:
    """The files of a job, and the stage that does most of its training. Create one with `choose`."""

    def __init__(self, engine: Engine, task: Task, method: str) -> None:
        self._task = task
        self._trainer = engine.trainer
        self._can_limit_time = not engine.registry.get("provider", engine.settings.provider.type).simulated
        family = engine.family(task)
        self._train_rows = len(family.train_answers() or ())
        self.files = dict(family.reference(task))
        """The job's files apart from job.toml."""
        self._top_level = tomllib.loads(self.files.pop("job.toml"))
        written = next((keys for keys in self._top_level.pop("stage", ()) if keys["method"] == method), None)
        self.main_stage = self._sft_stage(written) if method == "sft" else self._grpo_stage(written)

    @classmethod
    async def choose(cls, engine: Engine, task: Task) -> Self:
        """Use supervised training if the task and the trainer allow it and the environment can demonstrate."""
        if "sft" in task.methods and "sft" in engine.trainer.methods:
            design = cls(engine, task, "sft")
            files = design.files | {"job.toml": design.job_toml([design.main_stage | {"steps": 1}])}
            if "grpo" not in task.methods or (await engine.validate_files(task, files)).ok:
                return design
        return cls(engine, task, "grpo")

    @property
    def is_supervised(self) -> bool:
        """Whether the main stage is supervised."""
        return bool(self.main_stage["method"] == "sft")

    @property
    def reuses_stages(self) -> bool:
        """Whether a job that extends a finished job starts from that job's weights."""
        return self._trainer.resumes

    def useful_steps(self) -> int:
        """Return how many steps the main stage would take if time did not matter."""
        if not self.is_supervised:
            return self._task.limits.max_steps if not self._train_rows else 10 * self.main_stage["steps"]
        if not self._train_rows:
            return min(self._task.limits.max_steps, _MOST_SFT_STEPS_ON_GENERATED_ITEMS)
        steps_an_epoch = self._train_rows / self.main_stage["batch_size"]
        steps = min(_MOST_EPOCHS * steps_an_epoch, max(_USUAL_EPOCHS * steps_an_epoch, _USUAL_SFT_STEPS))
        return math.ceil(steps)

    def describe_epochs(self, stage: StageKeys) -> str:
        """Return a phrase about how often a supervised stage sees each row, or "" if the items are generated."""
        if stage["method"] != "sft" or not self._train_rows:
            return ""
        return f" ({stage['steps'] * stage['batch_size'] / self._train_rows:.2f} epochs)"

    def grpo_after_sft(self) -> StageKeys | None:
        """Return the stage that may follow the supervised one, or None if the task or the trainer rules it out."""
        if "grpo" not in self._task.methods or "grpo" not in self._trainer.methods or self._trainer.max_stages < 2:
            return None
        learning_rate = self.main_stage["learning_rate"] / 20
        return self.within_limits(
            {"method": "grpo", **_GRPO_DEFAULTS, "steps": _GRPO_STEPS_AFTER_SFT, "learning_rate": learning_rate}
        )

    def can_limit_time(self, stage: StageKeys) -> bool:
        """Return whether the trainer can end this stage after a number of seconds."""
        return self._can_limit_time and self._has_key(stage, "max_seconds")

    def guarded(self, stage: StageKeys, seconds: float) -> StageKeys:
        """Add the keys that end a stage in time and stop it after a collapse, as far as the trainer has them."""
        guards: StageKeys = {"stop_on_collapse": True} if self._has_key(stage, "stop_on_collapse") else {}
        if self.can_limit_time(stage):
            guards["max_seconds"] = max(1, int(seconds))
        return stage | guards

    def within_limits(self, stage: StageKeys) -> StageKeys:
        """Lower a stage's keys to the task's limits."""
        ceilings = self._task.limits.ceilings()
        stage = {key: min(value, ceilings[key]) if key in ceilings else value for key, value in stage.items()}
        if "group_size" in stage:
            stage["group_size"] = min(stage["group_size"], stage["batch_size"])
            stage["batch_size"] -= stage["batch_size"] % stage["group_size"]
        return stage

    def job_toml(self, stages: Sequence[StageKeys]) -> str:
        """Return the text of a job.toml with these stages."""
        return tomlkit.dumps({**self._top_level, "stage": list(stages)})

    def _has_key(self, stage: StageKeys, key: str) -> bool:
        stage_class = self._trainer.methods.get(stage["method"])
        return stage_class is not None and key in stage_class.model_fields

    def _sft_stage(self, written: Mapping[str, Any] | None) -> StageKeys:
        learning_rate = _SFT_LEARNING_RATES[self._task.models[0].dialect]
        usual = {"method": "sft", "steps": _USUAL_SFT_STEPS, "batch_size": _SFT_BATCH_SIZE}
        if written is None and "trainer.model.lora.rank" in self._trainer.job_options(self._task.limits):
            rank = min(_SFT_LORA_RANK, self._task.limits.max_lora_rank)
            self._top_level.setdefault("prime_rl", {"trainer": {"model": {"lora": {"rank": rank}}}})
        return self.within_limits({**usual, "learning_rate": learning_rate, **(written or {})})

    def _grpo_stage(self, written: Mapping[str, Any] | None) -> StageKeys:
        keys = {key: self._top_level.get(key, default) for key, default in _GRPO_DEFAULTS.items()}
        return self.within_limits({"method": "grpo", **keys, **(written or {})})
