"""Copies each outer step's metrics to Weights & Biases, if `outer.wandb_project` is set.

The home remains the record of a run, so a failure here only causes a warning.
"""

import contextlib
import importlib.util
from collections.abc import Iterator
from typing import Any

from trainwright import ConfigError, Run, Settings, Step, get_logger, hookimpl, redact

_STEP_AXIS = "outer_step"

_remote_runs: dict[str, Any] = {}
"""The open Weights & Biases run of each training run, by the training run's id."""

log = get_logger("wandb")


@hookimpl
def check_run(settings: Settings) -> None:
    if settings.outer.wandb_project and not importlib.util.find_spec("wandb"):
        raise ConfigError("outer.wandb_project is set, but wandb is not installed: pip install wandb")


@hookimpl
def on_run_start(run: Run) -> None:
    project = run.settings.outer.wandb_project
    if not project:
        return
    with _warn_on_failure():
        import wandb

        # The user asked only for metrics, so neither the code nor the console, which shows agents' text, is uploaded.
        metrics_only = wandb.Settings(console="off", disable_git=True, save_code=False, silent=True)
        config = run.settings.model_dump(mode="json", exclude={"home", "agent"}, exclude_none=True)
        remote = wandb.init(
            project=project,
            id=run.id,
            name=run.id,
            resume="allow",
            dir=run.folder,
            config=config,
            settings=metrics_only,
        )
        _remote_runs[run.id] = remote
        # The service's own step counter can only rise, but a held-out score may arrive after later steps.
        remote.define_metric("*", step_metric=_STEP_AXIS)


@hookimpl
def on_step_end(run: Run, step: Step) -> None:
    if run.id not in _remote_runs:
        return
    summary = run.summary()
    steps_before_warm_start = len(summary["arc"]) - len(summary["steps"])
    totals = step.model_dump(include={"mean_reward", "held_out_reward", "episodes"}, exclude_none=True)
    row = {_STEP_AXIS: steps_before_warm_start + step.step, "simulated": int(step.simulated), **totals, **step.metrics}
    with _warn_on_failure():
        _remote_runs[run.id].log(row)


@hookimpl
def on_run_end(run: Run) -> None:
    if run.id in _remote_runs:
        with _warn_on_failure():
            _remote_runs.pop(run.id).finish()


@contextlib.contextmanager
def _warn_on_failure() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning("metrics are not reaching Weights & Biases", cause=redact(str(error)))
