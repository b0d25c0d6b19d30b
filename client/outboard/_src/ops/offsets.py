"""Slices at offsets that are tensors."""

from outboard._src.ops.arguments import TensorLike, integer
from outboard._src.tensor import Tensor, apply

__all__ = ["dynamic_slice", "dynamic_update_slice"]


def dynamic_slice(x: TensorLike, start: TensorLike, length: TensorLike, axis: int = 0) -> Tensor:
    """Return `length` slices along an axis from `start` on. It is an error if one is missing."""
    return apply("outboard.DynamicSlice", x, start, length, axis=integer(axis, "the axis"))


def dynamic_update_slice(
    x: TensorLike, update: TensorLike, start: TensorLike, axis: int = 0
) -> Tensor:
    """Return a copy of `x` with `update` written along an axis, from `start` on."""
    return apply("outboard.DynamicUpdateSlice", x, update, start, axis=integer(axis, "the axis"))
