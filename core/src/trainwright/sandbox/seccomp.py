"""A seccomp filter that allows only the system calls that a single-threaded Python needs to work on files."""

from __future__ import annotations

import ctypes
import errno
import os
import struct

# Each system call's numbers on x86_64 and on aarch64. A call that is not listed fails, even one that a new kernel adds.
ALLOWED: dict[str, tuple[int, int | None]] = {
    "read": (0, 63), "write": (1, 64), "close": (3, 57), "stat": (4, None), "fstat": (5, 80),
    "lstat": (6, None), "lseek": (8, 62), "mmap": (9, 222), "mprotect": (10, 226), "munmap": (11, 215),
    "brk": (12, 214), "rt_sigaction": (13, 134), "rt_sigprocmask": (14, 135), "rt_sigreturn": (15, 139),
    "pread64": (17, 67), "pwrite64": (18, 68), "readv": (19, 65), "writev": (20, 66), "access": (21, None),
    "sched_yield": (24, 124), "mremap": (25, 216), "dup": (32, 23), "nanosleep": (35, 101),
    "getpid": (39, 172), "exit": (60, 93), "uname": (63, 160), "fsync": (74, 82), "fdatasync": (75, 83),
    "ftruncate": (77, 46), "getcwd": (79, 17), "chdir": (80, 49), "rename": (82, None), "mkdir": (83, None),
    "rmdir": (84, None), "unlink": (87, None), "readlink": (89, None), "gettimeofday": (96, 169),
    "getrusage": (98, 165), "times": (100, 153), "getuid": (102, 174), "getgid": (104, 176),
    "geteuid": (107, 175), "getegid": (108, 177), "sigaltstack": (131, 132), "gettid": (186, 178),
    "futex": (202, 98), "sched_getaffinity": (204, 123), "getdents64": (217, 61),
    "restart_syscall": (219, 128), "clock_gettime": (228, 113), "clock_getres": (229, 114),
    "clock_nanosleep": (230, 115), "exit_group": (231, 94), "mkdirat": (258, 34), "newfstatat": (262, 79),
    "unlinkat": (263, 35), "renameat": (264, 38), "readlinkat": (267, 78), "faccessat": (269, 48),
    "pselect6": (270, 72), "getrandom": (318, 278), "statx": (332, 291), "faccessat2": (439, 439),
    "alarm": (37, None), "setitimer": (38, 103),
}  # fmt: skip
INSPECTED: dict[str, tuple[int, int | None]] = {
    "open": (2, None), "openat": (257, 56), "fcntl": (72, 25), "ioctl": (16, 29),
}  # fmt: skip
_MACHINES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
_LOAD, _AND, _IF_EQUAL, _RETURN = 0x20, 0x54, 0x15, 0x06
_KILL, _FAIL, _ALLOW = 0x80000000, 0x00050000, 0x7FFF0000
_HARMLESS_FCNTL = (0, 1, 2, 3, 1030)  # F_DUPFD, F_GETFD, F_SETFD, F_GETFL, F_DUPFD_CLOEXEC
_PR_SET_SECCOMP, _MODE_FILTER = 22, 2

_Instruction = tuple[int, int, int, int]


def _return(action: int) -> _Instruction:
    return (_RETURN, 0, 0, action)


def _when(value: int | None, *then: _Instruction) -> list[_Instruction]:
    return [] if value is None else [(_IF_EQUAL, 0, len(then), value), *then]


def _argument(index: int) -> _Instruction:
    return (_LOAD, 0, 0, 16 + 8 * index)


def _program(column: int, architecture: int) -> list[_Instruction]:
    allow, deny = _return(_ALLOW), _return(_FAIL | errno.EPERM)
    program = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, architecture), _return(_KILL), (_LOAD, 0, 0, 0)]
    for numbers in ALLOWED.values():
        program += _when(numbers[column], allow)
    # Before Linux 6.2, Landlock lets O_RDONLY | O_TRUNC empty any file that may be read.
    flags = (_AND, 0, 0, os.O_TRUNC | os.O_ACCMODE)
    for name, index in (("open", 1), ("openat", 2)):
        program += _when(INSPECTED[name][column], _argument(index), flags, *_when(os.O_TRUNC, deny), allow)
    commands = [step for command in _HARMLESS_FCNTL for step in _when(command, allow)]
    program += _when(INSPECTED["fcntl"][column], _argument(1), *commands, deny)
    # Python asks whether each file is a terminal, and copes with this answer.
    program += _when(INSPECTED["ioctl"][column], _return(_FAIL | errno.ENOTTY))
    return [*program, deny]


def restrict(libc: ctypes.CDLL) -> bool:
    """Install the filter. Returns False if the kernel or the processor does not support it."""
    machine = _MACHINES.get(os.uname().machine)
    if machine is None or struct.calcsize("P") != 8:
        return False
    program = _program(*machine)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    return bool(libc.prctl(_PR_SET_SECCOMP, ctypes.c_ulong(_MODE_FILTER), header, None, None) == 0)
