"""Primitives that look along axes, on NumPy."""

import math

import numpy as np

from outboard_kernels.dtypes import computed_in, identity

# Up to this many terms are combined slab by slab. For a pooling window, NumPy's own reduction
# would start an inner loop of two or three elements for each result.
_FEW_TERMS = 27


def reduce(x: np.ndarray, *, operation: str, axes: tuple[int, ...], ties: str) -> np.ndarray:
    combine = getattr(np, operation)
    terms = [x.shape[axis] for axis in axes]
    if axes == tuple(range(len(axes))) and 1 < math.prod(terms) <= min(_FEW_TERMS, x.size // 256):
        first, second, *others = (x[term] for term in np.ndindex(*terms))
        result = combine(first, second)
        for slab in others:
            combine(result, slab, out=result)
        return result.reshape((1,) * len(axes) + result.shape)
    initial = identity(operation, x.dtype)
    return combine.reduce(x, axes, dtype=x.dtype, keepdims=True, initial=initial)


def argsort(x: np.ndarray, *, axis: int) -> np.ndarray:
    keys = x.astype(computed_in(x.dtype), copy=False)
    return np.argsort(keys, axis, kind="stable").astype(np.int64, copy=False)
