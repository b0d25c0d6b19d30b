"""Values, which never change, and the storages that tensors share and write to."""

from __future__ import annotations

import math
import weakref
from typing import NamedTuple

import numpy as np
import torch

from outboard._src.transport.session import Held
from outboard_protocol import wire
from outboard_protocol.errors import Error, TracingError


class Layout(NamedTuple):
    """How a tensor's elements lie in its storage, from its offset on."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Layout:
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride())

    @classmethod
    def contiguous(cls, dtype: torch.dtype, shape: tuple[int, ...]) -> Layout:
        return cls.of(torch.empty(shape, dtype=dtype, device="meta"))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> int:
        """How many of the storage's elements there are from the first to the last."""
        reach = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        return reach + 1 if self.size else 0

    @property
    def order(self) -> list[int]:
        """The axes, from the outermost in memory to the innermost."""
        return sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis])

    @property
    def is_dense(self) -> bool:
        """Whether the elements fill their span, each in a place of its own."""
        filled = 1
        for axis in reversed(self.order):
            if self.shape[axis] > 1 and self.strides[axis] != filled:
                return not self.size
            filled *= self.shape[axis]
        return True


class Blob(NamedTuple):
    name: str
    spec: wire.TensorSpec
    # With an "owner/name" here, the blob is *foreign*: any workspace's graph may read it.
    workspace: str = ""


class InFluxError(TracingError):
    """It is the place of a storage's value while steps in flight write that storage."""


class Value:
    """An operand or a result of an instruction.

    Its `place` says where the contents are: nowhere yet, in an array that has not been uploaded, or
    on the server. If they could not be computed, it is the error that says why.
    """

    __slots__ = ("copy", "owner", "place", "previous")

    def __init__(self, place: np.ndarray | Held | Blob | Error | None = None) -> None:
        self.place = place
        # Contents that are on the server may be here too, if they are small and cannot change.
        self.copy: np.ndarray | None = None
        self.owner: weakref.ref[Storage] | None = None
        self.previous: Value | None = None  # It is the owner's value before, until this is sent.

    @property
    def is_foreign(self) -> bool:
        return type(self.place) is Blob and bool(self.place.workspace)

    @property
    def storage(self) -> Storage | None:
        """The storage that has this value now. Without one, no later operator can read it."""
        storage = self.owner and self.owner()
        return storage if storage and storage.value is self else None


class Storage:
    """What a tensor shares with its views. A write gives it another value.

    The value has the shape of `layout`, which is dense. It is None until something is written.
    """

    __slots__ = ("__weakref__", "blob", "layout", "value")

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.value: Value | None = None
        self.blob: Blob | None = None  # If this is set, each new value is assigned to it.

    def assign(self, value: Value) -> None:
        """Take a value that no storage has had. So a value that is replaced is free for reuse."""
        value.owner, value.previous = weakref.ref(self), self.value
        self.value = value
