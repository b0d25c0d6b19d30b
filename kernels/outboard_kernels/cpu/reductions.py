"""Reductions and running sums on NumPy."""

import math

import numpy as np

from outboard_kernels.cpu import pieces
from outboard_kernels.dtypes import FLOAT32, FLOAT64, FLOATS, HALVES, computed_in, identity
from outboard_kernels.program import Spec

# Up to this many terms are combined slab by slab. For a pooling window, NumPy's own reduction
# would start an inner loop of two or three elements for each result.
_FEW_TERMS = 27
# A sum adds at most this many floats in sequence, since its rounding error grows with that number.
_RUN = 16


def reduce(x: np.ndarray, *, operation: str, axes: tuple[int, ...], ties: str) -> np.ndarray:
    if 0 < x.size <= pieces.PIECE:
        result = _reduce(x, operation, axes)
        return result.astype(x.dtype) if x.dtype in HALVES else result
    count = math.prod(x.shape[axis] for axis in axes)
    shape = tuple(1 if axis in axes else extent for axis, extent in enumerate(x.shape))
    result = np.empty_like(x, shape=shape, order="K" if all(x.strides) else "C")
    # Tiles have many results each, so that NumPy's inner loops are long along any axes.
    for tile in pieces.lanes(x, axes, min(1, _FEW_TERMS / max(1, count))):
        result[tile] = _reduce_by_halving(x[tile], operation, axes)
    return result


def scratch_size(x: Spec, result: Spec) -> int:
    """Return the most elements that `reduce` holds, beside its operand and its result."""
    piece = min(x.size, pieces.PIECE)
    partial_results = min(result.size, piece) * (x.size // pieces.PIECE).bit_length()
    partial_sums = piece // _RUN if x.size > _RUN * result.size else 0
    widened = piece + min(result.size, piece) if x.dtype in HALVES else 0
    return min(partial_results, piece) + partial_sums + widened


def _reduce_by_halving(x: np.ndarray, operation: str, axes: tuple[int, ...]) -> np.ndarray:
    """Reduce each half and combine the two, so that a sum in pieces is as accurate as a whole."""
    if x.size <= pieces.PIECE:
        pieces.yield_point()
        return _reduce(x, operation, axes)
    axis = next(axis for axis in pieces.memory_order(x) if x.shape[axis] > 1)
    halves = [_reduce_by_halving(half, operation, axes) for half in np.array_split(x, 2, axis)]
    return getattr(np, operation)(*halves) if axis in axes else np.concatenate(halves, axis)


def _reduce(x: np.ndarray, operation: str, axes: tuple[int, ...]) -> np.ndarray:
    """Reduce in one piece. The result of 16-bit floats is float32."""
    x = x.astype(FLOAT32) if x.dtype in HALVES else x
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
    """Sum with little rounding error. NumPy's sum is pairwise only along contiguous axes."""
    if contiguous := _contiguous_axes(x, axes):
        x = np.add.reduce(x, contiguous, keepdims=True)
    for axis in axes:
        if axis not in contiguous:
            x = _cascade_sum(x.swapaxes(0, axis)).swapaxes(0, axis)
    return x


def _contiguous_axes(x: np.ndarray, axes: tuple[int, ...]) -> tuple[int, ...]:
    """Return those of the axes that together span one contiguous block of memory."""
    by_stride = {x.strides[axis]: axis for axis in axes}
    found, block = [], x.itemsize
    while (axis := by_stride.pop(block, None)) is not None:
        found.append(axis)
        block *= x.shape[axis]
    return tuple(found)


def _cascade_sum(rows: np.ndarray) -> np.ndarray:
    """Sum the rows into one row: first short runs of them, then runs of those sums, and so on."""
    while len(rows) > _RUN:
        runs = -(-len(rows) // _RUN)
        length, left_over = divmod(len(rows), runs)
        sums = np.add.reduce(rows[left_over:].reshape(length, runs, *rows.shape[1:]))
        if left_over:
            sums[:left_over] += rows[:left_over]
        rows = sums
    return np.add.reduce(rows, keepdims=True)


def cumsum(x: np.ndarray, *, axis: int) -> np.ndarray:
    """Return running sums. Floats are added in float64, or a long sum would lose small terms."""
    wide = FLOAT64 if x.dtype in FLOATS else x.dtype
    if x.size <= pieces.PIECE:
        return _narrowed(np.cumsum(x, axis, dtype=wide), x.dtype)
    result = np.empty(x.shape, x.dtype)
    first, last = pieces.along(axis, slice(1)), pieces.along(axis, slice(-1, None))
    for tile in pieces.lanes(x, [axis]):
        carried = None
        for (span,) in pieces.tiles((x.shape[axis],)):
            part = pieces.along(axis, span)
            sums = x[tile][part].astype(wide)
            if carried is not None:
                sums[first] += carried
            np.cumsum(sums, axis, dtype=wide, out=sums)
            carried = sums[last].copy()
            result[tile][part] = _narrowed(sums, x.dtype)
    return result


def _narrowed(sums: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return sums.astype(computed_in(dtype), copy=False).astype(dtype, copy=False)
