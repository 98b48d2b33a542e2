"""The conformance suites for providers, ladders, inner trainers and evaluators."""

import asyncio
import base64
import contextlib
import importlib
import json
import subprocess
import sys
import time
from collections.abc import Awaitable
from pathlib import Path
from typing import Any, ClassVar

import pytest

from trainwright.errors import InfrastructureFault
from trainwright.jobs.bundle import Bundle, evaluation_bundle
from trainwright.jobs.folder import TRAINING, JobFolder
from trainwright.jobs.result import Result
from trainwright.jobs.weights import hash_weights
from trainwright.rollout.messages import Turn
from trainwright.scheduler.provider import Handle, Provider
from trainwright.tasks.models import download_model
from trainwright.tasks.splits import draw
from trainwright.tasks.task import Limits, Model
from trainwright.testing import fakes
from trainwright.testing.suite import Suite

_TIMEOUT_SECONDS = 240
_ROUNDING_OF_LOGITS = 0.5
"""How far 16-bit arithmetic may move a logit."""
_RUN_BUNDLE = "import pathlib, sys, trainwright; trainwright.run_bundle(pathlib.Path(sys.argv[1]))"


class _BundleSuite(Suite):
    model = Model(name="toy", dialect="compact")
    """The small model that the bundles train and evaluate."""

    def bundle(self, *, job: bool = True, evaluator: Any = None, trainer: Any = None) -> Bundle:
        """Return a bundle that trains for two steps and scores 16 items. Without `job`, it scores a baseline.

        `evaluator` and `trainer` are config tables. By default they select the toy plugins.
        """
        family = fakes.ToyFamily()
        task = self.engine().task().model_copy(update={"models": (self.model,)})
        files = {**family.starter(task), "job.toml": task.job_toml(steps=2, batch_size=4, group_size=2)}
        return Bundle(
            task=task,
            model=self.model,
            items=tuple(draw(family, task.level, "hidden", 16, "conformance")),
            job=self.validate(files, family, task).job if job else None,
            evaluator=evaluator or {"type": "toy"},
            trainer=trainer or {"type": "toy"},
            plugins=(fakes.__name__,),
        )

    def run(self, bundle: Bundle, name: str) -> tuple[Result, JobFolder]:
        """Run a bundle in a new process, in a job folder called `name`. Returns the result and that folder."""
        folder = JobFolder(self.folder / name)
        folder.prepare(bundle)
        subprocess.run([sys.executable, "-c", _RUN_BUNDLE, folder.path], check=True, timeout=_TIMEOUT_SECONDS)
        return folder.collect(self.folder / f"{name}-collected"), folder


