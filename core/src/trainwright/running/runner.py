"""The one runner: train, then evaluate. It reads a bundle from a folder and writes the result beside it."""

import asyncio
import contextlib
import functools
import importlib
import json
import os
import shutil
import threading
import time
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from trainwright.disk import append_line, write_atomically
from trainwright.errors import InfrastructureFault, JobFault, TrainwrightError
from trainwright.jobs.bundle import Bundle, Fault, Progress, Result, Trained
from trainwright.jobs.evaluation import evaluate
from trainwright.jobs.folder import DEV_TRANSCRIPTS, TRAINED_ON, TRAINING, JobFolder
from trainwright.jobs.job import Job
from trainwright.jobs.recipe import Recipe
from trainwright.jobs.training import Bench, Training
from trainwright.jobs.weights import unpack_adapter
from trainwright.log import redact
from trainwright.plugins.registry import Registry
from trainwright.plugins.task_loading import family_of
from trainwright.portable.environment import Environment
from trainwright.portable.sandbox import EnvironmentFault, Sandbox, SandboxUnavailable
from trainwright.tasks.family import rules_for
from trainwright.tasks.splits import overlap


def run_bundle(folder: Path) -> bool:
    """Run the bundle in `folder`. Give it a process of its own: at the time limit it ends the process.

    Returns whether the process is fit to run another.
    """
    runner = _Runner(folder)
    try:
        result = asyncio.run(runner.run())
    except Exception as error:
        print(redact(traceback.format_exc()), flush=True)
        result = Result(fault=_blame(error, runner.stage))
    runner.finish(result)
    return runner.stays_warm and not result.fault


def _blame(error: Exception, stage: str) -> Fault:
    if isinstance(error, EnvironmentFault):
        return Fault(kind="job", message=f"environment.py{f':{error.line}' if error.line else ''}: {error}")
    explained = isinstance(error, TrainwrightError | SandboxUnavailable)
    message = redact(str(error) if explained else f"{type(error).__name__} while {stage}: {error}")[:1000]
    if stage != TRAINING or isinstance(error, InfrastructureFault | SandboxUnavailable | OSError):
        return Fault(kind="infrastructure", message=message)
    if isinstance(error, JobFault | MemoryError):
        return Fault(kind="job", message=message)
    return Fault(kind="unexplained", message=message)


