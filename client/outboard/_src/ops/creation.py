"""Operations that make tensors. Without a dtype, floats are float32."""

from typing import Any

import numpy as np

from outboard._src.ops.arguments import Ints, TensorLike, apply_sized, invalid, size
from outboard._src.ops.elementwise import astype
from outboard._src.ops.shapes import broadcast_to, take
from outboard._src.tensor import Tensor, apply, first_tensor, operation
from outboard._src.tracing.lengths import is_varying
from outboard_protocol import wire

__all__ = [
    "asarray", "full", "zeros", "ones", "full_like", "zeros_like", "ones_like", "arange",
    "linspace", "eye", "one_hot",
]  # fmt: skip


def asarray(x: TensorLike, dtype: Any = None) -> Tensor:
    """Convert a number or an array to a tensor. Its contents become part of the graph."""
    if dtype is None:
        return x if isinstance(x, Tensor) else apply("outboard.Read", x)
    if is_varying(x) and (wire.as_dtype(dtype).kind not in "iu" or np.dtype(dtype) == np.int64):
        return astype(x, dtype)
    if isinstance(x, int | list | tuple) and first_tensor([x]) is None:
        try:  # The server would wrap a large int around, and would get floats as float32.
            x = np.asarray(x, wire.as_dtype(dtype))
        except (OverflowError, TypeError, ValueError) as error:
            raise invalid(f"not an array of {wire.as_dtype(dtype)}: {error}") from None
    return astype(x, dtype)


def full(shape: Ints, fill_value: TensorLike, dtype: Any = None) -> Tensor:
    """Return a tensor that is filled with one value."""
    return broadcast_to(asarray(fill_value, dtype), shape)


def zeros(shape: Ints, dtype: Any = None) -> Tensor:
    """Return a tensor of zeros."""
    return full(shape, 0.0, dtype)


def ones(shape: Ints, dtype: Any = None) -> Tensor:
    """Return a tensor of ones."""
    return full(shape, 1.0, dtype)


@operation
def full_like(x: TensorLike, fill_value: TensorLike, dtype: Any = None) -> Tensor:
    """Return a tensor filled with one value, with the shape and by default the dtype of `x`."""
    x = x.detach() if isinstance(x, Tensor) else x  # The result must not require a gradient.
    value = apply("CastLike", fill_value, x) if dtype is None else asarray(fill_value, dtype)
    return apply("Expand", value, apply("Shape", x))


def zeros_like(x: TensorLike, dtype: Any = None) -> Tensor:
    """Return zeros, with the shape and by default the dtype of `x`."""
    return full_like(x, 0, dtype)


def ones_like(x: TensorLike, dtype: Any = None) -> Tensor:
    """Return ones, with the shape and by default the dtype of `x`."""
    return full_like(x, 1, dtype)


@operation
def arange(
    start: TensorLike, stop: TensorLike = None, step: TensorLike = 1, dtype: Any = None
) -> Tensor:
    """Count from `start` up to `stop`, exclusive, by `step`; with one argument, from 0 to that."""
    if stop is None:
        start, stop = 0, start
    # Python floats alone would count in float32.
    if dtype is not None and wire.as_dtype(dtype) == np.float64:
        step = astype(step, np.float64)
    counted = apply("Range", start, stop, step)
    return counted if dtype is None else astype(counted, dtype)


def linspace(
    start: TensorLike, stop: TensorLike, num: int = 50, endpoint: bool = True, *, dtype: Any = None
) -> Tensor:
    """Return `num` evenly spaced points from `start` to `stop`, along a new first axis."""
    dtype = None if dtype is None else wire.as_dtype(dtype)
    settings = {"num": size(num, "the number of points"), "endpoint": endpoint, "dtype": dtype}
    return apply_sized("outboard.Linspace", start, stop, sized="num", **settings)


def eye(N: int, M: int | None = None, k: int = 0, dtype: Any = np.float32) -> Tensor:
    """Return a matrix with ones on the k-th diagonal, and zeros elsewhere."""
    return apply("EyeLike", zeros((N, N if M is None else M), dtype), k=k)


@operation
def one_hot(
    indices: TensorLike, num_classes: int, *, axis: int = -1, dtype: Any = np.float32
) -> Tensor:
    """Return `eye(num_classes)[indices]`, with the classes along `axis`."""
    depth = size(num_classes, "the number of classes")
    checked = take(arange(depth), indices)  # OneHot alone would accept an index out of range.
    return apply("OneHot", checked, depth, np.array([0, 1], wire.as_dtype(dtype)), axis=axis)
