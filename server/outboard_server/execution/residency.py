"""Where tensors lie. Each comes to a device when a run needs it, and may leave to make room."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from outboard_kernels.backend import Backend, Buffer
from outboard_kernels.cpu.drafts import Draft
from outboard_kernels.program import Spec
from outboard_protocol.errors import OutOfMemoryError
from outboard_server.execution.quotas.budget import Budget, Charge, Kind, Tag
from outboard_server.execution.scheduling.callers import current_caller

# One lock serves all devices, since a tensor may move between two.
_lock = threading.RLock()
_ticks = itertools.count()
_serials: Iterator[int]
_reservations: set[Reservation] = set()


def _start_serials() -> None:
    """Count from a random number. Tensors with equal serials are taken for equal, on disk too."""
    global _serials
    _serials = itertools.count(secrets.randbits(62))


_start_serials()
os.register_at_fork(after_in_child=_start_serials)  # No two processes may count alike.


class Version:
    """Stands for one value of a tensor, which may take another in place."""

    __slots__ = ("__weakref__", "is_update", "serial")

    def __init__(self, is_update: bool = False) -> None:
        self.is_update = is_update  # whether a step has written it over an earlier value
        self.serial = next(_serials)  # A blob keeps this name for its value through a restart.


class ManagedTensor:
    """A tensor that moves between the host and the devices as runs need it.

    A commit may give it a new value in place, unless it `is_shared`. On the CPU a run may also
    borrow its array as a draft, and write there before the commit.

    It lies in one place. While it is shared, another device that needs it gets a replica.
    """

    __slots__ = (
        "__weakref__",
        "_array",
        "_buffer",
        "_charge",
        "_draft",
        "_memory",
        "_original",
        "_sharers",
        "evicted_at",
        "spec",
        "tag",
        "used_at",
        "version",
    )
    _buffer: Buffer | None
    _draft: Draft | None  # of the buffer, while a run has borrowed it
    _original: weakref.ref[ManagedTensor] | None  # if this is a replica

    def __init__(self, array: np.ndarray) -> None:
        """Start in host memory. The caller must not use the array again."""
        self._start(Spec(array.dtype, array.shape))
        self._array: np.ndarray | None = array

    @property
    def nbytes(self) -> int:
        return self.spec.nbytes

    @property
    def is_on_gpu(self) -> bool:
        return (memory := self._memory) is not None and memory.backend.has_own_memory

    @property
    def is_shared(self) -> bool:
        return self._sharers > 0

    def share(self) -> None:
        """Keep the value as it is, for a fork, a snapshot or a reader, until `unshare`.

        If a run is writing to the array, the run keeps that, and the tensor gets a clean copy.
        """
        with _lock:
            self._sharers += 1
            draft = self._draft
        if draft:
            try:
                original = draft.original()
            except BaseException:
                self.unshare()
                raise
            with _lock:
                if self._draft is draft:
                    self._buffer, self._draft = original, None

    def unshare(self) -> None:
        with _lock:
            self._sharers -= 1

    def read(self) -> np.ndarray:
        """Return the value, read-only. Unless it `is_shared`, call this only between runs."""
        with _lock:
            array, buffer, memory = self._array, self._buffer, self._memory
        if array is not None:
            return array
        if self._original and (original := self._original()):
            return original.read()
        assert buffer
        assert memory
        return memory.backend.download(buffer)

    @classmethod
    def _without_value(cls, spec: Spec) -> ManagedTensor:
        tensor = cls.__new__(cls)
        tensor._start(spec)
        return tensor

    def _start(self, spec: Spec) -> None:
        self.spec = spec
        self.version = Version()
        self.tag: Tag | None = None  # It gets one when workspaces come to have it in common.
        self._sharers = 0
        self._draft = self._original = None
        self._array = None
        self._buffer = None
        self._memory: DeviceMemory | None = None
        self._charge: Charge | None = None
        self.used_at = next(_ticks)
        self.evicted_at = -math.inf  # when it last had to leave a GPU, by time.monotonic

    def _move_to_host(self) -> None:
        if self._memory:
            if self.is_on_gpu:
                self.evicted_at = time.monotonic()
            self._array = None if self._original else self.read()  # A replica is just dropped.
            self._memory._residents.discard(self)
            self._leave_device()

    def _leave_device(self) -> None:
        if self._charge:
            self._charge.release()
            self._buffer = self._memory = self._charge = None

    # A device's budget mirrors its memory, which a tensor keeps for as long as it lives.
    __del__ = _leave_device


Tensor = np.ndarray | ManagedTensor


class DeviceMemory:
    """A device's budget, and the tensors that take it up."""

    def __init__(self, backend: Backend, limit: int) -> None:
        self.backend = backend
        self.budget = Budget(f"the memory of {backend.name}", limit)
        # Copies go before anything moves. This takes the bytes to free, and the tensors to spare.
        self.drop_copies: Callable[[int, set[ManagedTensor]], object] = lambda *_: None
        self._residents: weakref.WeakSet[ManagedTensor] = weakref.WeakSet()
        self._replicas = weakref.WeakKeyDictionary[Version, ManagedTensor]()

    def resident_bytes(self) -> int:
        """Return the size of the tensors that are here, without replicas and scratch memory."""
        return self.budget.used - sum(charge.nbytes for charge in self.budget.temporary_charges())

    def holds(self, tensor: ManagedTensor) -> bool:
        """Return whether the tensor, or a replica of it, is here."""
        return tensor._memory is self or self._replicas.get(tensor.version, tensor)._memory is self

    def evicted_at(self, tensor: ManagedTensor) -> float:
        """Return when the tensor, or its replica here, last had to leave a GPU."""
        return max(tensor.evicted_at, self._replicas.get(tensor.version, tensor).evicted_at)

    def writable(self, tensors: Sequence[ManagedTensor | None]) -> list[Buffer | None]:
        """Return each tensor's buffer if its next value may be written there, or else None."""
        with _lock:
            return [
                t._buffer if t and t._memory is self and not t.is_shared else None for t in tensors
            ]

    @contextlib.contextmanager
    def drafting(
        self, tensors: Sequence[ManagedTensor | None], wanted: Collection[int]
    ) -> Iterator[list[Draft | None]]:
        """Lend the `wanted` tensors to a run on the CPU, as far as nobody else can see them.

        What the run writes is undone at the block's end, unless `adopt` has taken its results.
        """
        drafts: list[Draft | None] = [None] * len(tensors)
        with _lock:
            for position in wanted:
                (buffer,) = self.writable([tensor := tensors[position]])
                if tensor and buffer:
                    tensor._draft = drafts[position] = Draft.of(buffer)
        try:
            yield drafts
        finally:
            for position in wanted:
                if (tensor := tensors[position]) and (draft := tensor._draft):
                    draft.undo()
                    with _lock:
                        tensor._draft = None

    def adopt(
        self, buffers: Sequence[Buffer], old: Sequence[ManagedTensor | None], is_update: bool = True
    ) -> dict[int, ManagedTensor]:
        """Take over a run's results, which replace `old` and for which memory was reserved.

        An old tensor takes its new value in place if it can. Return the others, by position.
        """
        fresh, now = {}, next(_ticks)
        with _lock:
            for position, (buffer, tensor) in enumerate(zip(buffers, old, strict=True)):
                is_writable = tensor and tensor._memory is self and not tensor.is_shared
                if tensor and (
                    tensor._buffer is buffer or (is_writable and tensor.spec == buffer.spec)
                ):
                    tensor._buffer, tensor.used_at = buffer, now
                    tensor._draft, tensor.version = None, Version(is_update)
                else:
                    fresh[position] = tensor = ManagedTensor._without_value(buffer.spec)
                    self._settle(tensor, buffer)
        return fresh

    def reserve(
        self, arguments: Sequence[Tensor], scratch: int, before_moving: Callable[[], None]
    ) -> Reservation | None:
        """Bring a run's tensors here and set bytes aside, or return None if other runs hinder it.

        It takes all or nothing, so runs that wait for memory cannot deadlock.
        """
        tensors = [x for x in arguments if type(x) is ManagedTensor]
        with _lock:
            absent = [tensor for tensor in tensors if tensor._memory is not self]
            if absent:
                arguments = [self._local(x) if type(x) is ManagedTensor else x for x in arguments]
                tensors = [x for x in arguments if type(x) is ManagedTensor]
                absent = [tensor for tensor in tensors if tensor._memory is not self]
            if absent or self.budget.used + scratch > self.budget.limit:
                before_moving()
                if not self._bring(set(absent), set(tensors), scratch):
                    return None
            buffers = [x._buffer if type(x) is ManagedTensor else x for x in arguments]
            return Reservation(tensors, buffers, self.budget.charge(scratch, kind=Kind.RUNNING))

    def evict_idle(self) -> None:
        with _lock:
            for tensor in set(self._residents) - _pinned():
                tensor._move_to_host()

    def evict(self, tensors: Iterable[ManagedTensor]) -> set[ManagedTensor]:
        """Take tensors and their replicas off the device. Return those that runs are using."""
        in_use = set()
        for tensor in tensors:
            with _lock:
                self._replicas.pop(tensor.version, None)
                if tensor._memory is self and tensor in _pinned():
                    in_use.add(tensor)
                elif tensor._memory is self:
                    self._require_host_room(tensor.nbytes)
                    tensor._move_to_host()
        return in_use

    def _require_host_room(self, nbytes: int) -> None:
        if self.backend.has_own_memory:
            current_caller.get().account.host.require(nbytes, f"making room on {self.backend.name}")

    def _local(self, tensor: ManagedTensor) -> ManagedTensor:
        """Return the tensor to bring here: itself, or a replica if others use it elsewhere."""
        if tensor._memory is self:
            return tensor
        if not (tensor.is_shared and (self.backend.has_own_memory or tensor.is_on_gpu)):
            self._replicas.pop(tensor.version, None)
        elif tensor._memory and tensor.version not in self._replicas:
            self._replicas[tensor.version] = replica = ManagedTensor._without_value(tensor.spec)
            replica._original = weakref.ref(tensor)
        return self._replicas.get(tensor.version, tensor)

    def _bring(self, absent: set[ManagedTensor], tensors: set[ManagedTensor], scratch: int) -> bool:
        needed = scratch + sum(tensor.spec.nbytes for tensor in absent)
        if needed > self.budget.free:
            total = scratch + sum(tensor.spec.nbytes for tensor in tensors)
            if total > self.budget.limit:
                raise OutOfMemoryError(
                    f"the run needs {total:,} bytes at once, and {self.budget.name} is "
                    f"{self.budget.limit:,}"
                )
            self.drop_copies(needed - self.budget.free, tensors | _pinned())
            if needed > self.budget.free and not self._make_room(
                needed - self.budget.free, tensors
            ):
                return False
        if not _pinned().isdisjoint(absent):  # A run on another device is using one of them.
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
        self._require_host_room(nbytes)
        for tensor in sorted(idle, key=lambda tensor: tensor.used_at):
            if nbytes > 0:
                nbytes -= tensor.spec.nbytes
                tensor._move_to_host()
        return True

    def _settle(self, tensor: ManagedTensor, buffer: Buffer) -> None:
        tensor._buffer, tensor._memory, tensor._array = buffer, self, None
        kind = Kind.CACHED if tensor._original else Kind.STORED
        tensor._charge = self.budget.charge(buffer.spec.nbytes, kind=kind)
        self._residents.add(tensor)


class Reservation:
    """Keeps tensors on their device, and scratch memory free there, until it is released."""

    def __init__(self, tensors: list[ManagedTensor], buffers: list[Any], scratch: Charge) -> None:
        self.tensors = tensors
        self.buffers = buffers  # the run's arguments, as a back end takes them
        self._scratch = scratch
        now = next(_ticks)
        for tensor in tensors:
            tensor.used_at = now
        _reservations.add(self)

    def release(self) -> None:
        self._scratch.release()
        with _lock:
            _reservations.remove(self)


def _pinned() -> set[ManagedTensor]:
    return {tensor for reservation in _reservations for tensor in reservation.tensors}
