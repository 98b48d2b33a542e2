"""Chooses, checks and describes the device that a model runs on."""

import ctypes
import os
import platform
import shutil

import torch

from trainwright import InfrastructureFault

_CHECK_MATRIX_SIZE = 64


def pick_device(requested: str) -> torch.device:
    """Return the device for the `device` setting. Raises InfrastructureFault if this machine does not have it."""
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if requested == "auto":
        return torch.device(next(name for name, present in available.items() if present))
    if not available[requested]:
        raise InfrastructureFault(
            f'device = "{requested}", but torch {torch.__version__} finds no such device on this machine. '
            'Check the driver and the build of torch, or set device = "cpu"'
        )
    return torch.device(requested)


def pick_dtype(requested: str, device: torch.device) -> torch.dtype:
    """Return the type of the base weights for the `dtype` setting."""
    if requested != "auto":
        dtype: torch.dtype = getattr(torch, requested)
        return dtype
    if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16
    return torch.float32


def cpu_has_bfloat16() -> bool:
    """Return whether this CPU has instructions for bfloat16. Without them, it is slower than float32."""
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def check_device(requested: str) -> str:
    """Test the device with a matrix product, and return a line that says it works.

    Raises InfrastructureFault if the device is missing or the product is wrong.
    """
    # On a machine with NVIDIA's driver, `auto` must not hide a broken GPU by falling back to the CPU.
    expects_gpu = shutil.which("nvidia-smi") is not None and os.environ.get("CUDA_VISIBLE_DEVICES") != ""
    if requested == "auto" and expects_gpu:
        requested = "cuda"
    device = pick_device(requested)
    ones = torch.ones(_CHECK_MATRIX_SIZE, _CHECK_MATRIX_SIZE, device=device)
    if (ones @ ones).mean().item() != _CHECK_MATRIX_SIZE:
        raise InfrastructureFault(
            f"the {device.type} device gave a wrong result for a test matrix product. "
            "Check its driver, or use another machine"
        )
    return f"torch {torch.__version__} works on {device.type}"


def processor_name(device: torch.device) -> str:
    """Return the GPU's name, or the CPU's architecture and vector instruction set."""
    if device.type == "cuda":
        return torch.cuda.get_device_name()
    if device.type == "mps":
        return "Apple GPU"
    return f"{platform.machine()} CPU with {torch.backends.cpu.get_cpu_capability()}"


def release_freed_memory(device: torch.device) -> None:
    """Return freed CPU memory to the operating system. This does nothing on other devices, or without glibc.

    glibc keeps freed blocks, but a pass over a different number of nodes cannot always reuse them.
    """
    if device.type != "cpu":
        return
    malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if malloc_trim is not None:
        malloc_trim(0)
