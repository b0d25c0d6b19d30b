"""Measures the host's free memory, and tunes how glibc keeps the memory that is freed."""

import ctypes
import platform

import psutil

from outboard_kernels.cpu import cgroups

# Asking the operating system costs more than a small allocation does.
_WORTH_ASKING = 32 << 20

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def total_bytes() -> int:
    """Return the most that this process may have: the machine's memory, or its cgroup's limit."""
    return min([psutil.virtual_memory().total, *(group.limit for group in cgroups.limited())])


def available_bytes() -> int:
    """Return how much more this process could allocate now."""
    left = (group.limit - group.used() for group in cgroups.limited())
    return max(0, min([psutil.virtual_memory().available, *left]))


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def require_host_memory(nbytes: int) -> None:
    """Raise MemoryError unless `nbytes` are free. Linux would overcommit, then kill the process."""
    if nbytes > _WORTH_ASKING and nbytes > available_bytes():
        return_free_memory()
        if nbytes > (free := available_bytes()):
            raise MemoryError(f"{nbytes:,} bytes of host memory are needed and {free:,} are free")


def keep_free_memory() -> None:
    """Make glibc keep freed memory, so that a step does not page-fault on all its temporaries."""
    if _GLIBC:
        # Blocks below the threshold stay resident when freed, as gaps that larger ones cannot use.
        # The highest threshold that glibc allows is 32 MiB.
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, min(32 << 20, total_bytes() // 256))
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, min(256 << 20, total_bytes() // 16))
        _GLIBC.mallopt(_M_ARENA_MAX, 1)


def return_free_memory() -> None:
    if _GLIBC:
        _GLIBC.malloc_trim(0)
