"""Primitives that reduce, accumulate or sort along axes."""

import math

from outboard_kernels.dtypes import INT64
from outboard_kernels.program import Spec
from outboard_server.compiler.primitives.promotion import floating, widened_exactly
from outboard_server.compiler.primitives.shapes import Axes, axes_of, axis_of, squeeze
from outboard_server.compiler.primitives.value import Value, emit


def reduce_sum(x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    """Sum in the dtype of `x`, so that a sum of bools is their "or"."""
    return _reduce("add", x, axes, keepdims)


def reduce_mean(x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    count = math.prod(x.shape[axis] for axis in axes_of(x, axes))
    return (reduce_sum(widened_exactly(x), axes, keepdims) / count).astype(floating(x).dtype)


def reduce_max(x: Value, axes: Axes = None, keepdims: bool = False, ties: str = "share") -> Value:
    """Return the maximum, which for no elements is the dtype's lowest value.

    `ties` says whether equal maxima "share" the gradient, or the "first" of them takes it.
    """
    return _reduce("maximum", x, axes, keepdims, ties)


def reduce_min(x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    return _reduce("minimum", x, axes, keepdims)


def _reduce(operation: str, x: Value, axes: Axes, keepdims: bool, ties: str = "share") -> Value:
    named = axes_of(x, axes)
    if reduced := tuple(sorted(axis for axis in named if x.shape[axis] != 1)):
        shape = tuple(1 if axis in reduced else extent for axis, extent in enumerate(x.shape))
        x = emit("reduce", (x,), Spec(x.dtype, shape), operation=operation, axes=reduced, ties=ties)
    return x if keepdims else squeeze(x, named)


def cumsum(x: Value, axis: int) -> Value:
    return emit("cumsum", (x,), x.spec, axis=axis_of(x, axis))


def argsort(x: Value, axis: int) -> Value:
    """Return the int64 positions that sort `x` stably, in ascending order and with NaN last."""
    return emit("argsort", (x,), Spec(INT64, x.shape), axis=axis_of(x, axis))