class ProviderSuite(_BundleSuite):
    """Tests a provider that really runs its bundles. A simulated provider cannot pass."""

    kind = "provider"
    seconds_to_stop: ClassVar[float] = 15
    """How long a job may go on after `cancel` has returned."""
    _made: tuple[Provider, ...] = ()

    def provider(self) -> Provider:
        """Create a provider. All providers of one test share a folder, so a second one acts as after a restart."""
        provider: Provider = self.build(self.folder / "provider")
        self._made = (*self._made, provider)
        return provider

    def drive(self, check: Awaitable[None]) -> None:
        """Run `check` in a new event loop, and then close every provider that `provider()` has created."""

        async def check_and_close() -> None:
            try:
                await check
            finally:
                for provider in self._made:
                    await provider.close()

        asyncio.run(check_and_close())

    async def finish(self, provider: Provider, handle: Handle) -> Result:
        """Wait for a job to end, collect its files into `self.folder / "collected"`, and return its result."""
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            while await provider.poll(handle) is not None:
                await asyncio.sleep(0.05)
        (self.folder / "collected").mkdir(exist_ok=True)
        return await provider.collect(handle, self.folder / "collected")

    async def _run_to_the_end(self, provider: Provider, bundle: Bundle) -> Result:
        handle = await provider.start(bundle, "key-1")
        result = await self.finish(provider, handle)
        await provider.cancel(handle)
        return result

    def _assert_collected(self, names: list[str]) -> None:
        missing = [name for name in names if not (self.folder / "collected" / name).is_file()]
        assert not missing, f"collect did not bring back {', '.join(missing)}"

    @pytest.mark.parametrize(
        ("job", "skill"), [(False, fakes.UNTRAINED_SKILL), (True, fakes.TRAINED_SKILL)], ids=["baseline", "job"]
    )
    def test_it_brings_back_the_runners_scores_and_files(self, job: bool, skill: int) -> None:
        async def check(provider: Provider, bundle: Bundle) -> None:
            assert provider.capacity() >= 1
            result = await self._run_to_the_end(provider, bundle)
            assert result.scores == _expected_scores(bundle, skill), result.fault
            assert await provider.recover() == {}

        self.drive(check(self.provider(), self.bundle(job=job)))
        expected_files = ["job.log", "hidden_eval.jsonl"]
        if job:
            expected_files += ["metrics.jsonl", "adapter/skill"]
        self._assert_collected(expected_files)

    def test_a_bundle_without_items_is_trained_and_its_weights_come_back(self) -> None:
        async def check(provider: Provider, bundle: Bundle) -> None:
            result = await self._run_to_the_end(provider, bundle)
            assert result.fault is None
            assert not result.scores
            self._assert_collected(["job.log", "metrics.jsonl", "adapter/skill"])
            assert result.trained and result.trained.weights == hash_weights(self.folder / "collected/adapter")

        provider = self.provider()
        try:
            self.drive(check(provider, self.bundle().model_copy(update={"items": ()})))
        except Exception as error:
            if provider.evaluates_after_training:  # The worker gives such a provider only bundles that have items.
                pytest.xfail(f"this must work before the provider sets evaluates_after_training = False: {error!r}")
            raise

    def test_an_adapter_that_comes_with_its_bundle_is_scored_and_not_trained(self) -> None:
        adapter = {name: base64.b64encode(content).decode() for name, content in _adapter_files(skill=50).items()}

        async def check(provider: Provider, bundle: Bundle) -> None:
            result = await self._run_to_the_end(provider, bundle)
            assert result.scores == _expected_scores(bundle, 50), result.fault

        self.drive(check(self.provider(), self.bundle().model_copy(update={"adapter_of": "key", "adapter": adapter})))

    def test_weights_in_the_home_reach_the_evaluator_and_are_left_unchanged(self) -> None:
        """A provider that sets `transfers_weights` gets only `bundle.weights_folder`, and must copy the files."""
        weights_folder = self.folder / "stored weights"
        weights_folder.mkdir()
        for name, content in _adapter_files(skill=50).items():
            (weights_folder / name).write_bytes(content)
        hash_before = hash_weights(weights_folder)

        async def check(provider: Provider, bundle: Bundle) -> None:
            if not provider.transfers_weights:
                bundle = bundle.with_inline_weights()  # The worker does the same.
            result = await self._run_to_the_end(provider, bundle)
            assert result.scores == _expected_scores(bundle, 50), result.fault

        evaluation = evaluation_bundle(self.bundle(), "key").model_copy(update={"weights_folder": weights_folder})
        self.drive(check(self.provider(), evaluation))
        assert hash_weights(weights_folder) == hash_before

    def test_a_restart_finds_a_job_and_never_runs_it_twice(self) -> None:
        async def check(first: Provider, restarted: Provider, bundle: Bundle) -> None:
            handle = json.loads(json.dumps(await first.start(bundle, "key-1")))  # A handle must survive JSON.
            assert await restarted.recover() == {"key-1": handle}
            assert await restarted.start(bundle, "key-1") == handle
            result = await self.finish(restarted, handle)
            assert await self.finish(restarted, await restarted.start(bundle, "key-1")) == result
            assert result.scores
            await first.cancel(handle)

        self.drive(check(self.provider(), self.provider(), self.bundle(trainer={"type": "toy", "seconds": 1})))
        assert (self.folder / "collected/job.log").read_text().count("toy training began") == 1

    def test_a_failed_job_is_a_result_and_not_an_exception(self) -> None:
        async def check(provider: Provider, bundle: Bundle) -> None:
            result = await self._run_to_the_end(provider, bundle)
            assert (_fault_kind(result), result.scores) == ("job", None)

        self.drive(check(self.provider(), self.bundle(trainer={"type": "toy", "fail": True})))

    def test_cancelling_stops_a_job_and_may_be_repeated(self) -> None:
        """The job writes to a file outside its folder, so the test sees whether it runs without asking the provider."""
        heartbeat = self.folder / "heartbeat"

        async def check(provider: Provider, bundle: Bundle) -> None:
            handle = await provider.start(bundle, "key-1")
            await _wait_for_heartbeat(provider, handle, heartbeat)
            await provider.cancel(handle)
            await provider.cancel(handle)
            assert await provider.recover() == {}
            with contextlib.suppress(InfrastructureFault):  # The provider may have forgotten the job.
                assert await provider.poll(handle) is None
            if not heartbeat.exists():
                pytest.skip("the job does not share this machine's files, so the test cannot see whether it stopped")
            assert await _stops_growing(heartbeat, self.seconds_to_stop), "the job still runs after cancel"

        self.drive(
            check(self.provider(), self.bundle(trainer={"type": "toy", "seconds": 120, "heartbeat": str(heartbeat)}))
        )


