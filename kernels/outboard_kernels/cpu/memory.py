"""Host memory: refusing what would not fit, and reusing what is freed."""

import ctypes
import platform

import psutil

from outboard_kernels.cpu import cgroups

# Asking the operating system costs more than a small allocation does.
_WORTH_ASKING = 32 << 20

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def total_bytes() -> int:
    """The most that this process could ever have: the machine's memory, or its cgroup's limit."""
    return min([psutil.virtual_memory().total, *(group.limit for group in cgroups.limited())])


def available_bytes() -> int:
    """What this process could take now."""
    left = (group.limit - group.used() for group in cgroups.limited())
    return max(0, min([psutil.virtual_memory().available, *left]))


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def require_host_memory(nbytes: int) -> None:
    """Raise MemoryError now: the kernel would grant the pages, then kill us for touching them."""
    if nbytes > _WORTH_ASKING and nbytes > available_bytes():
        return_free_memory()
        if nbytes > (free := available_bytes()):
            raise MemoryError(f"{nbytes:,} bytes of host memory are needed and {free:,} are free")


def keep_free_memory() -> None:
    """Otherwise each step maps its temporaries afresh, and spends its time in page faults."""
    if _GLIBC:
        # A smaller block stays resident when it is freed, as a gap that a larger one cannot use.
        # 32 MiB is the most that glibc allows.
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, min(32 << 20, total_bytes() // 256))
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, min(256 << 20, total_bytes() // 16))
        _GLIBC.mallopt(_M_ARENA_MAX, 1)


def return_free_memory() -> None:
    if _GLIBC:
        _GLIBC.malloc_trim(0)
