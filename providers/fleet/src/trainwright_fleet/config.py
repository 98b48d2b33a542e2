"""The `[provider]` keys that every fleet has."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from trainwright.inputs.tables import Table

_GPUS = ("NVIDIA RTX A5000", "NVIDIA A40", "NVIDIA GeForce RTX 4090", "NVIDIA RTX A6000")


class Rung(Table):
    """One kind of pod. Its price cap is for the whole pod."""

    gpu: str = Field(pattern=r"^[\w .()/+-]+$")
    count: int = Field(default=2, ge=1, le=16)
    cloud: Literal["secure", "community"] = "secure"
    max_usd_per_hour: float | None = Field(default=None, gt=0)

    @field_validator("cloud", mode="before")
    @classmethod
    def _in_any_case(cls, cloud: Any) -> Any:
        return cloud.lower() if isinstance(cloud, str) else cloud

    @property
    def label(self) -> str:
        return f"{self.count}x {self.gpu}"

    def allows(self, usd_per_hour: float) -> bool:
        return self.max_usd_per_hour is None or usd_per_hour <= self.max_usd_per_hour + 1e-9


class FleetConfig(Table):
    max_pods: int = Field(default=16, ge=1, le=1000)
    ladder: tuple[Rung, ...] = Field(default=tuple(Rung(gpu=gpu) for gpu in _GPUS), min_length=1)
    strategy: str = "ordered"
    idle_minutes: float | None = Field(default=None, ge=0)
    hold_minutes: float = Field(default=30, gt=0)
    wait_minutes: float = Field(default=120, gt=0)
    connect_minutes: float = Field(default=15, gt=0)
    boot_minutes: float = Field(default=45, gt=0)
    overhead_minutes: float = Field(default=30, gt=0)

    @model_validator(mode="after")
    def _idles_less_than_it_holds(self) -> Self:
        if (self.idle_minutes or 0) >= self.hold_minutes:
            raise ValueError("idle_minutes must be below hold_minutes, after which a pod deletes itself.")
        return self

    def idle_seconds(self, boot_seconds: float) -> float:
        """Waiting as long as a new pod would take costs at most twice what knowing the future would."""
        if self.idle_minutes is not None:
            return 60 * self.idle_minutes
        return min(max(60, boot_seconds), 600, 30 * self.hold_minutes)
