"""Reductions and running totals along axes. With `axis=None`, they cover the whole tensor."""

from typing import Any

import numpy as np

from outboard._src.ops.arguments import Axes, TensorLike, int_tensor, integer
from outboard._src.ops.elementwise import astype
from outboard._src.ops.shapes import reshape
from outboard._src.tensor import Tensor, apply

__all__ = [
    "sum", "prod", "mean", "var", "std", "max", "min", "any", "all", "logsumexp", "argmax",
    "argmin", "cumsum", "cumprod",
]  # fmt: skip


def _reduce(operator: str, x: TensorLike, axis: Axes, keepdims: bool, **settings: Any) -> Tensor:
    axes = None if axis is None else int_tensor(axis, "an axis")
    is_given = axis is not None
    return apply(operator, x, axes, keepdims=keepdims, noop_with_empty_axes=is_given, **settings)


def _promoted(x: TensorLike, to: str, dtype: Any = None) -> Tensor:
    return apply("outboard.Promote", x, to=to) if dtype is None else astype(x, dtype)


def sum(x: TensorLike, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    """Return the sum. Bools and integers are summed in 64 bits."""
    return _reduce("ReduceSum", _promoted(x, "sum", dtype), axis, keepdims)


def prod(x: TensorLike, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    """Return the product. Bools and integers are multiplied in 64 bits."""
    return _reduce("ReduceProd", _promoted(x, "sum", dtype), axis, keepdims)


def mean(x: TensorLike, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    """Return the mean."""
    if dtype is None:
        return _reduce("outboard.ReduceMean", x, axis, keepdims)
    return _reduce("ReduceMean", astype(x, dtype), axis, keepdims)


def var(x: TensorLike, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Tensor:
    """Return the variance: the sum of squared deviations from the mean, over `count - ddof`."""
    return _reduce("outboard.ReduceVariance", x, axis, keepdims, ddof=ddof)


def std(x: TensorLike, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Tensor:
    """Return the standard deviation, `sqrt(var(x))`. Where that is 0, so is the gradient."""
    return _reduce("outboard.ReduceStd", x, axis, keepdims, ddof=ddof)


def max(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return the maximum; for no elements, the dtype's lowest value. Ties share the gradient."""
    return _reduce("ReduceMax", x, axis, keepdims)


def min(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return the minimum; for no elements, the dtype's highest value. Ties share the gradient."""
    return _reduce("ReduceMin", x, axis, keepdims)


def any(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return whether any element is true."""
    return max(astype(x, bool), axis, keepdims=keepdims)


def all(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return whether every element is true."""
    return min(astype(x, bool), axis, keepdims=keepdims)


def logsumexp(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return `log(sum(exp(x)))`, without overflow."""
    return _reduce("ReduceLogSumExp", _promoted(x, "float"), axis, keepdims)


def _position(operator: str, x: TensorLike, axis: int | None, keepdims: bool) -> Tensor:
    if axis is not None:
        return apply(operator, x, axis=axis, keepdims=keepdims)
    flat = apply(operator, reshape(x, -1), keepdims=False)
    return reshape(flat, [1] * apply("Identity", x).ndim) if keepdims else flat


def argmax(x: TensorLike, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """Return the position of the first maximum."""
    return _position("ArgMax", x, axis, keepdims)


def argmin(x: TensorLike, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """Return the position of the first minimum."""
    return _position("ArgMin", x, axis, keepdims)


def _accumulate(operator: str, x: TensorLike, axis: int | None, dtype: Any) -> Tensor:
    if axis is None:
        x, axis = reshape(x, -1), 0
    return apply(operator, _promoted(x, "sum", dtype), np.int64(integer(axis, "the axis")))


def cumsum(x: TensorLike, axis: int | None = None, dtype: Any = None) -> Tensor:
    """Return running sums along an axis; by default, of flattened `x`."""
    return _accumulate("CumSum", x, axis, dtype)


def cumprod(x: TensorLike, axis: int | None = None, dtype: Any = None) -> Tensor:
    """Return running products along an axis; by default, of flattened `x`."""
    return _accumulate("CumProd", x, axis, dtype)
