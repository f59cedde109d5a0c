"""Makes the system calls that `os` lacks if Python was built against an old C library, as conda's and uv's are."""

import ctypes
import os

from sandyard.backends.linux import syscalls
from sandyard.binaries import host_arch

_CLOSE_ON_EXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)


def syscall(number: int, *arguments: int | bytes | None) -> int:
    words = (ctypes.c_long(each) if isinstance(each, int) else each for each in (number, *arguments))
    result: int = _libc.syscall(*words)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def pidfd_open(pid: int) -> int:
    """Return a descriptor that becomes readable when the process ends."""
    return syscall(syscalls.allowed(host_arch())["pidfd_open"], pid, 0)


def memfd_create(name: str) -> int:
    """Return the descriptor of a new file in memory, which can be written even when the disk is full."""
    return syscall(syscalls.allowed(host_arch())["memfd_create"], name.encode(), _CLOSE_ON_EXEC)
