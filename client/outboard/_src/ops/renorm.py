"""Limiting the norms of slices."""

from outboard._src.ops.arguments import TensorLike, integer
from outboard._src.tensor import Tensor, apply

__all__ = ["renorm"]


def renorm(x: TensorLike, p: TensorLike, axis: int, max_norm: TensorLike) -> Tensor:
    """Scale each slice along `axis` whose p-norm exceeds `max_norm` down to that norm.

    A slice's norm is over all the other axes. `p` is above 0, and may be infinite.
    """
    return apply("outboard.Renorm", x, p, max_norm, axis=integer(axis, "the axis"))
