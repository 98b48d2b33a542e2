"""The `[provider]` keys that every fleet has."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from trainwright import Table

_DEFAULT_GPUS = ("NVIDIA RTX A5000", "NVIDIA A40", "NVIDIA GeForce RTX 4090", "NVIDIA RTX A6000")
_MIN_IDLE_SECONDS = 60
_MAX_IDLE_SECONDS = 600


class Rung(Table):
    """One entry of the ladder: a kind of pod that the fleet may rent."""

    gpu: str = Field(pattern=r"^[\w .()/+-]+$")
    """The cloud's name for the type of GPU."""
    count: int = Field(default=2, ge=1, le=16)
    """The number of GPUs in the pod."""
    cloud: Literal["secure", "community"] = "secure"
    """The kind of host on which the pod runs."""
    max_usd_per_hour: float | None = Field(default=None, gt=0)
    """The price cap for the whole pod, and not for each GPU."""

    @field_validator("cloud", mode="before")
    @classmethod
    def _ignore_case(cls, cloud: Any) -> Any:
        return cloud.lower() if isinstance(cloud, str) else cloud

    @property
    def label(self) -> str:
        """The pod's GPUs as the ledger names them, such as "2x NVIDIA A40"."""
        return f"{self.count}x {self.gpu}"

    def allows(self, usd_per_hour: float) -> bool:
        """Return whether a pod's price is within the cap."""
        return self.max_usd_per_hour is None or usd_per_hour <= self.max_usd_per_hour + 1e-9


class FleetConfig(Table):
    """The settings of the pool. A cloud's provider extends this class with its own keys."""

    max_pods: int = Field(default=16, ge=1, le=1000)
    """The most pods that the whole home may rent at once. `worker --max-pods` replaces this number."""
    ladder: tuple[Rung, ...] = Field(default=tuple(Rung(gpu=gpu) for gpu in _DEFAULT_GPUS), min_length=1)
    """The kinds of pod that may be rented.

    The default is an RTX A5000, an A40, an RTX 4090 or an RTX A6000, with as many GPUs as the trainer uses.
    """
    strategy: str = "ordered"
    """The order in which the rungs are tried: `ordered`, `cheapest_per_job`, or the name of a ladder plugin."""
    idle_minutes: float | None = Field(default=None, ge=0)
    """How long a pod without work is kept. The default is as long as the pod's boot took, from 1 to 10 minutes."""
    hold_minutes: float = Field(default=30, gt=0)
    """How long a pod that has no job waits to hear from Trainwright before it deletes itself."""
    wait_minutes: float = Field(default=120, gt=0)
    """How long a job waits for a GPU to be in stock while no pod is working."""
    connect_minutes: float = Field(default=15, gt=0)
    """How long a new pod may take to accept a connection."""
    boot_minutes: float = Field(default=45, gt=0)
    """How long a pod may take to become ready for a job."""
    overhead_minutes: float = Field(default=30, gt=0)
    """The time that a job gets for transfers, loading and evaluation, in addition to `train_seconds`."""

    @model_validator(mode="after")
    def _check_idle_is_below_hold(self) -> Self:
        if (self.idle_minutes or 0) >= self.hold_minutes:
            raise ValueError("idle_minutes must be below hold_minutes, after which a pod deletes itself.")
        return self

    def ladder_for(self, gpus: int) -> tuple[Rung, ...]:
        """Return the ladder for jobs that use this many GPUs. The default ladder rents no more than that."""
        if "ladder" in self.model_fields_set:
            return self.ladder
        return tuple(rung.model_copy(update={"count": gpus}) for rung in self.ladder)

    def idle_seconds(self, boot_seconds: float) -> float:
        """Return how long to keep a pod without work, given how long it took to boot.

        By default the pod is kept for as long as a new pod would take to boot. That costs at most twice as much as
        the best choice would, if the arrival of the next job were known.
        """
        if self.idle_minutes is not None:
            return 60 * self.idle_minutes
        half_the_hold = 60 * self.hold_minutes / 2
        return min(max(_MIN_IDLE_SECONDS, boot_seconds), _MAX_IDLE_SECONDS, half_the_hold)
