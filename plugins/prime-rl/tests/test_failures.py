"""Tests how a failed launch is classified, with log lines as torch, torchrun, vLLM and prime-rl print them."""

import pytest

from trainwright import InfrastructureFault, JobFault
from trainwright_prime_rl.failures import Crash, diagnose

TORCHRUN_FOOTER = (
    "\ntorch.distributed.elastic.multiprocessing.errors.ChildFailedError: \n====\nRoot Cause (first observed)"
)


@pytest.mark.parametrize(
    "component, text, error_type, cause",
    [
        ("Trainer", "torch.OutOfMemoryError: CUDA out of memory.\nAddress already in use", JobFault, "GPU's memory"),
        ("Orchestrator", "\x1b[31mRuntimeError\x1b[0m: 10 consecutive empty train batches", JobFault, "no rollout"),
        ("Inference", "OSError: [Errno 98] Address already in use", InfrastructureFault, "a port was taken"),
        ("Trainer", "RuntimeError: CUDA error: uncorrectable ECC error encountered", InfrastructureFault, "GPU failed"),
        ("Trainer", "CUDA driver version is insufficient for CUDA runtime", InfrastructureFault, "too old"),
        ("Inference", "Free memory on device cuda:0 (1/44 GiB) on startup is less than", InfrastructureFault, "holds"),
        (
            "Trainer",
            f"[rank0]: ValueError: odd shapes{TORCHRUN_FOOTER}",
            Crash,
            "trainer ended with status 1: ValueError: odd",
        ),
        ("Inference", "KeyError: 'x'\nEngineDeadError: EngineCore encountered an issue", Crash, "1: KeyError: 'x'"),
        ("Train env server job", "ValueError: No space left on device", Crash, "env server ended with status 1: Val"),
    ],
)
def test_a_component_failure_is_classified_from_its_log(folder, component, text, error_type, cause):
    (folder / "rl.log").write_text(f"\x1b[31m  ERROR Error: {component} failed with exit code 1\x1b[0m\n")
    log = folder / ("envs/train/job.log" if "env" in component else f"{component.lower()}.log")
    log.parent.mkdir(parents=True, exist_ok=True)
    log.write_bytes(b"\xff filler\n" * 100_000 + text.encode())
    error = diagnose(folder, 1)
    assert type(error) is error_type, error
    assert cause in str(error)
    assert "\n" not in str(error)


@pytest.mark.parametrize(
    "text, status, error_type",
    [
        ("WARNING Received SIGTERM, terminating all processes...", 1, InfrastructureFault),
        ("ValueError: Requested 2 GPUs, but only 1 physical GPU(s) are available: [0]", 1, InfrastructureFault),
        ("", 143, InfrastructureFault),
        ("", 137, Crash),
    ],
)
def test_a_launcher_failure_is_classified_from_its_log_and_status(folder, text, status, error_type):
    (folder / "rl.log").write_text(text)
    assert type(diagnose(folder, status)) is error_type
