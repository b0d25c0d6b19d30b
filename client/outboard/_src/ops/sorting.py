"""Operations that order elements. Ties keep their order, and NaN is above every number."""

import itertools
from typing import Any

import numpy as np

from outboard._src.ops.arguments import Axes, TensorLike, int_tensor
from outboard._src.ops.shapes import reshape
from outboard._src.tensor import Tensor, apply, apply_many, first_tensor

__all__ = ["sort", "argsort", "top_k", "unique", "quantile", "median"]


def _order(operator: str, x: TensorLike, axis: int | None, descending: bool) -> Tensor:
    return apply(operator, reshape(x, -1) if axis is None else x, axis=axis, descending=descending)


def sort(x: TensorLike, axis: int | None = -1, *, descending: bool = False) -> Tensor:
    """Return the elements in order along an axis; with `axis=None`, flattened."""
    return _order("outboard.Sort", x, axis, descending)


def argsort(x: TensorLike, axis: int | None = -1, *, descending: bool = False) -> Tensor:
    """Return the positions from which `sort` takes its elements."""
    return _order("outboard.ArgSort", x, axis, descending)


def top_k(x: TensorLike, k: int, axis: int = -1, *, largest: bool = True) -> tuple[Tensor, Tensor]:
    """Return the `k` largest or smallest elements along an axis, best first, and their indices."""
    values, positions = apply_many("TopK", 2, x, k, axis=axis, largest=largest)
    return values, positions


def quantile(
    x: TensorLike,
    q: TensorLike,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    skip_nans: bool = False,
) -> Tensor:
    """Return the values that have a fraction `q` of the elements below, interpolated linearly.

    A NaN makes the result NaN, unless `skip_nans` is set.
    """
    if isinstance(q, list | tuple) and first_tensor(q) is None:
        q = np.asarray(q, np.float64)  # float32 would miss its place on a long axis.
    axes = None if axis is None else int_tensor(axis, "an axis")
    return apply("outboard.Quantile", x, q, axes, keepdims=keepdims, skip_nans=skip_nans)


def median(
    x: TensorLike, axis: Axes = None, *, keepdims: bool = False, skip_nans: bool = False
) -> Tensor:
    """Return the middle element, or the mean of the middle two."""
    return quantile(x, 0.5, axis, keepdims=keepdims, skip_nans=skip_nans)


def unique(
    x: TensorLike,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
) -> Any:
    """Return the distinct elements in order or, with `axis`, the distinct slices.

    The flags make the result a tuple, and add: where each first occurs, which of them each part of
    `x` is, and how often each occurs.
    """
    values, firsts, inverse, counts = apply_many("Unique", 4, x, axis=axis)
    if return_inverse and axis is None:
        inverse = apply("Reshape", inverse, apply("Shape", x), allowzero=True)
    wanted = (return_index, return_inverse, return_counts)
    extras = list(itertools.compress((firsts, inverse, counts), wanted))
    return (values, *extras) if extras else values
