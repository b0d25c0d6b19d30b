"""Operations that order elements. Ties keep their order, and NaN is above every number."""

import itertools
from typing import Any

from outboard.ops.arguments import TensorLike
from outboard.ops.shapes import reshape
from outboard.tensor import Tensor, apply, apply_many

__all__ = ["sort", "argsort", "top_k", "unique"]


def _order(operator: str, x: TensorLike, axis: int | None, descending: bool) -> Tensor:
    return apply(operator, reshape(x, -1) if axis is None else x, axis=axis, descending=descending)


def sort(x: TensorLike, axis: int | None = -1, *, descending: bool = False) -> Tensor:
    """The elements in order along an axis; with `axis=None`, flattened."""
    return _order("outboard.Sort", x, axis, descending)


def argsort(x: TensorLike, axis: int | None = -1, *, descending: bool = False) -> Tensor:
    """The positions from which `sort` takes its elements."""
    return _order("outboard.ArgSort", x, axis, descending)


def top_k(x: TensorLike, k: int, axis: int = -1, *, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The `k` largest or smallest elements along an axis, best first, and their positions."""
    values, positions = apply_many("TopK", 2, x, k, axis=axis, largest=largest)
    return values, positions


def unique(
    x: TensorLike,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
) -> Any:
    """The distinct elements, or slices along an axis, in order; in a tuple with what is asked for.

    That is where each first occurs, which of them each part of `x` is, and how often each occurs.
    """
    values, firsts, inverse, counts = apply_many("Unique", 4, x, axis=axis)
    if return_inverse and axis is None:
        inverse = apply("Reshape", inverse, apply("Shape", x), allowzero=True)
    wanted = (return_index, return_inverse, return_counts)
    extras = list(itertools.compress((firsts, inverse, counts), wanted))
    return (values, *extras) if extras else values
