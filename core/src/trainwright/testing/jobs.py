"""What providers, ladders, inner trainers and evaluators must do."""

import asyncio
import base64
import json
import subprocess
import sys
from collections.abc import Awaitable
from typing import Any

import pytest

from trainwright.errors import InfrastructureFault
from trainwright.jobs.bundle import Bundle
from trainwright.jobs.folder import JobFolder
from trainwright.jobs.result import Result
from trainwright.scheduler.provider import Handle, Provider
from trainwright.tasks.splits import draw
from trainwright.tasks.task import Model
from trainwright.testing import fakes as toys
from trainwright.testing.suite import Suite

_PATIENCE_SECONDS = 240


class _BundleSuite(Suite):
    model = Model(name="toy", dialect="compact")

    def bundle(self, *, job: bool = True, evaluator: Any = None, trainer: Any = None) -> Bundle:
        family = toys.ToyFamily()
        task = self.engine().task().model_copy(update={"models": (self.model,)})
        files = {**family.starter(task), "job.toml": task.job_toml(steps=2, batch_size=4, group_size=2)}
        return Bundle(
            task=task,
            model=self.model,
            items=tuple(draw(family, task.level, "hidden", 16, "conformance")),
            job=self.validate(files, family, task).job if job else None,
            evaluator=evaluator or {"type": "toy"},
            trainer=trainer or {"type": "toy"},
            plugins=(toys.__name__,),
        )

    def run(self, bundle: Bundle, name: str) -> tuple[Result, JobFolder]:
        folder = JobFolder(self.folder / name)
        folder.prepare(bundle)
        code = "import pathlib, sys, trainwright; trainwright.run_bundle(pathlib.Path(sys.argv[1]))"
        subprocess.run([sys.executable, "-c", code, folder.path], check=True, timeout=_PATIENCE_SECONDS)
        return folder.collect(self.folder / f"{name}-collected"), folder


class ProviderSuite(_BundleSuite):
    """For providers that really run their bundles."""

    kind = "provider"
    _made: tuple[Provider, ...] = ()

    def provider(self) -> Provider:
        """A new object on the same state, as after a restart."""
        provider: Provider = self.build(self.folder / "provider")
        self._made = (*self._made, provider)
        return provider

    def drive(self, check: Awaitable[None]) -> None:
        async def and_close() -> None:
            try:
                await check
            finally:
                for provider in self._made:
                    await provider.close()

        asyncio.run(and_close())

    async def finish(self, provider: Provider, handle: Handle) -> Result:
        async with asyncio.timeout(_PATIENCE_SECONDS):
            while await provider.poll(handle) is not None:
                await asyncio.sleep(0.05)
        (self.folder / "collected").mkdir(exist_ok=True)
        return await provider.collect(handle, self.folder / "collected")

    @pytest.mark.parametrize(("job", "skill"), [(False, 25), (True, 75)], ids=["baseline", "job"])
    def test_it_brings_back_the_runners_scores_and_files(self, job: bool, skill: int) -> None:
        async def check(provider: Provider, bundle: Bundle) -> None:
            assert provider.capacity() >= 1
            result = await self.finish(provider, handle := await provider.start(bundle, "key-1"))
            assert result.scores == tuple(toys.knows(item["answer"], skill) for item in bundle.items), result.fault
            await provider.cancel(handle)
            assert await provider.recover() == {}

        self.drive(check(self.provider(), self.bundle(job=job)))
        names = ["job.log", "hidden_eval.jsonl", *["metrics.jsonl", "adapter/skill"] * job]
        assert [name for name in names if not (self.folder / "collected" / name).is_file()] == []

    def test_an_adapter_that_comes_with_its_bundle_is_scored_and_not_trained(self) -> None:
        # As large as a real one, since a bundle is otherwise small.
        files = {"skill": b"50", "weights": bytes(range(256)) * (1 << 15)}
        adapter = {name: base64.b64encode(content).decode() for name, content in files.items()}

        async def check(provider: Provider, bundle: Bundle) -> None:
            result = await self.finish(provider, handle := await provider.start(bundle, "key-1"))
            await provider.cancel(handle)
            assert result.scores == tuple(toys.knows(item["answer"], 50) for item in bundle.items), result.fault

        self.drive(check(self.provider(), self.bundle().model_copy(update={"adapter_of": "key", "adapter": adapter})))

    def test_a_restart_finds_a_job_and_never_runs_it_twice(self) -> None:
        async def check(first: Provider, second: Provider, bundle: Bundle) -> None:
            handle = json.loads(json.dumps(await first.start(bundle, "key-1")))
            assert await second.recover() == {"key-1": handle}
            assert await second.start(bundle, "key-1") == handle
            result = await self.finish(second, handle)
            assert await self.finish(second, await second.start(bundle, "key-1")) == result
            assert result.scores
            await first.cancel(handle)

        self.drive(check(self.provider(), self.provider(), self.bundle(trainer={"type": "toy", "seconds": 1})))
        assert (self.folder / "collected/job.log").read_text().count("toy training began") == 1

    def test_a_failed_job_is_a_result_and_not_an_exception(self) -> None:
        async def check(provider: Provider, bundle: Bundle) -> None:
            result = await self.finish(provider, handle := await provider.start(bundle, "key-1"))
            await provider.cancel(handle)
            assert (result.fault and result.fault.kind, result.scores) == ("job", None)

        self.drive(check(self.provider(), self.bundle(trainer={"type": "toy", "fail": True})))

    def test_cancelling_stops_a_job_and_may_be_repeated(self) -> None:
        async def check(provider: Provider, bundle: Bundle) -> None:
            handle = await provider.start(bundle, "key-1")
            assert await provider.poll(handle) is not None
            for _ in range(2):
                await provider.cancel(handle)
            assert await provider.recover() == {}
            try:
                assert await provider.poll(handle) is None
            except InfrastructureFault:
                return  # It no longer knows the job, which is as good.

        self.drive(check(self.provider(), self.bundle(trainer={"type": "toy", "seconds": 120})))


