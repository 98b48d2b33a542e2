"""The simulated cloud's settings."""

from typing import Annotated

from pydantic import Field

from trainwright import Table
from trainwright_fleet import FleetConfig

Probability = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0)]


class GpuType(Table):
    """A simulated GPU."""

    usd_per_hour: Positive
    """The price of one GPU."""
    memory_gb: Positive = 24
    """The memory of one GPU."""
    pace: Positive = 1
    """The GPU's relative speed. A job's training time is divided by this."""
    in_stock: Probability = 1
    """The share of the time for which the GPU is in stock."""


class Faults(Table):
    """How often the simulated cloud fails in each way."""

    throttled: Probability = 0
    """The chance that a call is rate limited."""
    unclear_create: Probability = 0
    """The chance that a request for a pod times out. The pod is usually created all the same."""
    ignored_delete: Probability = 0
    """The chance that a request to delete a pod does nothing."""
    bad_host: Probability = 0
    """The chance that a pod fails its preflight."""
    stalled_pull: Probability = 0
    """The chance that a pod never finishes downloading its image."""
    losses_per_pod_hour: float = Field(default=0, ge=0)
    """The rate at which pods vanish."""


class MockConfig(FleetConfig):
    seed: int = 0
    """The seed of the simulation."""
    speed: float = Field(default=1000, ge=1, le=1_000_000)
    """The most simulated seconds that pass in one real second."""
    gpus: dict[str, GpuType] = {
        "NVIDIA RTX A5000": GpuType(usd_per_hour=0.27, pace=0.9, in_stock=0.2),
        "NVIDIA A40": GpuType(usd_per_hour=0.49, memory_gb=48),
        "NVIDIA GeForce RTX 4090": GpuType(usd_per_hour=0.74, pace=1.4, in_stock=0.7),
        "NVIDIA RTX A6000": GpuType(usd_per_hour=0.53, memory_gb=48, pace=1.1, in_stock=0.8),
    }
    """A table for each simulated GPU, by name. The default has the four GPUs of the default ladder."""
    pod_boot_minutes: Positive = 2
    """How long a pod takes to boot."""
    job_minutes: tuple[Positive, Positive] = (8, 17)
    """The range from which the time of a grpo stage, or of 4,000 demonstrations in an sft stage, is drawn."""
    job_overhead_minutes: Positive = 1
    """The time for loading and evaluation, which every job and every baseline takes."""
    stragglers: Probability = 0.03
    """The chance that a stage takes two to four times as long."""
    faults: Faults = Faults()
    """How often the simulated cloud fails in each way. By default, it never fails."""
