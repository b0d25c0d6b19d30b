"""Refuses what would not fit in host memory."""

import psutil

# Asking the operating system costs more than a small allocation does.
_WORTH_ASKING = 32 << 20


def require_host_memory(nbytes: int) -> None:
    """Raise MemoryError now: the kernel would grant the pages, then kill us for touching them."""
    if nbytes > _WORTH_ASKING and nbytes > (available := psutil.virtual_memory().available):
        raise MemoryError(f"{nbytes:,} bytes of host memory are needed and {available:,} are free")
