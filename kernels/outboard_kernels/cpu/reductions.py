"""Primitives that look along axes, on NumPy."""

import math

import numpy as np

from outboard_kernels.dtypes import FLOAT64, FLOATS, computed_in, identity

# Up to this many terms are combined slab by slab. For a pooling window, NumPy's own reduction
# would start an inner loop of two or three elements for each result.
_FEW_TERMS = 27
# The most floats that a sum adds one after another. Its rounding error grows with this number.
_RUN = 16


def reduce(x: np.ndarray, *, operation: str, axes: tuple[int, ...], ties: str) -> np.ndarray:
    combine = getattr(np, operation)
    terms = [x.shape[axis] for axis in axes]
    count = math.prod(terms)
    if axes == tuple(range(len(axes))) and 1 < count <= min(_FEW_TERMS, x.size // 256):
        first, second, *others = (x[term] for term in np.ndindex(*terms))
        result = combine(first, second)
        for slab in others:
            combine(result, slab, out=result)
        return result.reshape((1,) * len(axes) + result.shape)
    if operation == "add" and count > _RUN and x.dtype in FLOATS:
        return _accurate_sum(x, axes)
    initial = identity(operation, x.dtype)
    return combine.reduce(x, axes, dtype=x.dtype, keepdims=True, initial=initial)


def _accurate_sum(x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """NumPy sums pairwise only what is contiguous. Along other axes it adds one row at a time."""
    if contiguous := _contiguous_axes(x, axes):
        x = np.add.reduce(x, contiguous, keepdims=True)
    for axis in axes:
        if axis not in contiguous:
            x = _cascade_sum(x.swapaxes(0, axis)).swapaxes(0, axis)
    return x


def _contiguous_axes(x: np.ndarray, axes: tuple[int, ...]) -> tuple[int, ...]:
    """Those of the axes that together span one unbroken block of memory."""
    by_stride = {x.strides[axis]: axis for axis in axes}
    found, block = [], x.itemsize
    while (axis := by_stride.pop(block, None)) is not None:
        found.append(axis)
        block *= x.shape[axis]
    return tuple(found)


def _cascade_sum(rows: np.ndarray) -> np.ndarray:
    """The sum of the rows as one row: short runs are summed, then runs of those sums, and so on."""
    while len(rows) > _RUN:
        runs = -(-len(rows) // _RUN)
        length, left_over = divmod(len(rows), runs)
        sums = np.add.reduce(rows[left_over:].reshape(length, runs, *rows.shape[1:]))
        if left_over:
            sums[:left_over] += rows[:left_over]
        rows = sums
    return np.add.reduce(rows, keepdims=True)


def cumsum(x: np.ndarray, *, axis: int) -> np.ndarray:
    """Floats are added in float64, or a long sum would stop taking in small terms."""
    wide = FLOAT64 if x.dtype in FLOATS else x.dtype
    return np.cumsum(x, axis, dtype=wide).astype(x.dtype, copy=False)


def argsort(x: np.ndarray, *, axis: int) -> np.ndarray:
    keys = x.astype(computed_in(x.dtype), copy=False)
    return np.argsort(keys, axis, kind="stable").astype(np.int64, copy=False)