class _Runner:
    def __init__(self, folder: Path) -> None:
        self.folder = JobFolder(folder.absolute())
        self.stage, self.stays_warm = "starting", True
        self._since = time.monotonic()

    async def run(self) -> Result:
        self._enter("loading")
        self.bundle = bundle = Bundle.model_validate_json(self.folder.bundle.read_bytes())
        self.registry = Registry(map(importlib.import_module, bundle.plugins))
        family = family_of(bundle.task, self.registry)
        self.rules = rules_for(family, bundle.task, bundle.model)
        trained = await self._train_once(bundle.job) if bundle.job and bundle.trains else None

        total = len(bundle.items)
        adapter = self.folder.adapter if trained else None
        if bundle.adapter_of:
            unpack_adapter(bundle.adapter, adapter := self.folder.scratch)
        if trained:
            self._enter("evaluating", total)
        async with self._build("evaluator", bundle.evaluator).serve(
            bundle.model, adapter, bundle.task.limits
        ) as serving:
            self._enter("evaluating", total)
            graded = await evaluate(family, bundle.items, self.rules, serving, lambda done: self._advance(done, total))
        lines = (
            json.dumps({"index": index, "item": item, "score": score, **rollout.as_json()}) + "\n"
            for index, (item, (score, rollout)) in enumerate(zip(bundle.items, graded, strict=True))
        )
        kept = self.folder.outputs / DEV_TRANSCRIPTS if bundle.split == "dev" else self.folder.transcripts
        write_atomically(kept, "".join(lines))
        return Result(scores=tuple(score for score, _ in graded), trained=trained, hardware=serving.hardware)

    async def _train_once(self, job: Job) -> Trained:
        """A runner that was stopped during the evaluation does not train again."""
        marker = self.folder.trained
        if not marker.exists():
            self.folder.metrics.unlink(missing_ok=True)
            for left_over in (self.folder.adapter, self.folder.scratch, self.folder.logs):
                shutil.rmtree(left_over, ignore_errors=True)
            write_atomically(marker, (await self._train(job)).model_dump_json())
        return Trained.model_validate_json(marker.read_bytes())

    async def _train(self, job: Job) -> Trained:
        bundle, steps = self.bundle, job.settings.steps
        trainer = self._build("inner_trainer", bundle.trainer or {})
        trainer.prepare(bundle.model)

        def on_step(metrics: dict[str, Any]) -> None:
            append_line(self.folder.metrics, {**metrics, "seconds": time.monotonic() - self._since})
            print(f"step {metrics['step']}/{steps}: reward {metrics['reward']:.3f}", flush=True)
            self._advance(metrics["step"], steps, metrics["reward"])

        recipe = Recipe(job=job, model=bundle.model, limits=bundle.task.limits, seed=bundle.seed, rules=self.rules)
        scratch, unsafe = self.folder.scratch, bundle.unsafe_no_sandbox
        with contextlib.ExitStack() as stack:
            scratch.mkdir()
            stack.callback(shutil.rmtree, scratch, ignore_errors=True)
            sandbox = stack.enter_context(
                contextlib.closing(Sandbox(job.files, unsafe=unsafe, parent=self.folder.path))
            )
            self._start_clock(steps)
            try:
                off_the_clock = functools.partial(self._off_the_clock, steps)
                bench = Bench(Environment(sandbox), scratch, self.folder.logs, unsafe, on_step, off_the_clock)
                await trainer.train(training := Training(recipe, bench), self.folder.adapter)
            finally:
                self._stop_clock()
            seconds = time.monotonic() - self._since
            if bundle.split == "dev":
                write_atomically(self.folder.outputs / TRAINED_ON, json.dumps(sorted(training.seen)))
            return Trained(
                seconds=seconds,
                tokens=training.tokens,
                tool_errors=training.tool_errors,
                overlap=overlap(bundle.items, training.seen),
                sandbox=sandbox.layers,
            )

    def _start_clock(self, steps: int) -> None:
        seconds = self.bundle.task.limits.train_seconds

        def expire() -> None:
            try:
                self.finish(Result(fault=Fault(kind="job", message=f"training ran past its limit of {seconds:g} s")))
            finally:
                os._exit(0)  # The trainer may be deep in native code, where no exception reaches it.

        self._enter(TRAINING, steps)
        self._timer = threading.Timer(seconds, expire)
        self._timer.start()

    def _stop_clock(self) -> None:
        self._timer.cancel()
        self._timer.join()

    @contextlib.contextmanager
    def _off_the_clock(self, steps: int) -> Iterator[None]:
        self._stop_clock()
        self._enter("loading")
        yield
        self._start_clock(steps)

    def _build(self, kind: str, table: Mapping[str, Any]) -> Any:
        plugin = self.registry.get(kind, table["type"])
        self.stays_warm &= plugin.stays_warm
        return plugin(plugin.Config(**{key: value for key, value in table.items() if key != "type"}))

    def _enter(self, stage: str, steps: int | None = None) -> None:
        self.stage, self._since = stage, time.monotonic()
        print(stage, flush=True)
        self._advance(0 if steps else None, steps)

    def _advance(self, step: int | None, steps: int | None, reward: float | None = None) -> None:
        left = (time.monotonic() - self._since) * (steps - step) / step if step and steps else None
        progress = Progress(stage=self.stage, step=step, steps=steps, reward=reward, seconds_left=left)
        write_atomically(self.folder.progress, progress.model_dump_json())

    def finish(self, result: Result) -> None:
        print(result.fault.message if result.fault else f"score {result.mean:.3f}", flush=True)
        write_atomically(self.folder.result, result.model_dump_json())
