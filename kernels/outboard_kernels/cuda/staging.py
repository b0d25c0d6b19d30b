"""Pinned host memory, which a GPU reads several times faster, and without the host's help."""

import threading
import weakref
from collections import deque

import numpy as np

from outboard_kernels.cuda.arena import Arena
from outboard_kernels.cuda.plan import aligned
from outboard_kernels.program import Spec

_SMALL_BYTES = 64 << 10  # up to which CUDA sends the bytes along with the command anyway


class Staging:
    """Lends parts of one pinned block, as arrays. Pinning is too slow to do for each."""

    def __init__(self, block: np.ndarray) -> None:
        self._block = block.data
        self._arena = Arena()
        self._lock = threading.Lock()
        self._dropped: deque[tuple[int, int]] = deque()  # by finalizers, which may take no lock

    def empty(self, spec: Spec) -> np.ndarray:
        """In ordinary memory, if the block has no room."""
        nbytes = spec.nbytes
        start = self._take(aligned(nbytes)) if nbytes > _SMALL_BYTES else None
        if start is None:
            return np.empty(spec.shape, spec.dtype)
        # Over a memoryview, so that every view of the array has this one as its base.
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
