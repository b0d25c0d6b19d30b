"""Host memory: refusing what would not fit, and reusing what is freed."""

import ctypes
import platform

import psutil

# Asking the operating system costs more than a small allocation does.
_WORTH_ASKING = 32 << 20

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def require_host_memory(nbytes: int) -> None:
    """Raise MemoryError now: the kernel would grant the pages, then kill us for touching them."""
    if nbytes > _WORTH_ASKING and nbytes > (available := psutil.virtual_memory().available):
        raise MemoryError(f"{nbytes:,} bytes of host memory are needed and {available:,} are free")


def keep_free_memory() -> None:
    """Otherwise each step maps its temporaries afresh, and spends its time in page faults."""
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that it allows
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 256 << 20)
        _GLIBC.mallopt(_M_ARENA_MAX, 1)


def return_free_memory() -> None:
    if _GLIBC:
        _GLIBC.malloc_trim(0)
