"""The base class of providers, which run a bundle on some machine and bring its result back."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from trainwright.check import Check
from trainwright.inputs.tables import Table
from trainwright.jobs.bundle import Bundle
from trainwright.jobs.result import Progress, Result
from trainwright.plugin import Plugin
from trainwright.registry import Registry
from trainwright.store.home import Home
from trainwright.stored import Stored
from trainwright.tasks.task import Task

Handle = dict[str, Any]
"""Identifies a job that was started. It must survive conversion to JSON, and must work in another process."""


class Quote(Stored):
    """The machine on which a task's jobs would run, and its price."""

    jobs_at_once: int
    gpu: str = ""
    usd_per_hour: float = 0.0
    price_range: tuple[float, float] | None = None
    """The lowest and the highest hourly price, if a job may get another machine than this one."""


class Provider(Plugin):
    """Runs bundles. Any method may raise InfrastructureFault.

    If `poll` or `collect` raises, the worker repeats the call for a few seconds. If the failure lasts, or another
    method raises, the queue tries the request once more under a new key.
    """

    plugin_kind = "provider"
    simulated: ClassVar[bool] = False
    """Whether the results are made up. They are then marked, and kept apart from real results and dollars."""
    evaluates_after_training: ClassVar[bool] = True
    """Whether one bundle asks for both training and the first evaluation, which saves a second visit to a machine.

    If False, the weights are stored in the home first, so that nothing that happens to the evaluation can lose them.
    """
    transfers_weights: ClassVar[bool] = False
    """Whether the provider takes `bundle.weights_folder` to the machine. If not, they are put in the bundle."""

    def __init__(self, config: Table | None, folder: Path) -> None:
        super().__init__(config)
        self.folder = folder
        """This provider's own folder in the home. It may not exist yet."""

    def attach_home(self, home: Home, registry: Registry) -> None:
        """Receive the home and the plugins, before any other call. Implement this to keep records in the home."""

    @abstractmethod
    def capacity(self) -> int:
        """Return how many jobs may be started at once. Raise ConfigError if the provider cannot work."""

    def limit_machines(self, count: int) -> int:
        """Apply `worker --max-pods`, and return how many jobs may then be started at once."""
        return min(self.capacity(), count)

    @abstractmethod
    async def start(self, bundle: Bundle, key: str) -> Handle:
        """Start a job. If the key is already running or finished, start nothing and return its handle."""

    @abstractmethod
    async def poll(self, handle: Handle) -> Progress | None:
        """Return the job's progress, or None once it has ended in any way."""

    @abstractmethod
    async def collect(self, handle: Handle, folder: Path) -> Result:
        """Put the outputs of a job that has ended into `folder`, and return its result. This may be called again."""

    @abstractmethod
    async def cancel(self, handle: Handle) -> None:
        """Stop the job if it is running, and free what it holds. This is also called after its result is stored."""

    @abstractmethod
    async def recover(self) -> Mapping[str, Handle]:
        """Return every job that the provider still holds, by key."""

    async def close(self) -> None:
        """Give back whatever no job is using. This is called when the worker stops."""

    async def quote(self, task: Task, gpus: int) -> Quote:
        """Say where a task's jobs would run and at what price, without spending anything."""
        return Quote(jobs_at_once=self.capacity())

    async def diagnose(self, bundles: Sequence[Bundle], *, quick: bool) -> Sequence[Check]:
        """Check whether jobs like these could run, without spending anything. An error counts as a failed check.

        `doctor --config` calls this. `train` calls it with `quick`, and does not start if a check fails.
        """
        return ()

    async def pods(self, *, down: bool = False) -> list[dict[str, Any]]:
        """Return the machines that are rented for this home. With `down`, end them first and return any that remain."""
        return []


class Ladder(Plugin):
    """Decides in which order a provider that rents GPUs tries the entries, or rungs, of its `ladder` setting."""

    plugin_kind = "ladder"

    @abstractmethod
    def order(self, rungs: Sequence[Mapping[str, Any]]) -> Sequence[Mapping[str, Any]]:
        """Return the same rungs, best first.

        Each rung has `gpu`, `count`, `cloud`, `max_usd_per_hour`, the current `usd_per_hour`, and `seconds_per_job` as
        this home has measured it for the task, or None.
        """


def create_provider(plugin: type[Provider], config: Table, home: Home, registry: Registry) -> Provider:
    """Create a provider that works for this home."""
    provider = plugin(config, home.path / "providers" / plugin.name)
    provider.attach_home(home, registry)
    return provider
