"""A copy of each step's metrics in Weights & Biases. The home stays the record, so no failure here ends a run."""

import contextlib
import importlib.util
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from trainwright.errors import ConfigError
from trainwright.log import get_logger, redact
from trainwright.store.records import Step

_AXIS = "outer_step"

log = get_logger("tracking")


def check_tracking(project: str | None) -> None:
    if project and not importlib.util.find_spec("wandb"):
        raise ConfigError("outer.wandb_project is set, but wandb is not installed: pip install wandb")


@contextlib.contextmanager
def tracking(
    project: str | None, folder: Path, settings: dict[str, Any], offset: int
) -> Iterator[Callable[[Step], None]]:
    """Yields what is to be told of each step. `offset` counts the steps before a warm start."""
    remote: Any = None

    def send(step: Step) -> None:
        figures = step.model_dump(include={"mean_reward", "held_out_reward", "episodes"}, exclude_none=True)
        if remote:
            with _only_warning():
                remote.log({_AXIS: offset + step.step, "simulated": int(step.simulated), **figures, **step.metrics})

    if project:
        with _only_warning():
            import wandb

            # The console holds what agents wrote, and neither it nor the code was asked for.
            quiet = wandb.Settings(console="off", disable_git=True, save_code=False, silent=True)
            name = folder.name
            remote = wandb.init(
                project=project, id=name, name=name, resume="allow", dir=folder, config=settings, settings=quiet
            )
            # Its own step may only rise, and a held-out score can come after later steps.
            remote.define_metric("*", step_metric=_AXIS)
    try:
        yield send
    finally:
        if remote:
            with _only_warning():
                remote.finish()


@contextlib.contextmanager
def _only_warning() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning("metrics are not reaching Weights & Biases", cause=redact(str(error)))
