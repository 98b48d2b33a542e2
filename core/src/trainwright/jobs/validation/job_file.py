"""Checks job.toml against the task's limits and against what the trainer can do."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from trainwright.inputs.tables import describe_errors, flatten, suggestion
from trainwright.inputs.text import Unreadable, parse
from trainwright.jobs.job import JOB_FILE
from trainwright.jobs.options import why_inapplicable
from trainwright.jobs.problem import Problem
from trainwright.jobs.released_options import released_options
from trainwright.jobs.settings import JobSettings, Stage
from trainwright.jobs.trainer import InnerTrainer, limits_under
from trainwright.jobs.validation.toml_lines import line_of
from trainwright.tasks.task import GRPO, Task

_MAX_RUBRIC_WEIGHT = 1000


def default_settings(task: Task) -> dict[str, Any]:
    """Return the settings of a job.toml that gives only its base model."""
    usual = JobSettings(base_model="").model_dump(exclude={"system_prompt", "rubric", "prime_rl"})
    return parse(task.job_toml(**usual | {"max_turns": task.limits.max_turns, "max_tokens": task.limits.max_tokens}))


class JobFile:
    """The settings and the problems of a job.toml.

    In `settings`, a default replaces each invalid value, so that the other checks can still run.
    """

    def __init__(self, text: str, task: Task, trainer: InnerTrainer) -> None:
        self._text = text
        self._task = task.model_copy(update={"limits": limits_under(trainer, task.limits)})
        self._trainer = trainer
        self.problems: list[Problem] = []
        self.settings = JobSettings(**default_settings(self._task))
        self.stages: dict[str, Stage] = {}
        """The valid stages, each under the prefix of its keys: "stage.1.", or "" in a file without `[[stage]]`."""
        try:
            table = parse(text)
        except Unreadable as error:
            self.problems.append(Problem(code="syntax", message=str(error), file=JOB_FILE, line=error.line))
            return
        stage_tables = table.pop("stage", None)
        self._check_top_level(table)
        self._check_stages(stage_tables, top_level_keys=table)

    def problem(self, code: str, key: str, message: str) -> Problem:
        """Return a problem that points at the line of a dotted key."""
        return Problem(code=code, message=f"{key[:100]}: {message}", file=JOB_FILE, line=line_of(key, self._text))

    def _report(self, code: str, key: str, message: str) -> None:
        problem = self.problem(code, key, message)
        if problem not in self.problems:
            self.problems.append(problem)

    def _check_top_level(self, table: dict[str, Any]) -> None:
        """Set `self.settings` from the top-level keys, and remove the invalid ones from `table`."""
        names = [model.name for model in self._task.models]
        base_model = table.pop("base_model", None)
        if base_model not in names:
            given = "is required" if base_model is None else f"{repr(base_model)[:100]} is not allowed"
            self._report("base_model", "base_model", f"{given}; choose from {', '.join(names)}")
            base_model = names[0]
        if isinstance(table.get("prime_rl"), dict):
            self._check_options(table)
        defaults = default_settings(self._task) | {"base_model": base_model}
        try:
            JobSettings.model_validate(defaults | table)
        except ValidationError as error:
            for name in self._report_invalid(JobSettings, error, prefix=""):
                table.pop(name, None)
        for name in self._report_above_limits(JobSettings.model_validate(defaults | table), prefix=""):
            del table[name]
        self.settings = JobSettings.model_validate(defaults | table)
        self._check_rubric_weights(self.settings.rubric, prefix="")

    def _check_options(self, table: dict[str, Any]) -> None:
        """Leave the valid options in `table`, flattened. One that is another name for a top-level key moves there."""
        given = {".".join(key): value for key, value in flatten(table["prime_rl"]) if value != {}}
        options = self._trainer.job_options(self._task.limits)
        table["prime_rl"] = {}
        for key, value in given.items():
            if refusal := self._refuse_option(key, given):
                self._report(refusal[0], f"prime_rl.{key}", refusal[1])
                continue
            top_level_key = options[key].same_as
            if top_level_key is None:
                table["prime_rl"][key] = value
            elif table.setdefault(top_level_key, value) != value:
                message = f"{value} contradicts {top_level_key} = {table[top_level_key]}; keep only one"
                self._report("contradiction", f"prime_rl.{key}", message)

    def _refuse_option(self, key: str, given: Mapping[str, Any]) -> tuple[str, str] | None:
        """Return the code and the message of an option's problem, if it has one."""
        value, trainer = given[key], self._trainer.name
        options = dict(self._trainer.job_options(self._task.limits))
        standard = released_options(self._task.limits)
        if key not in options and key in standard:
            return "unsupported", f"the {trainer} trainer cannot honour this key; remove it"
        if key not in options:
            return "unknown_key", f"is not on the allow-list; {suggestion(key, options)}"
        if not options[key].admits(value):
            if key in standard and standard[key].admits(value):
                return "unsupported", f"the {trainer} trainer has {options[key]}, not {value}"
            return "outside_limits", f"should be {options[key]}, not {repr(value)[:60]}"
        if reason := why_inapplicable(key, given, standard | options):
            return "contradiction", reason
        return None

    def _check_stages(self, tables: object, top_level_keys: Mapping[str, Any]) -> None:
        if tables is None:
            by_prefix: dict[str, dict[str, Any]] = {"": {"method": GRPO}}
        elif isinstance(tables, list) and tables and all(isinstance(table, dict) for table in tables):
            by_prefix = {f"stage.{number}.": table for number, table in enumerate(tables, 1)}
        else:
            self._report("bad_value", "stage", "should be one or more tables, each under its own [[stage]] header")
            return
        if len(by_prefix) > self._trainer.max_stages:
            most = self._trainer.max_stages
            message = f"the job has {len(by_prefix)} stages, and the {self._trainer.name} trainer runs at most {most}"
            self._report("unsupported", "stage", message)
        for prefix, table in by_prefix.items():
            if stage := self._check_stage(prefix, table, top_level_keys):
                self.stages[prefix] = stage
        if self.stages:
            self._combine_stages(list(self.stages.values()))

    def _check_stage(self, prefix: str, table: Mapping[str, Any], top_level_keys: Mapping[str, Any]) -> Stage | None:
        stage_class = self._find_method(table.get("method"), prefix)
        if stage_class is None:
            return None
        inherited = {
            name: value
            for name, value in self.settings.model_dump().items()
            if name in stage_class.model_fields
            and (name in top_level_keys or stage_class.model_fields[name].is_required())
        }
        try:
            stage = stage_class.model_validate({**inherited, **table})
        except ValidationError as error:
            self._report_invalid(stage_class, error, prefix)
            return None
        if self._report_above_limits(stage, prefix):
            return None
        self._check_rubric_weights(getattr(stage, "rubric", {}) if "rubric" in table else {}, prefix)
        for name, message in stage.problems():
            self._report("cannot_learn", prefix + name, message)
        for key, message in self._trainer.check_settings(self.settings.for_stage(stage)):
            self._report("cannot_learn", key, message)
        return stage

    def _find_method(self, method: object, prefix: str) -> type[Stage] | None:
        allowed, implemented = self._task.methods, self._trainer.methods
        key = f"{prefix}method" if prefix else "stage"
        if not isinstance(method, str):
            given = "is required" if method is None else f"should be text, not {repr(method)[:60]}"
            self._report("bad_value", key, f"{given}; choose from {', '.join(allowed)}")
        elif method not in allowed:
            message = f"this task does not allow the method {method[:60]}; use a [[stage]] with {' or '.join(allowed)}"
            self._report("outside_limits", key, message)
        elif method not in implemented:
            message = f"the {self._trainer.name} trainer has the methods {', '.join(implemented)}, not {method}"
            self._report("unsupported", key, message)
        else:
            return implemented[method]
        return None

    def _combine_stages(self, stages: list[Stage]) -> None:
        """Give `self.settings` its stages in canonical form, and check their totals."""
        self.settings = self.settings.with_stages(stages)
        limits, budget = self._task.limits, self._task.token_budget
        key = "steps" if "" in self.stages else "stage"
        if self.settings.steps > limits.max_steps:
            message = f"the stages have {self.settings.steps} steps in all, and this task's limit is {limits.max_steps}"
            self._report("outside_limits", key, message)
        elif (tokens := self.settings.most_tokens(limits)) > budget:
            message = f"steps x batch_size x the context is {tokens} tokens, and the compute budget is {budget}"
            self._report("outside_limits", key, message)

    def _report_invalid(self, model: type[JobSettings | Stage], error: ValidationError, prefix: str) -> list[str]:
        """Report each invalid value, and return the names of their keys."""
        names: list[str] = []
        for key, message in describe_errors(model, error):
            code = "unknown_key" if message.startswith("unknown key") else "bad_value"
            self._report(code, (prefix + ".".join(key)).rstrip("."), message)
            names += key[:1]
        return names

    def _report_above_limits(self, settings: JobSettings | Stage, prefix: str) -> list[str]:
        """Report each value that is above the task's limit, and return the names of their keys."""
        names = []
        for name, ceiling in self._task.limits.ceilings().items():
            value = getattr(settings, name, 0)
            if value > ceiling:
                self._report("outside_limits", prefix + name, f"{value} is above this task's limit of {ceiling:g}")
                names.append(name)
        return names

    def _check_rubric_weights(self, weights: Mapping[str, float], prefix: str) -> None:
        for name, weight in weights.items():
            if abs(weight) > _MAX_RUBRIC_WEIGHT:
                message = f"a weight must be from -{_MAX_RUBRIC_WEIGHT} to {_MAX_RUBRIC_WEIGHT}"
                self._report("outside_limits", f"{prefix}rubric.{name}", message)
