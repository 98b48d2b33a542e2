"""Settings of the whole process that let torch share a CPU. This module must not import torch when it is imported."""

import ctypes
import os

_SPINS = "5000"
"""How often an idle OpenMP thread looks for work before it sleeps. That takes about as long as one small operation."""
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_LARGEST_REUSED_BLOCK = 32 << 20
"""This is the most that glibc allows."""
_MOST_UNUSED_BYTES = 1 << 30
"""A step frees about this much, which the next step needs again."""


def shorten_spin_waits() -> None:
    """Keep idle OpenMP threads from occupying a core that another thread of the team is waiting for.

    By default they spin for milliseconds, which makes torch many times slower on a busy machine. OpenMP reads these
    variables when torch is imported, and the user's own settings are kept.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", _SPINS)
        os.environ.setdefault("KMP_BLOCKTIME", "1")  # This is for the OpenMP of macOS.


def limit_threads() -> None:
    """Use no more threads than this process's affinity and its container's quota allow, unless the user says so."""
    import loky
    import torch

    if "OMP_NUM_THREADS" not in os.environ and loky.cpu_count() < torch.get_num_threads():
        torch.set_num_threads(loky.cpu_count())


def reuse_freed_memory() -> None:
    """Have glibc keep freed tensors for the next ones. Memory that it gets anew is slow to touch for the first time."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_REUSED_BLOCK)
        mallopt(_M_TRIM_THRESHOLD, _MOST_UNUSED_BYTES)
        mallopt(_M_ARENA_MAX, 1)  # Otherwise each thread would keep freed memory that no other thread can use.


def release_freed_memory() -> None:
    """Give the system back what glibc has kept, which a single large tensor may be unable to use."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)
