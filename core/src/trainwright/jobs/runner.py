"""The runner, which serves one bundle on whichever machine a provider has chosen.

It reads the bundle from a job folder, trains and evaluates as the bundle asks, and writes the result into that folder.
"""

import asyncio
import contextlib
import functools
import importlib
import json
import math
import os
import shutil
import time
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from trainwright.disk import write_atomically
from trainwright.errors import TrainwrightError
from trainwright.jobs.blame import fault_in_training
from trainwright.jobs.bundle import Bundle, write_inline_weights
from trainwright.jobs.call_formats import call_format_of
from trainwright.jobs.checkpoints import JobCheckpoints
from trainwright.jobs.environments import environment_type_of
from trainwright.jobs.evaluation import attempt_items
from trainwright.jobs.folder import DEV_TRANSCRIPTS, TRAINED, TRAINED_ON, TRAINING, JobFolder
from trainwright.jobs.job import Job
from trainwright.jobs.pace import Pace
from trainwright.jobs.recipe import recipe_for
from trainwright.jobs.result import Fault, Progress, Result, Trained
from trainwright.jobs.trainer import with_options_of
from trainwright.jobs.training import Training, TrainingContext
from trainwright.jobs.weights import hash_weights
from trainwright.json_lines import append_json_line, write_json_lines
from trainwright.log import redact
from trainwright.registry import Registry
from trainwright.rollout.environment import EnvironmentFault
from trainwright.sandbox.clock import FairClock
from trainwright.sandbox.errors import SandboxUnavailable
from trainwright.sandbox.host import Sandbox
from trainwright.sandbox.isolated import isolating_in
from trainwright.tasks.family import evaluation_rules
from trainwright.tasks.loading import family_of
from trainwright.tasks.splits import overlap
from trainwright.tasks.task import SFT


def run_bundle(folder: Path) -> bool:
    """Serve the bundle in a job folder, and return whether this process may be reused for another bundle.

    Call this in a process of its own, because it ends the process if training passes its time limit.
    """
    runner = _Runner(JobFolder(folder.absolute()))
    try:
        with isolating_in(runner.folder.path):
            result = asyncio.run(runner.run())
    except Exception as error:
        with contextlib.suppress(OSError):  # The log may be on a full disk.
            print(redact(traceback.format_exc()), flush=True)
        result = Result(fault=runner.classify(error), trained=runner.trained)
    runner.write_result(result)
    return runner.stays_warm and not result.fault