class InnerTrainerSuite(_BundleSuite):
    """Set `model` to one that the trainer can load, and `evaluator` to a table for one that reads its adapters."""

    kind = "inner_trainer"
    evaluator: Any = None

    def test_it_reports_each_step_and_saves_what_the_evaluator_loads(self) -> None:
        result, folder = self.run(self.bundle(trainer=self.table(), evaluator=self.evaluator), "job")
        assert result.fault is None
        assert result.trained and result.trained.tokens > 0
        assert [json.loads(line)["step"] for line in folder.metrics.read_text().splitlines()] == [1, 2]
        assert list(folder.adapter.iterdir())

    def test_an_environment_that_raises_is_the_jobs_fault(self) -> None:
        bundle = self.bundle(trainer=self.table(), evaluator=self.evaluator)
        assert bundle.job
        bundle.job.files["environment.py"] += "\nRUBRIC = [lambda task, rollout: 1 / 0]\n"
        fault = self.run(bundle, "job")[0].fault
        assert fault and (fault.kind, "ZeroDivisionError" in fault.message) == ("job", True)


class EvaluatorSuite(_BundleSuite):
    """Set `model` to one that the evaluator can load."""

    kind = "evaluator"

    def test_it_is_greedy_and_names_its_hardware(self) -> None:
        bundle = self.bundle(job=False, evaluator=self.table())
        (first, one), (_, other) = self.run(bundle, "one"), self.run(bundle, "other")
        assert first.fault is None
        assert first.hardware
        assert one.transcripts.read_text() == other.transcripts.read_text()

    def test_an_adapter_that_it_cannot_read_is_never_scored_as_the_base_model(self) -> None:
        result, _ = self.run(self.bundle(evaluator=self.table()), "job")
        assert (result.fault and result.fault.kind, result.scores) == ("infrastructure", None)


class LadderSuite(Suite):
    kind = "ladder"

    def test_it_orders_the_rungs_without_inventing_or_changing_any(self) -> None:
        usual = {"count": 2, "cloud": "secure", "max_usd_per_hour": None}
        rungs = [
            {**usual, "gpu": "NVIDIA A40", "usd_per_hour": 0.98, "seconds_per_job": 700},
            {**usual, "gpu": "NVIDIA RTX A5000", "usd_per_hour": 0.54, "seconds_per_job": None},
        ]
        ordered = self.build().order(json.loads(json.dumps(rungs)))
        assert sorted(map(dict, ordered), key=lambda rung: str(rung["gpu"])) == rungs
