"""Provider `local`: jobs run in subprocesses, one at a time on each GPU."""

import asyncio
import contextlib
import functools
import os
import shutil
import signal
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO

from pydantic import Field

from trainwright import Bundle, Handle, InfrastructureFault, JobFolder, Progress, Provider, Result, Table, hookimpl
from trainwright_local.devices import Slot, gpu_slots
from trainwright_local.locks import is_locked, try_lock
from trainwright_local.runner import Runner

_WAIT_SECONDS = 0.05
_KILL_WAITS = 200
_ENDED_FROM_OUTSIDE = (-signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP)


class LocalProvider(Provider):
    """A job outlives a controller that is killed, and its result waits on disk for the next one."""

    name = "local"

    class Config(Table):
        cpu_jobs: int = Field(default=1, ge=1, le=256)
        warm: bool = True

    def __init__(self, config: Table | None, folder: Path) -> None:
        super().__init__(config, folder)
        self._children: dict[str, Runner] = {}
        self._warm: dict[tuple[Slot, ...], Runner] = {}

    @functools.cached_property
    def _slots(self) -> list[Slot]:
        return gpu_slots() or [Slot(f"cpu{number}") for number in range(self.config.cpu_jobs)]

    def capacity(self) -> int:
        return len(self._slots)

    async def start(self, bundle: Bundle, key: str) -> Handle:
        needed, count = bundle.task.limits.gpu_memory_gb, bundle.gpus if self._slots[0].gpu else 1
        slots = [slot for slot in self._slots if slot.fits(needed)]
        if len(slots) < count:
            wanted = ("a GPU" if count == 1 else f"{count} GPUs") + (f" with {needed:g} GB" if needed else "")
            raise InfrastructureFault(f"{bundle.task.name} needs {wanted}, and this machine has {len(slots)}")
        job = self._job(key)
        self.folder.mkdir(parents=True, exist_ok=True)
        while not is_locked(job.path / "lock") and not job.result.exists():
            # All or none, so that two jobs never each hold a part of what the other waits for.
            with contextlib.ExitStack() as stack:
                taken: dict[Slot, IO[bytes]] = {}
                for slot in slots:
                    if len(taken) < count and (lock := try_lock(self.folder / f"{slot.name}.lock")):
                        taken[slot] = stack.enter_context(lock)
                if len(taken) == count:
                    self._launch(bundle, key, taken)
                    if key in self._children:
                        return {"key": key}
            await asyncio.sleep(_WAIT_SECONDS)
        return {"key": key}

    def _launch(self, bundle: Bundle, key: str, taken: Mapping[Slot, IO[bytes]]) -> None:
        job = self._job(key)
        job.path.mkdir(exist_ok=True)
        self._children.pop(key, None)
        if not (alive := try_lock(job.path / "lock")):
            return
        with alive:
            job.prepare(bundle)
            with job.log.open("ab") as log:
                slots, locks = tuple(taken), [*taken.values(), alive]
                runner = self._warm.get(slots)
                if runner is None or not runner.give(job.path, log, locks):
                    self._dismiss(slots)
                    runner = self._warm[slots] = Runner(self._environment(slots), log)
                    runner.give(job.path, log, locks)
            self._children[key] = runner
            (job.path / "pid").write_text(str(runner.process.pid))
        if not self.config.warm:
            self._dismiss(slots)

    def _environment(self, slots: Sequence[Slot]) -> dict[str, str]:
        environment = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", **os.environ}
        if gpus := [slot.gpu for slot in slots if slot.gpu]:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        elif len(self._slots) > 1:
            environment.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // len(self._slots))))
        return environment

    def _dismiss(self, slots: Sequence[Slot]) -> None:
        """Let go of the runners that have any of these slots."""
        for held in [held for held in self._warm if set(held) & set(slots)]:
            self._warm.pop(held).dismiss()

    async def close(self) -> None:
        self._dismiss(self._slots)

    async def poll(self, handle: Handle) -> Progress | None:
        job = self._job(handle["key"])
        return job.read_progress() if is_locked(job.path / "lock") else None

    async def collect(self, handle: Handle, folder: Path) -> Result:
        job = self._job(handle["key"])
        result = job.collect(folder)
        (job.path / "collected").touch()
        child = self._children.get(handle["key"])
        if child and not job.result.exists() and (code := child.process.wait()) in _ENDED_FROM_OUTSIDE:
            raise InfrastructureFault(f"the job's process was ended by {signal.Signals(-code).name}")
        return result

    async def cancel(self, handle: Handle) -> None:
        job = self._job(handle["key"])
        if is_locked(job.path / "lock"):  # So the pid is still the job's own.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(int((job.path / "pid").read_text()), signal.SIGKILL)
            for _ in range(_KILL_WAITS):
                if is_locked(job.path / "lock"):
                    await asyncio.sleep(_WAIT_SECONDS)
        if child := self._children.pop(handle["key"], None):
            child.process.poll()
        # Training that finished is kept until it is collected: the same job goes on from there.
        if (job.path / "collected").exists() or not (job.trained.exists() or job.result.exists()):
            shutil.rmtree(job.path, ignore_errors=True)

    async def recover(self) -> Mapping[str, Handle]:
        return {path.name: {"key": path.name} for path in self.folder.glob("*") if path.is_dir()}

    def _job(self, key: str) -> JobFolder:
        return JobFolder(self.folder / key)


@hookimpl
def register_providers(register: Callable[[type[Provider]], None]) -> None:
    register(LocalProvider)
