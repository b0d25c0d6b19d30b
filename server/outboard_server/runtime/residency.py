"""Where tensors are. Each comes to a device when a run needs it, and may leave to make room."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Collection, Sequence

import numpy as np

from outboard.errors import OutOfMemoryError
from outboard_kernels.backend import Backend, Buffer
from outboard_kernels.program import Spec
from outboard_server.runtime.budget import Budget, Charge

# One lock for all devices, since a tensor may move between two.
_lock = threading.RLock()
_ticks = itertools.count()


class Stored:
    """One version of a tensor. Another version is another object, so identity tells change."""

    __slots__ = (
        *("spec", "is_shared", "paid_by", "__weakref__"),
        *("_array", "_buffer", "_memory", "_charge", "_pins", "_used_at"),
    )

    def __init__(self, array: np.ndarray) -> None:
        """In host memory. The caller gives the array up."""
        self._start(Spec(array.dtype, array.shape))
        self._array: np.ndarray | None = array

    def read(self) -> np.ndarray:
        """Not to be written. Safe beside runs if `is_shared`, and otherwise only between them."""
        with _lock:
            array, buffer, memory = self._array, self._buffer, self._memory
        if array is not None:
            return array
        assert buffer
        assert memory
        return memory.backend.download(buffer)

    def _start(self, spec: Spec) -> None:
        self.spec = spec
        self.is_shared = False  # with a fork or a snapshot, so that nothing may write its memory
        self.paid_by: Charge | None = None  # for a tensor that is not a blob
        self._array = None
        self._buffer: Buffer | None = None
        self._memory: DeviceMemory | None = None
        self._charge: Charge | None = None
        self._pins = 0
        self._used_at = next(_ticks)

    def _move_to_host(self) -> None:
        if self._memory:
            self._array = self.read()
            self._memory._residents.discard(self)
            self._buffer = self._memory = self._charge = None


class DeviceMemory:
    """A device's budget, and the tensors that take it up."""

    def __init__(self, backend: Backend, limit: int) -> None:
        self.backend = backend
        self.budget = Budget(f"the memory of {backend.name}", limit)
        self._residents: weakref.WeakSet[Stored] = weakref.WeakSet()

    def adopt(self, buffer: Buffer) -> Stored:
        """A run's result, for which room had been made."""
        tensor = Stored.__new__(Stored)
        tensor._start(buffer.spec)
        with _lock:
            self._settle(tensor, buffer)
        return tensor

    def writable(self, tensor: Stored | None) -> Buffer | None:
        """The memory of a tensor that is being replaced, if its successor may take it over."""
        with _lock:
            is_ours = tensor and tensor._memory is self and not tensor.is_shared
            return tensor._buffer if tensor and is_ours else None

    def reserve(self, tensors: Sequence[Stored], scratch: int) -> Reservation | None:
        """Bring tensors here and set bytes aside, all at once. None while other runs hinder it."""
        with _lock:
            distinct = set(tensors)
            absent = [tensor for tensor in distinct if tensor._memory is not self]
            needed = scratch + sum(tensor.spec.nbytes for tensor in absent)
            if self.budget.used + needed > self.budget.limit:
                total = scratch + sum(tensor.spec.nbytes for tensor in distinct)
                if total > self.budget.limit:
                    raise OutOfMemoryError(
                        f"the run needs {total:,} bytes at once, and {self.budget.name} is "
                        f"{self.budget.limit:,}"
                    )
                if not self._make_room(self.budget.used + needed - self.budget.limit, distinct):
                    return None
            if any(tensor._pins for tensor in absent):  # in use on another device
                return None
            for tensor in absent:
                tensor._move_to_host()
                self._settle(tensor, self.backend.upload(tensor.read()))
            return Reservation(distinct, self.budget.charge(scratch))

    def evict_idle(self) -> None:
        with _lock:
            for tensor in [tensor for tensor in self._residents if not tensor._pins]:
                tensor._move_to_host()

    def _make_room(self, nbytes: int, spared: Collection[Stored]) -> bool:
        """Move the tensors that have been idle longest to the host, if that frees enough."""
        idle = [t for t in self._residents if not t._pins and t not in spared]
        if sum(tensor.spec.nbytes for tensor in idle) < nbytes:
            return False
        for tensor in sorted(idle, key=lambda tensor: tensor._used_at):
            if nbytes > 0:
                nbytes -= tensor.spec.nbytes
                tensor._move_to_host()
        return True

    def _settle(self, tensor: Stored, buffer: Buffer) -> None:
        tensor._buffer, tensor._memory, tensor._array = buffer, self, None
        tensor._charge = self.budget.charge(buffer.spec.nbytes)
        self._residents.add(tensor)


class Reservation:
    """Keeps tensors on their device, and bytes free there, while a stretch runs."""

    def __init__(self, tensors: set[Stored], scratch: Charge) -> None:
        self._tensors = tensors
        self._scratch = scratch
        now = next(_ticks)
        for tensor in tensors:
            tensor._pins += 1
            tensor._used_at = now

    def buffer(self, tensor: Stored) -> Buffer:
        assert tensor._buffer
        return tensor._buffer

    def __enter__(self) -> Reservation:
        return self

    def __exit__(self, *_: object) -> None:
        self._scratch.resize(0)
        with _lock:
            for tensor in self._tensors:
                tensor._pins -= 1
