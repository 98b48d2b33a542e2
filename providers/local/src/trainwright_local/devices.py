"""Finds this machine's NVIDIA GPUs through NVML, without importing torch."""

import os
from dataclasses import dataclass

from trainwright import gpu_is_large_enough


@dataclass(frozen=True)
class Slot:
    """A GPU or a share of the CPU, which runs one job at a time."""

    name: str
    gpu: str | None = None
    """The GPU's UUID, or None for a CPU slot."""
    memory_gib: float | None = None
    """The GPU's total memory, or None if it is unknown. A slot with unknown memory accepts every job."""

    def fits(self, needed_gb: float) -> bool:
        return self.memory_gib is None or gpu_is_large_enough(self.memory_gib, needed_gb)


def gpu_slots() -> list[Slot]:
    """Return a slot for each GPU that CUDA_VISIBLE_DEVICES leaves visible, or none without a working NVIDIA driver."""
    return [slot for index, slot in enumerate(_list_gpus()) if _is_visible(index, uuid=slot.name)]


def _list_gpus() -> list[Slot]:
    # Every command loads this plugin, but few of them need NVML.
    import pynvml  # type: ignore[import-untyped]

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    try:
        slots = []
        for index in range(pynvml.nvmlDeviceGetCount()):
            device = pynvml.nvmlDeviceGetHandleByIndex(index)
            uuid = pynvml.nvmlDeviceGetUUID(device)
            try:
                memory_gib = pynvml.nvmlDeviceGetMemoryInfo(device).total / 2**30
            except pynvml.NVMLError:  # Some GPUs do not report it, such as those that share the host's memory.
                memory_gib = None
            slots.append(Slot(name=uuid, gpu=uuid, memory_gib=memory_gib))
        return slots
    except pynvml.NVMLError:
        return []
    finally:
        pynvml.nvmlShutdown()


def _is_visible(index: int, uuid: str) -> bool:
    """Return whether CUDA_VISIBLE_DEVICES is unset, or names this GPU by its index or by the start of its UUID."""
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    if setting is None:
        return True
    names = [name.strip() for name in setting.split(",")]
    return any(name == str(index) or (name.startswith("GPU-") and uuid.startswith(name)) for name in names)


def usable_cores() -> int:
    """Return the number of physical cores, within this process's affinity and its container's quota."""
    import loky  # Every command loads this plugin, and few need this import.

    return int(loky.cpu_count(only_physical_cores=True))
