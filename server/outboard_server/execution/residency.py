"""Where tensors are. Each comes to a device when a run needs it, and may leave to make room."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from outboard_kernels.backend import Backend, Buffer
from outboard_kernels.program import Spec
from outboard_protocol.errors import OutOfMemoryError
from outboard_server.execution.quotas.budget import Budget, Charge, Kind
from outboard_server.execution.scheduling.callers import current_caller

# One lock for all devices, since a tensor may move between two.
_lock = threading.RLock()
_ticks = itertools.count()
_reservations: set[Reservation] = set()


class ManagedTensor:
    """A tensor. That of a blob or a stream takes new values, until it `is_shared`."""

    __slots__ = (
        *("spec", "is_shared", "__weakref__"),
        *("_array", "_buffer", "_memory", "_charge", "_used_at"),
    )

    def __init__(self, array: np.ndarray) -> None:
        """In host memory. The caller gives the array up."""
        self._start(Spec(array.dtype, array.shape))
        self._array: np.ndarray | None = array

    @property
    def nbytes(self) -> int:
        return self.spec.nbytes

    @property
    def is_on_gpu(self) -> bool:
        """Then reading it makes a copy."""
        return (memory := self._memory) is not None and memory.backend.has_own_memory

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
        self.is_shared = False  # with a fork, a snapshot or a reader
        self._array = None
        self._buffer: Buffer | None = None
        self._memory: DeviceMemory | None = None
        self._charge: Charge | None = None
        self._used_at = next(_ticks)

    def _move_to_host(self) -> None:
        if self._memory:
            self._array = self.read()
            self._memory._residents.discard(self)
            self._leave_device()

    def _leave_device(self) -> None:
        if self._charge:
            self._charge.release()
            self._buffer = self._memory = self._charge = None

    # A device's budget mirrors its memory, which a tensor keeps for as long as it lives.
    __del__ = _leave_device


class DeviceMemory:
    """A device's budget, and the tensors that take it up."""

    def __init__(self, backend: Backend, limit: int) -> None:
        self.backend = backend
        self.budget = Budget(f"the memory of {backend.name}", limit)
        self._residents: weakref.WeakSet[ManagedTensor] = weakref.WeakSet()

    def resident_bytes(self) -> int:
        """Of the tensors that are here, without the scratch space of runs."""
        return self.budget.used - self.budget.bytes_of(Kind.RUNNING)

    def writable(self, tensors: Sequence[ManagedTensor | None]) -> list[Buffer | None]:
        """The memory of each tensor that is being replaced, if its next value may take it over."""
        with _lock:
            return [
                t._buffer if t and t._memory is self and not t.is_shared else None for t in tensors
            ]

    def adopt(
        self, buffers: Sequence[Buffer], old: Sequence[ManagedTensor | None]
    ) -> dict[int, ManagedTensor]:
        """Take results for which room had been made, and which replace `old`.

        Where it can, the old tensor takes the new value. The others come back, by position.
        """
        fresh, now = {}, next(_ticks)
        with _lock:
            for position, (buffer, tensor) in enumerate(zip(buffers, old, strict=True)):
                if tensor and (tensor._buffer is buffer or self._may_refill(tensor, buffer.spec)):
                    tensor._buffer, tensor._used_at = buffer, now
                else:
                    fresh[position] = tensor = ManagedTensor.__new__(ManagedTensor)
                    tensor._start(buffer.spec)
                    self._settle(tensor, buffer)
        return fresh

    def reserve(
        self, tensors: Sequence[ManagedTensor], scratch: int, before_moving: Callable[[], None]
    ) -> Reservation | None:
        """Bring tensors here and set bytes aside, all at once. None while other runs hinder it."""
        with _lock:
            absent = [tensor for tensor in tensors if tensor._memory is not self]
            if absent or self.budget.used + scratch > self.budget.limit:
                before_moving()
                if not self._bring(set(absent), set(tensors), scratch):
                    return None
            return Reservation(tensors, self.budget.charge(scratch, kind=Kind.RUNNING))

    def evict_idle(self) -> None:
        with _lock:
            for tensor in set(self._residents) - _pinned():
                tensor._move_to_host()

    def _may_refill(self, tensor: ManagedTensor, spec: Spec) -> bool:
        return tensor._memory is self and not tensor.is_shared and tensor.spec == spec

    def _bring(self, absent: set[ManagedTensor], tensors: set[ManagedTensor], scratch: int) -> bool:
        needed = scratch + sum(tensor.spec.nbytes for tensor in absent)
        if self.budget.used + needed > self.budget.limit:
            total = scratch + sum(tensor.spec.nbytes for tensor in tensors)
            if total > self.budget.limit:
                raise OutOfMemoryError(
                    f"the run needs {total:,} bytes at once, and {self.budget.name} is "
                    f"{self.budget.limit:,}"
                )
            if not self._make_room(self.budget.used + needed - self.budget.limit, tensors):
                return False
        if not _pinned().isdisjoint(absent):  # in use on another device
            return False
        for tensor in absent:
            tensor._move_to_host()
            self._settle(tensor, self.backend.upload(tensor.read()))
        return True

    def _make_room(self, nbytes: int, spared: set[ManagedTensor]) -> bool:
        """Move the tensors that have been idle longest to the host, if that frees enough."""
        idle = set(self._residents) - _pinned() - spared
        if sum(tensor.spec.nbytes for tensor in idle) < nbytes:
            return False
        if self.backend.has_own_memory:
            current_caller.get().account.host.require(nbytes, f"making room on {self.backend.name}")
        for tensor in sorted(idle, key=lambda tensor: tensor._used_at):
            if nbytes > 0:
                nbytes -= tensor.spec.nbytes
                tensor._move_to_host()
        return True

    def _settle(self, tensor: ManagedTensor, buffer: Buffer) -> None:
        tensor._buffer, tensor._memory, tensor._array = buffer, self, None
        tensor._charge = self.budget.charge(buffer.spec.nbytes)
        self._residents.add(tensor)


class Reservation:
    """Keeps tensors on their device, and bytes free there, while a segment runs."""

    def __init__(self, tensors: Sequence[ManagedTensor], scratch: Charge) -> None:
        self.tensors = tensors
        self._scratch = scratch
        now = next(_ticks)
        for tensor in tensors:
            tensor._used_at = now
        _reservations.add(self)

    def buffers(self, arguments: Sequence[ManagedTensor | np.ndarray]) -> list[Any]:
        """The arguments as a back end takes them."""
        return [x._buffer if type(x) is ManagedTensor else x for x in arguments]

    def __enter__(self) -> Reservation:
        return self

    def __exit__(self, *_: object) -> None:
        self._scratch.release()
        with _lock:
            _reservations.remove(self)


def _pinned() -> set[ManagedTensor]:
    return {tensor for reservation in _reservations for tensor in reservation.tensors}
