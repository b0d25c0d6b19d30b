"""Pinned host memory, which a GPU reads several times faster, and without the host's help."""

import threading
import weakref
from collections import deque

import numpy as np

from outboard_kernels.cuda.arena import Arena
from outboard_kernels.cuda.plan import aligned
from outboard_kernels.program import Spec

_SMALL_BYTES = 64 << 10  # Up to this size, CUDA sends the bytes along with the command anyway.


class PinnedPool:
    """Allocates arrays within one pinned block, since pinning is too slow to do for each."""

    def __init__(self, block: np.ndarray) -> None:
        self._block = block.data
        self._arena = Arena()
        self._lock = threading.Lock()
        self._dropped: deque[tuple[int, int]] = deque()  # filled by finalizers, which cannot lock

    def empty(self, spec: Spec) -> np.ndarray:
        """Return an empty array, in ordinary memory if it is small or the block has no room."""
        nbytes = spec.nbytes
        start = self._take(aligned(nbytes)) if nbytes > _SMALL_BYTES else None
        if start is None:
            return np.empty(spec.shape, spec.dtype)
        # Since `_block` is a memoryview, every view of `part` has it as its base and keeps it
        # alive.
        part = np.frombuffer(self._block, np.uint8, nbytes, start)
        weakref.finalize(part, self._dropped.append, (start, aligned(nbytes))).atexit = False
        return part.view(spec.dtype).reshape(spec.shape)

    def _take(self, nbytes: int) -> int | None:
        with self._lock:
            while self._dropped:
                self._arena.give_back(*self._dropped.popleft())
            if (start := self._arena.take(nbytes)) + nbytes <= len(self._block):
                return start
            self._arena.give_back(start, nbytes)
            return None
