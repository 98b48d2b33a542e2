"""Chooses, checks and describes the device that a model runs on."""

import os
import platform
import shutil
from typing import Any

import torch

from trainwright import InfrastructureFault

_CHECK_MATRIX_SIZE = 64
_NARROWEST_FOR_BFLOAT16 = 256
"""A narrower model has too little arithmetic to gain from bfloat16 on a CPU."""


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


def avoid_cudnn_attention() -> None:
    """Keep torch from running attention through cuDNN, which it prefers on GPUs such as the H100.

    cuDNN builds a plan for every new shape, which takes far longer than the attention itself. Here, nearly every
    training pass and every sampled token has a new shape.
    """
    torch.backends.cuda.enable_cudnn_sdp(False)


def pick_dtype(requested: str, device: torch.device, config: Any) -> torch.dtype:
    """Return the type of the base weights for the `dtype` setting. `config` is the model's transformers config."""
    if requested != "auto":
        dtype: torch.dtype = getattr(torch, requested)
        return dtype
    if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16
    if device.type == "cpu" and cpu_has_bfloat16():
        # Rounding weights that were saved in another type would change the model, and could undo a merged adapter.
        is_wide = getattr(config.get_text_config(), "hidden_size", 0) >= _NARROWEST_FOR_BFLOAT16
        if is_wide and config.dtype == torch.bfloat16:
            return torch.bfloat16
    return torch.float32


def cpu_has_bfloat16() -> bool:
    """Return whether torch uses this CPU's instructions for bfloat16. Without them, it is slower than float32."""
    has_instructions = torch.cpu.get_capabilities().get("avx512_bf16")
    return bool(has_instructions) and torch.backends.cpu.get_cpu_capability() == "AVX512"


def has_fbgemm() -> bool:
    """Return whether torch can use FBGEMM, its library of kernels for x86 CPUs."""
    return torch.backends.quantized.engine in ("x86", "fbgemm")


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
