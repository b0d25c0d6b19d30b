"""Layout: strided views of device memory, which make most shape primitives free."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from outboard_kernels.cuda.plan import Pointer, Region
from outboard_kernels.program import Shape, Spec


class View(NamedTuple):
    region: Region
    dtype: np.dtype
    shape: Shape
    strides: Shape  # in elements, as is the offset
    offset: int = 0

    @classmethod
    def dense(cls, region: Region, spec: Spec, offset: int = 0) -> "View":
        return cls(region, spec.dtype, spec.shape, dense_strides(spec.shape), offset)

    @property
    def spec(self) -> Spec:
        return Spec(self.dtype, self.shape)

    @property
    def pointer(self) -> Pointer:
        return Pointer(self.region, self.offset * self.dtype.itemsize)

    @property
    def is_dense(self) -> bool:
        _, (strides,) = collapse(self.shape, [self.strides])
        return strides in ((), (1,)) or 0 in self.shape

    @property
    def reach(self) -> int:
        """How far an element can lie from the first, in elements."""
        return sum(abs(stride) * n for stride, n in zip(self.strides, self.shape, strict=True))

    def transpose(self, axes: Shape) -> "View":
        return self._replace(shape=pick(self.shape, axes), strides=pick(self.strides, axes))

    def broadcast(self, shape: Shape) -> "View":
        kept = (0 if n == 1 else s for n, s in zip(self.shape, self.strides, strict=True))
        return self._replace(shape=shape, strides=(*[0] * (len(shape) - len(self.shape)), *kept))

    def slice(self, starts: Shape, steps: Shape, shape: Shape) -> "View":
        offset = self.offset + sum(_times(starts, self.strides))
        return self._replace(shape=shape, strides=_times(steps, self.strides), offset=offset)

    def windows(self, shape: Shape, strides: Shape, dilations: Shape) -> "View":
        lead = len(self.shape) - len(strides)
        spatial = self.strides[lead:]
        return self._replace(
            shape=shape,
            strides=_times(spatial, dilations) + self.strides[:lead] + _times(spatial, strides),
        )

    def reshape(self, shape: Shape) -> "View | None":
        """The same elements in another shape, or None if no strides can describe that."""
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
        return self._replace(shape=shape, strides=tuple(reversed(strides)))


def dense_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def pick(values: Shape, axes: Sequence[int]) -> Shape:
    return tuple(values[axis] for axis in axes)


def collapse(shape: Shape, strides: Sequence[Shape]) -> tuple[Shape, list[Shape]]:
    """Drop axes of extent 1, and merge neighbours that every operand walks as one axis."""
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
    return tuple(extents), [tuple(column[k] for column in columns) for k in range(len(strides))]


def _times(a: Shape, b: Shape) -> Shape:
    return tuple(x * y for x, y in zip(a, b, strict=True))
