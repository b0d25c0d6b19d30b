"""Strided views. Shape primitives only change a view's strides and offset, and so cost nothing."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from outboard_kernels.cuda.plan import Pointer, Region
from outboard_kernels.extents import opaque
from outboard_kernels.program import Shape, Spec

Order = tuple[int, ...]  # of a tensor's axes in memory, the outermost first

_NOWHERE = Region("constants", 0)


class View(NamedTuple):
    """A tensor whose element at an index is found at the place `offset + index · strides`.

    `source` says what a place holds: an element of the region ("memory"), the place's own number
    ("count"), that word of the random stream in the region ("random"), or the value whose bits are
    the offset ("bits"). The last three take no memory, whatever their size.
    """

    region: Region
    dtype: np.dtype
    shape: Shape
    strides: Shape  # in elements, as is the offset
    offset: int = 0
    source: Literal["memory", "count", "random", "bits"] = "memory"

    @classmethod
    def dense(cls, region: Region, spec: Spec, order: Order | None = None) -> "View":
        return cls(region, spec.dtype, spec.shape, dense_strides(spec.shape, order))

    @classmethod
    def counting(cls, spec: Spec) -> "View":
        return cls.dense(_NOWHERE, spec)._replace(source="count")

    @classmethod
    def scalar(cls, spec: Spec, data: bytes) -> "View":
        return cls(_NOWHERE, spec.dtype, spec.shape, (0,) * len(spec.shape), _bits(data), "bits")

    @property
    def spec(self) -> Spec:
        return Spec(self.dtype, self.shape)

    @property
    def pointer(self) -> Pointer:
        assert self.source == "memory"
        return Pointer(self.region, self.offset * self.dtype.itemsize)

    @property
    def traffic(self) -> int:
        """The bytes that reading the view takes, not counting repeats along broadcast axes."""
        if self.source in ("count", "bits"):
            return 0
        moving = [n for n, stride in zip(self.shape, self.strides, strict=True) if stride]
        return math.prod(moving) * self.dtype.itemsize

    @property
    def order(self) -> Order:
        """The axes by falling stride. Broadcast axes and those of extent 1 keep their positions."""
        moving = [axis for axis, n in enumerate(self.shape) if n > 1 and self.strides[axis]]
        by_stride = iter(sorted(moving, key=lambda axis: -abs(self.strides[axis])))
        return tuple(next(by_stride) if axis in moving else axis for axis in range(len(self.shape)))

    def is_dense(self, order: Order | None = None) -> bool:
        """Return whether the view is contiguous in this order; by default, in row-major order."""
        wanted = zip(self.shape, self.strides, dense_strides(self.shape, order), strict=True)
        return 0 in self.shape or all(n == 1 or stride == dense for n, stride, dense in wanted)

    def transpose(self, axes: Sequence[int]) -> "View":
        """Reorder the axes. Those of extent 1 may be left out."""
        return self._with(pick(self.shape, axes), pick(self.strides, axes))

    def broadcast(self, shape: Shape) -> "View":
        kept = [0 if n == 1 else s for n, s in zip(self.shape, self.strides, strict=True)]
        return self._with(shape, (*[0] * (len(shape) - len(self.shape)), *kept))

    def slice(self, starts: Shape, steps: Shape, shape: Shape) -> "View":
        offset = self.offset + sum(_times(starts, self.strides))
        return self._replace(shape=shape, strides=_times(steps, self.strides), offset=offset)

    def windows(self, shape: Shape, strides: Shape, dilations: Shape) -> "View":
        lead = len(self.shape) - len(strides)
        spatial = self.strides[lead:]
        taps, positions = _times(spatial, dilations), _times(spatial, strides)
        return self._with(shape, taps + self.strides[:lead] + positions)

    def reshape(self, shape: Shape) -> "View | None":
        """Return the same elements in another shape, or None if no strides can describe that."""
        extents, (steps,) = collapse(self.shape, [self.strides])
        runs = list(zip(extents, steps, strict=True))
        strides, left, stride = [], 1, 1
        for extent in reversed(shape):
            if left == 1 and extent > 1:
                left, stride = runs.pop()
            if left % extent:
                return None
            strides.append(stride)
            left, stride = left // extent, stride * extent
        return self._with(shape, tuple(reversed(strides)))

    def _with(self, shape: Shape, strides: Shape) -> "View":
        return View(self.region, self.dtype, shape, strides, self.offset, self.source)


def dense_strides(shape: Shape, order: Order | None = None) -> Shape:
    strides, stride = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis], stride = stride, stride * shape[axis]
    return tuple(strides)


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def pick(values: Shape, axes: Sequence[int]) -> Shape:
    return tuple([values[axis] for axis in axes])


def collapse(shape: Shape, strides: Sequence[Shape]) -> tuple[Shape, list[Shape]]:
    """Drop axes of extent 1, and merge neighbours that every operand can treat as one axis."""
    extents: list[int] = []
    columns: list[list[int]] = []
    for axis, extent in enumerate(shape):
        if extent == 1:
            continue
        column = [operand[axis] for operand in strides]
        if columns and columns[-1] == [stride * extent for stride in column]:
            extents[-1] *= extent
            columns[-1] = column
        else:
            extents.append(extent)
            columns.append(column)
    return tuple(extents), [tuple([column[k] for column in columns]) for k in range(len(strides))]


@opaque
def _bits(data: bytes) -> int:
    return int.from_bytes(data, "little", signed=True)


def _times(a: Shape, b: Shape) -> Shape:
    return tuple(x * y for x, y in zip(a, b, strict=True))
