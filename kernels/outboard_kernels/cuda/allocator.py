"""A caching allocator of device memory, which keeps freed blocks for requests of the same size.

CuPy's pool splits a freed block to serve smaller requests, and can then release none of it: one
small blob would pin 30 GB that a teammate needs. Here no block is ever split. A run's temporaries
lie in one arena and blobs keep their memory, so requests are few, and they repeat.

The lowest spare address goes first, in whatever order the blocks were freed. So requests that
repeat get the same addresses, and a step that makes new tensors can replay its CUDA graph.
"""

import heapq
import math
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass

from outboard_kernels.cuda.plan import aligned

# CUDA packs allocations of up to half a page into shared pages, and gives larger ones whole pages.
_GRANULE, _PAGE = 512, 2 << 20
# Smaller blocks come in few sizes, so that a cache that grows by a token finds a spare one.
_SIZES_PER_DOUBLING = 8
_SPARE_BYTES = 256 << 20  # Past this, spare blocks are freed before more memory is taken.


@dataclass(frozen=True, eq=False)
class Block:
    """An allocation, which returns to its allocator when it is dropped."""

    ptr: int


class Allocator:
    """Hands out blocks. Its methods need the GPU's lock, but any thread may drop a block."""

    def __init__(self, malloc: Callable[[int], int], free: Callable[[int], None]) -> None:
        """`malloc` raises MemoryError when the device is full."""
        self.limit: float = math.inf
        self.held_bytes = 0  # in use or spare
        self._malloc = malloc
        self._free = free
        self._spare: defaultdict[int, list[int]] = defaultdict(list)  # heaps of addresses, by size
        self._spare_bytes = 0
        self._dropped: deque[tuple[int, int]] = deque()  # filled by finalizers, which cannot lock

    def allocate(self, nbytes: int) -> Block:
        step = max(_GRANULE, (1 << nbytes.bit_length()) // (2 * _SIZES_PER_DOUBLING))
        size = aligned(max(nbytes, 1), _PAGE if nbytes > _PAGE // 2 else step)
        self._collect_dropped()
        if spare := self._spare.get(size):
            address = heapq.heappop(spare)
            self._spare_bytes -= size
        else:
            if self._spare_bytes > _SPARE_BYTES:
                self.trim()
            try:
                address = self._take_from_device(size)
            except MemoryError:
                self.trim()
                address = self._take_from_device(size)
        block = Block(address)
        weakref.finalize(block, self._dropped.append, (size, address)).atexit = False
        return block

    def trim(self) -> None:
        """Return every spare block to the device."""
        self._collect_dropped()
        while self._spare:
            size, addresses = self._spare.popitem()
            for address in addresses:
                self._free(address)
                self.held_bytes -= size
        self._spare_bytes = 0

    def _collect_dropped(self) -> None:
        while self._dropped:
            size, address = self._dropped.popleft()
            heapq.heappush(self._spare[size], address)
            self._spare_bytes += size

    def _take_from_device(self, size: int) -> int:
        if self.held_bytes + size > self.limit:
            raise MemoryError(
                f"{size:,} bytes of GPU memory are needed, and {self.held_bytes:,} of the "
                f"{self.limit:,} that the server may take are in use"
            )
        address = self._malloc(size)
        self.held_bytes += size
        return address
