"""Fine-tunes a new agent on demonstrations of random jobs, before the outer loop begins.

No job is run or scored. Imitation teaches the agent how to write and submit a job, not which jobs are good.
"""

import os
import random
import time
from pathlib import Path

import torch

from trainwright import ConfigError, Engine, HyperparameterPolicy, Policy, Progress, Task, grid_points
from trainwright_torch.agent import DemonstrationPolicy
from trainwright_torch.config import OuterConfig
from trainwright_torch.grpo import supervised_step
from trainwright_torch.learner import Learner
from trainwright_torch.model_thread import in_model_thread
from trainwright_torch.samples import Sample, samples_from_turns

_STEPS_PER_REPORT = 5


async def imitate_random_jobs(engine: Engine, learner: Learner, config: OuterConfig, state_file: Path) -> None:
    """Train the learner's new adapter. Every step is saved in `state_file`, from which a later call continues."""
    parameters, total_steps = learner.trainable_parameters(), config.warm_start_steps
    optimizer = torch.optim.AdamW(parameters, lr=config.warm_start_learning_rate, weight_decay=0)
    first_step = _restore(state_file, parameters, optimizer) if state_file.exists() else 0
    started = time.monotonic()
    for step in range(first_step, total_steps):
        if step % _STEPS_PER_REPORT == 0:
            steps_done = step - first_step
            seconds_left = (time.monotonic() - started) * (total_steps - step) / steps_done if steps_done else None
            engine.on_progress(
                "", Progress(stage="warm start", step=step, steps=total_steps, seconds_left=seconds_left)
            )
        samples = []
        for number in range(step * config.warm_start_batch, (step + 1) * config.warm_start_batch):
            samples += await _record_demonstration(engine, learner, config, number)
        optimizer.param_groups[0]["lr"] = config.warm_start_learning_rate * (1 - step / total_steps)
        await in_model_thread(supervised_step, learner, optimizer, samples)
        await in_model_thread(_save, state_file, step + 1, parameters, optimizer)


async def _record_demonstration(engine: Engine, learner: Learner, config: OuterConfig, number: int) -> list[Sample]:
    task, _ = engine.run.group(number)
    teacher = _teacher(engine, task, config, engine.run.seed("demonstration", number))
    call_format = engine.registry.get("call_format", learner.source.call_format)()
    policy = DemonstrationPolicy(teacher, learner, config.profile(learner.source), call_format)
    await engine.rehearse(task, policy)
    return samples_from_turns(policy.transcript.turns, advantage=1.0)


def _teacher(engine: Engine, task: Task, config: OuterConfig, seed: int) -> Policy:
    if config.interface == "files":
        return engine.policy(task, seed, agent="search")
    points = [point for point in grid_points(engine.settings.grid) if point.fits(task)]
    if not points:
        raise ConfigError(f"{task.name} allows no point of the grid: check its methods and limits against [grid]")
    return HyperparameterPolicy("grid", random.Random(seed).choice(points))


def _save(path: Path, steps: int, parameters: list[torch.nn.Parameter], optimizer: torch.optim.Optimizer) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".draft").open("wb") as draft:
        torch.save({"steps": steps, "parameters": parameters, "optimizer": optimizer.state_dict()}, draft)
        draft.flush()
        os.fsync(draft.fileno())
    path.with_suffix(".draft").replace(path)


def _restore(path: Path, parameters: list[torch.nn.Parameter], optimizer: torch.optim.Optimizer) -> int:
    state = torch.load(path, map_location="cpu", weights_only=True)
    for parameter, saved in zip(parameters, state["parameters"], strict=True):
        parameter.data.copy_(saved.data)
    optimizer.load_state_dict(state["optimizer"])
    return int(state["steps"])