class InnerTrainerSuite(_BundleSuite):
    """Tests an inner trainer. Set `model` to a model that the trainer can load."""

    kind = "inner_trainer"
    evaluator: Any = None
    """The config table of an evaluator that can load the trainer's adapters. The default is the toy evaluator."""

    def test_it_reports_each_step_and_saves_what_the_evaluator_loads(self) -> None:
        result, folder = self.run(self.bundle(trainer=self.table(), evaluator=self.evaluator), "job")
        assert result.fault is None
        assert result.trained and result.trained.tokens > 0
        assert [json.loads(line)["step"] for line in folder.metrics.read_text().splitlines()] == [1, 2]
        assert list(folder.adapter.iterdir())

    def test_an_environment_that_raises_is_the_jobs_fault(self) -> None:
        bundle = self.bundle(trainer=self.table(), evaluator=self.evaluator)
        assert bundle.job
        # The rubric is broken after validation, which would have refused it.
        bundle.job.files["environment.py"] += "\nRUBRIC = [lambda task, rollout: 1 / 0]\n"
        result, _ = self.run(bundle, "job")
        assert result.fault and result.fault.kind == "job"
        assert "ZeroDivisionError" in result.fault.message


class EvaluatorSuite(_BundleSuite):
    """Tests an evaluator. Set `model` to a model that the evaluator can load."""

    kind = "evaluator"
    runs_the_model: ClassVar[bool] = True
    """Set this to False if a stand-in server makes the replies up. They are then not compared with the model's own."""

    def test_it_is_greedy_and_names_its_hardware(self) -> None:
        bundle = self.bundle(job=False, evaluator=self.table())
        result, first_folder = self.run(bundle, "one")
        _, second_folder = self.run(bundle, "other")
        assert result.fault is None
        assert result.hardware
        assert first_folder.transcripts.read_text() == second_folder.transcripts.read_text()

        # An evaluator that samples with a fixed seed also repeats itself from one process to the next.
        replies = asyncio.run(self._reply_many_times())
        assert len({turn.text for turn in replies}) == 1, "the same question got different replies"
        if self.runs_the_model and replies[0].sampled_ids:
            _assert_likeliest_tokens(self.model, replies[0])

    async def _reply_many_times(self) -> list[Turn]:
        question = [{"role": "user", "content": "72"}]
        async with self.build().serve(self.model, None, Limits(max_tokens=16)) as serving:
            return [await serving.policy().act(question, ()) for _ in range(16)]

    def test_an_adapter_that_it_cannot_read_is_never_scored_as_the_base_model(self) -> None:
        # The toy trainer writes an adapter that no real evaluator can load.
        result, _ = self.run(self.bundle(evaluator=self.table()), "job")
        assert (_fault_kind(result), result.scores) == ("infrastructure", None)


class LadderSuite(Suite):
    """Tests a ladder, which decides in which order a provider tries the kinds of GPU that it may rent."""

    kind = "ladder"

    def test_it_orders_the_rungs_without_inventing_or_changing_any(self) -> None:
        common = {"count": 2, "cloud": "secure", "max_usd_per_hour": None}
        rungs = [
            {**common, "gpu": "NVIDIA A40", "usd_per_hour": 0.98, "seconds_per_job": 700},
            {**common, "gpu": "NVIDIA RTX A5000", "usd_per_hour": 0.54, "seconds_per_job": None},
        ]
        ordered = self.build().order([dict(rung) for rung in rungs])
        assert sorted(map(dict, ordered), key=lambda rung: str(rung["gpu"])) == rungs


async def _wait_for_heartbeat(provider: Provider, handle: Handle, heartbeat: Path) -> None:
    """Wait until the job writes to the file, or has been training for so long that it evidently cannot."""
    polls_in_training = 0
    async with asyncio.timeout(_TIMEOUT_SECONDS):
        while not heartbeat.exists() and polls_in_training < 400:
            progress = await provider.poll(handle)
            assert progress is not None, "the job ended before it was cancelled"
            polls_in_training += progress.stage == TRAINING
            await asyncio.sleep(0.05)


async def _stops_growing(file: Path, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        size = file.stat().st_size
        await asyncio.sleep(1.5)
        if file.stat().st_size == size:
            return True
    return False


def _assert_likeliest_tokens(model: Model, turn: Turn) -> None:
    """Check a reply against transformers, if that is installed and can load the model."""
    try:
        transformers, torch = importlib.import_module("transformers"), importlib.import_module("torch")
        network = transformers.AutoModelForCausalLM.from_pretrained(download_model(model), dtype=torch.float32)
    except (ImportError, OSError, ValueError, InfrastructureFault):
        return
    with torch.no_grad():
        logits = network(torch.tensor([turn.prompt_ids + turn.sampled_ids])).logits[0, len(turn.prompt_ids) - 1 : -1]
    shortfalls = logits.amax(-1) - logits[range(len(logits)), list(turn.sampled_ids)]
    assert shortfalls.max() < _ROUNDING_OF_LOGITS, "the reply has a token that is not the model's likeliest"


def _adapter_files(skill: int) -> dict[str, bytes]:
    """Return a toy adapter of 8 MiB. It is as large as a real adapter, to catch a transport with a size limit."""
    return {"skill": str(skill).encode(), "weights": bytes(range(256)) * (1 << 15)}


def _expected_scores(bundle: Bundle, skill: int) -> tuple[bool, ...]:
    return tuple(fakes.knows(item["answer"], skill) for item in bundle.items)


def _fault_kind(result: Result) -> str | None:
    return result.fault.kind if result.fault else None
