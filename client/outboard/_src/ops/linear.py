"""Products and norms."""

import math
from typing import Any, Literal

import numpy as np

from outboard._src.ops.arguments import (
    Axes,
    TensorLike,
    draw,
    int_tensor,
    integer,
    integers,
    invalid,
    is_several,
    shape_of,
)
from outboard._src.ops.elementwise import multiply
from outboard._src.ops.reductions import sum
from outboard._src.ops.shapes import diagonal, moveaxis, reshape
from outboard._src.tensor import Tensor, apply, operation
from outboard._src.tracing.lengths import is_varying
from outboard._src.tracing.source import user_line
from outboard_protocol.errors import ShapeError

__all__ = ["einsum", "dot", "outer", "tensordot", "trace", "norm", "attention"]


def einsum(subscripts: str, /, *operands: TensorLike) -> Tensor:
    """Sum products as `np.einsum` does. Operands are multiplied in pairs, the cheapest first."""
    if not isinstance(subscripts, str):
        raise invalid("einsum takes its subscripts first, as a string such as 'ij,jk->ik'")
    return apply("Einsum", *operands, equation=subscripts)


@operation
def dot(a: TensorLike, b: TensorLike, /) -> Tensor:
    """Sum products over the last axis of `a` and the second last, or only, axis of `b`."""
    left, right = shape_of(a), shape_of(b)
    if not left or not right:
        return apply("Mul", a, b)
    if len(right) <= 2:
        return apply("MatMul", a, b)
    *leading, inner, last = right
    columns = reshape(moveaxis(b, -2, 0), (inner, math.prod(leading) * last))
    return reshape(apply("MatMul", a, columns), (*left[:-1], *leading, last))


@operation
def outer(a: TensorLike, b: TensorLike, /) -> Tensor:
    """Return the matrix of each element of `a` times each element of `b`."""
    return reshape(a, (-1, 1)) * reshape(b, -1)


@operation
def tensordot(a: TensorLike, b: TensorLike, axes: Any = 2) -> Tensor:
    """Sum products over the last `axes` axes of `a` and the first of `b`, or over two lists."""
    if is_several(axes):
        of_a, of_b = (integers(summed, "an axis") for summed in axes)
    else:
        count = integer(axes, "the number of axes")
        of_a, of_b = list(range(-count, 0)), list(range(count))
    left = moveaxis(a, of_a, range(-len(of_a), 0))
    right = moveaxis(b, of_b, range(len(of_b)))
    kept, of_left, of_right = left.ndim - len(of_a), shape_of(left), shape_of(right)
    rows, summed, columns = of_left[:kept], of_left[kept:], of_right[len(of_b) :]
    if summed != of_right[: len(of_b)]:
        raise ShapeError(
            f"tensordot at {user_line()}: the summed axes have the extents {list(summed)} in one "
            f"operand and {list(of_right[: len(of_b)])} in the other"
        )
    inner = math.prod(summed)
    product = reshape(left, (math.prod(rows), inner)) @ reshape(right, (inner, math.prod(columns)))
    return reshape(product, (*rows, *columns))


def trace(
    x: TensorLike, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None
) -> Tensor:
    """Return the sum of a diagonal."""
    return sum(diagonal(x, offset, axis1, axis2), -1, dtype)


def norm(
    x: TensorLike,
    ord: float | Literal["fro"] | None = None,
    axis: Axes = None,
    keepdims: bool = False,
) -> Tensor:
    """Return a norm as `np.linalg.norm` does, except those that need singular values.

    It overflows only if the result does, and its gradient at zero is zero.
    """
    axes = None if axis is None else int_tensor(axis, "an axis")
    return apply("outboard.Norm", x, axes, ord=ord, keepdims=keepdims)


@operation
def attention(
    q: TensorLike,
    k: TensorLike,
    v: TensorLike,
    mask: TensorLike = None,
    *,
    causal: bool = False,
    scale: TensorLike = None,
    dropout: TensorLike = None,
    seed: int | None = None,
) -> Tensor:
    """Return `softmax(scale * q @ k.mT + mask) @ v`, on (batch, heads, length, width).

    A mask of bools is true where a query may see a key, and one of floats is added. With `causal`,
    query i sees keys 0 to i. A query that sees none gives zeros. `scale` is `1 / sqrt(width)`
    unless given. Keys and values may have fewer heads, each shared by neighbouring query heads.
    The weights go through `random.dropout` if `dropout` gives a rate, with any `seed`.
    """
    if mask is not None:
        # ONNX would accept a mask that is too short, and hide the remaining keys.
        covered, keys = shape_of(mask), shape_of(k)
        if covered[-1:] not in ((), keys[-2:-1], (1,)):
            raise invalid(f"a mask of shape {covered} does not match keys of shape {keys}")
    if isinstance(scale, Tensor | np.ndarray) or is_varying(scale):  # An attribute cannot vary.
        q, scale = multiply(q, scale), 1.0
    options = {"is_causal": causal, "scale": scale}
    if dropout is None or (isinstance(dropout, int | float) and dropout == 0):
        return apply("Attention", q, k, v, mask, **options)
    return apply("outboard.AttentionWithDropout", draw(seed), dropout, q, k, v, mask, **options)