class _Runner:
    def __init__(self, folder: JobFolder) -> None:
        self.folder = folder
        self.stays_warm = True
        self.trained: Trained | None = None
        self._activity = "starting"
        self._activity_began = time.monotonic()
        self._code_file = ""
        self._most_training_seconds = math.inf
        """When the stages will have ended by themselves, if each of them has a `max_seconds`."""
        self._seconds_trained = 0.0
        """The job's clock at its latest step. The clock continues from here after a checkpoint or a pause."""
        self._ticking = contextlib.ExitStack()
        self._steps_are_done = False
        self._warning: str | None = None

    async def run(self) -> Result:
        self._begin("loading")
        self.bundle = bundle = Bundle.model_validate_json(self.folder.bundle.read_bytes())
        self.registry = Registry(map(importlib.import_module, bundle.plugins))
        Sandbox.unsafe_by_default = bundle.unsafe_no_sandbox
        self.family = family_of(bundle.task, self.registry)
        self.rules = await evaluation_rules(self.family, bundle.task, bundle.model)

        weights = None
        if bundle.job and bundle.trains:
            self.trained = await self._train_unless_done(bundle.job)
            weights = self.folder.adapter
        elif bundle.adapter_of:
            weights = self.folder.weights
            write_inline_weights(bundle, weights)
        if not bundle.items:
            return Result(scores=(), trained=self.trained)
        return await self._evaluate(weights)

    async def _train_unless_done(self, job: Job) -> Trained:
        """Train, unless an earlier runner in this folder finished training and was stopped afterwards."""
        if not self.folder.trained.exists():
            self.folder.metrics.unlink(missing_ok=True)
            for left_over in (self.folder.adapter, self.folder.scratch, self.folder.logs):
                shutil.rmtree(left_over, ignore_errors=True)
            write_atomically(self.folder.trained, (await self._train(job)).model_dump_json())
        trained = Trained.model_validate_json(self.folder.trained.read_bytes())
        trained = trained.model_copy(update={"weights": hash_weights(self.folder.adapter)})
        # With this copy among the outputs, the weights are kept even if the process dies during the evaluation.
        write_atomically(self.folder.outputs / TRAINED, trained.model_dump_json())
        return trained

    async def _train(self, job: Job) -> Trained:
        bundle, folder, steps = self.bundle, self.folder, job.settings.steps
        self._most_training_seconds = sum(getattr(stage, "max_seconds", math.inf) for stage in job.settings.stages)
        self._pace = Pace(job.settings.stages, bundle.task.limits.train_seconds)
        trainer = self._build("inner_trainer", bundle.trainer or {})
        trainer.prepare(bundle.model)
        environment_type = environment_type_of(bundle.task, self.registry)
        environment_type.prepare()
        self._code_file = environment_type.code_file
        recipe = recipe_for(bundle.task, job, bundle.model, bundle.seed, self.rules)
        recipe = recipe.model_copy(update={"guest": environment_type.guest()})
        with contextlib.ExitStack() as stack:
            folder.scratch.mkdir()
            stack.callback(shutil.rmtree, folder.scratch, ignore_errors=True)
            checkpoints = JobCheckpoints(folder) if trainer.resumes else None
            if checkpoints:
                checkpoints.restore()
                self._seconds_trained = checkpoints.history.seconds
            self._start_clock(steps)
            stack.callback(self._stop_clock)
            unsafe = bundle.unsafe_no_sandbox
            environment = environment_type.open(job.files, unsafe_no_sandbox=unsafe, scratch=folder.path)
            stack.callback(environment.close)
            context = TrainingContext(
                environment=environment,
                scratch=folder.scratch,
                logs=folder.logs,
                unsafe_no_sandbox=unsafe,
                on_step=functools.partial(self._record_step, steps),
                off_the_clock=functools.partial(self._off_the_clock, steps),
                methods=trainer.methods,
                checkpoints=checkpoints,
                call_format=call_format_of(bundle.model, self.registry),
            )
            training = Training(with_options_of(trainer, recipe), context)
            await trainer.train(training, folder.adapter)
            self._stop_clock()
            seconds = self._clock.read()
        self._begin("saving")
        write_atomically(folder.outputs / TRAINED_ON, json.dumps(sorted(training.seen)))
        return Trained(
            seconds=seconds,
            tokens=training.tokens,
            tool_errors=training.tool_errors,
            overlap=overlap(bundle.items, training.seen),
            sandbox=environment.sandbox_layers,
        )

    async def _evaluate(self, weights: Path | None) -> Result:
        bundle, total = self.bundle, len(self.bundle.items)
        if self.trained:
            self._begin("evaluating", total)
        evaluator = self._build("evaluator", bundle.evaluator)
        async with evaluator.serve(bundle.model, weights, bundle.task.limits) as serving:
            self._begin("evaluating", total)
            on_progress = functools.partial(self._write_progress, steps=total)
            serving = serving.for_model(bundle.model, self.registry)
            attempts = await attempt_items(self.family, bundle.items, self.rules, serving, on_progress)
        seconds = self._seconds_in_activity()
        scores = tuple(attempt.score(self.family) for attempt in attempts)
        transcripts = [
            {"index": index, "item": bundle.items[index], "score": scores[index], **attempt.rollout.as_json()}
            for index, attempt in enumerate(attempts)
        ]
        path = self.folder.outputs / DEV_TRANSCRIPTS if bundle.split == "dev" else self.folder.transcripts
        write_json_lines(path, transcripts)
        return Result(scores=scores, trained=self.trained, hardware=serving.hardware, eval_seconds=seconds)

    def classify(self, error: Exception) -> Fault:
        """Decide whose fault an exception is. Only a failure during training can be the job's."""
        if isinstance(error, EnvironmentFault):
            place = f"{self._code_file}:{error.line}" if error.line else self._code_file
            message = f"{place}: {error}"
        elif isinstance(error, TrainwrightError | SandboxUnavailable):
            message = redact(str(error))[:1000]
        else:
            message = redact(f"{type(error).__name__} while {self._activity}: {error}")[:1000]
        if self._activity != TRAINING and not isinstance(error, EnvironmentFault):
            return Fault(kind="infrastructure", message=message)
        return fault_in_training(error, message, self.folder.path, steps_are_done=self._steps_are_done)

    def write_result(self, result: Result) -> None:
        if result.fault:
            print(result.fault.message, flush=True)
        elif result.scores:
            print(f"score {result.mean:.3f}", flush=True)
        write_atomically(self.folder.result, result.model_dump_json())

    def _start_clock(self, steps: int) -> None:
        seconds = self.bundle.task.limits.train_seconds

        def end_if_expired(now: float) -> None:
            if now <= seconds:
                return
            fault = Fault(kind="job", message=f"training ran past its limit of {seconds:g} s")
            try:
                self.write_result(Result(fault=fault))
            finally:
                os._exit(0)  # The trainer may be deep in native code, where no exception would reach it.

        self._begin(TRAINING, steps)
        self._activity_began -= self._seconds_trained
        self._clock = FairClock(self._seconds_trained)
        self._ticking.enter_context(self._clock.ticking(end_if_expired))

    def _stop_clock(self) -> None:
        self._ticking.close()

    @contextlib.contextmanager
    def _off_the_clock(self, steps: int) -> Iterator[None]:
        self._stop_clock()
        self._begin("loading")
        yield
        self._start_clock(steps)

    def _build(self, kind: str, table: Mapping[str, Any]) -> Any:
        plugin = self.registry.build(kind, table)
        self.stays_warm &= plugin.stays_warm
        return plugin

    def _record_step(self, steps: int, metrics: dict[str, Any]) -> None:
        step_began = self._seconds_trained
        if self._activity == TRAINING:
            self._seconds_trained = self._clock.read()
        line = {**metrics, "seconds": self._seconds_trained}
        append_json_line(self.folder.metrics, line)
        self._steps_are_done = metrics["step"] == steps
        if (warning := self._pace.warning(line, step_began)) and not self._warning:
            self._warning = warning
            print(f"warning: {warning}", flush=True)
        name = "loss" if metrics.get("method") == SFT and "loss" in metrics else "reward"
        print(f"step {metrics['step']}/{steps}: {name} {metrics[name]:.3f}", flush=True)
        self._write_progress(metrics["step"], steps, metrics["reward"], metrics["loss"] if name == "loss" else None)

    def _begin(self, activity: str, steps: int | None = None) -> None:
        self._activity, self._activity_began = activity, time.monotonic()
        print(activity, flush=True)
        self._write_progress(0 if steps else None, steps)

    def _seconds_in_activity(self) -> float:
        return time.monotonic() - self._activity_began

    def _write_progress(
        self, step: int | None, steps: int | None, reward: float | None = None, loss: float | None = None
    ) -> None:
        seconds_left = self._seconds_in_activity() * (steps - step) / step if step and steps else None
        if seconds_left and self._activity == TRAINING:
            seconds_left = min(seconds_left, max(0.0, self._most_training_seconds - self._seconds_in_activity()))
        warning = self._warning if self._activity == TRAINING else None
        progress = Progress(
            stage=self._activity,
            step=step,
            steps=steps,
            reward=reward,
            loss=loss,
            seconds_left=seconds_left,
            warning=warning,
        )
        write_atomically(self.folder.progress, progress.model_dump_json())
