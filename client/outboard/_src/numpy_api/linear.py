"""NumPy's products, and the part of `np.linalg` that needs no factorisation."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from outboard._src import ops
from outboard._src.numpy_api.dispatch import as_tensors, implement_by_name, implements, unsupported
from outboard._src.ops.arguments import Axes, TensorLike, integer, integers, invalid, shape_of
from outboard._src.tensor import Tensor, apply
from outboard._src.tracing.source import user_line
from outboard_protocol.errors import ShapeError

implement_by_name(np.dot, np.tensordot, np.trace)
implement_by_name(np.linalg.matmul, np.linalg.outer, np.linalg.tensordot)
implements(np.outer)(lambda a, b: ops.outer(*as_tensors(a, b)))
implements(np.vdot)(lambda a, b: ops.dot(ops.reshape(a, -1), ops.reshape(b, -1)))
implements(np.linalg.det)(lambda x: apply("Det", x))
implements(np.linalg.diagonal)(lambda x, offset=0: ops.diagonal(x, offset, -2, -1))
implements(np.linalg.trace)(lambda x, offset=0, dtype=None: ops.trace(x, offset, -2, -1, dtype))


@implements(np.einsum)
def einsum(subscripts: Any, *operands: TensorLike) -> Tensor:
    if not isinstance(subscripts, str):
        raise unsupported("numpy.einsum with lists for its subscripts")
    return ops.einsum(subscripts, *operands)


@implements(np.inner)
def inner(a: TensorLike, b: TensorLike) -> Tensor:
    if ops.asarray(a).ndim == 0 or ops.asarray(b).ndim == 0:
        return ops.multiply(a, b)
    return ops.tensordot(a, b, (-1, -1))


@implements(np.linalg.vecdot)
def vecdot(a: TensorLike, b: TensorLike, axis: int = -1) -> Tensor:
    rows, columns = ops.moveaxis(a, axis, -1)[..., None, :], ops.moveaxis(b, axis, -1)[..., None]
    return (rows @ columns).squeeze((-2, -1))


@implements(np.kron)
def kron(a: TensorLike, b: TensorLike) -> Tensor:
    a, b = as_tensors(a, b)
    rank = max(a.ndim, b.ndim)
    blocks, within = ((1,) * (rank - x.ndim) + shape_of(x) for x in (a, b))
    outer = a.reshape([extent for count in blocks for extent in (count, 1)])
    inner = b.reshape([extent for count in within for extent in (1, count)])
    return (outer * inner).reshape([m * n for m, n in zip(blocks, within, strict=True)])


@implements(np.cross, np.linalg.cross)
def cross(a: TensorLike, b: TensorLike, axis: int = -1) -> Tensor:
    a, b = ops.moveaxis(a, axis, -1), ops.moveaxis(b, axis, -1)
    if shape_of(a)[-1] != 3 or shape_of(b)[-1] != 3:
        raise unsupported("numpy.cross of vectors that do not have 3 elements")
    ahead, behind = (..., [1, 2, 0]), (..., [2, 0, 1])
    return ops.moveaxis(a[ahead] * b[behind] - a[behind] * b[ahead], -1, axis)


@implements(np.linalg.multi_dot)
def multi_dot(matrices: Sequence[TensorLike]) -> Tensor:
    if len(matrices) < 2:
        raise invalid("numpy.linalg.multi_dot needs at least two matrices")
    return functools.reduce(ops.dot, matrices)


@implements(np.linalg.matrix_power)
def matrix_power(x: Tensor, n: int) -> Tensor:
    shape = shape_of(x)
    if x.ndim < 2 or shape[-1] != shape[-2]:
        raise ShapeError(f"matrix_power at {user_line()}: the shape {x.shape} is not square")
    if integer(n, "the exponent") < 0:
        raise unsupported("numpy.linalg.matrix_power with a negative exponent")
    if n == 0:
        return ops.broadcast_to(ops.eye(shape[-1], dtype=x.dtype), shape)
    if n == 1:
        return x
    half = matrix_power(x, n // 2)
    return half @ half @ x if n % 2 else half @ half


@implements(np.linalg.norm)
def norm(x: Tensor, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> Tensor:
    if ord in (2, -2, "nuc") and (x.ndim if axis is None else len(integers(axis, "an axis"))) == 2:
        raise unsupported(f"numpy.linalg.norm of a matrix with ord={ord!r}")
    return ops.norm(x, ord, axis, keepdims)


@implements(np.linalg.matrix_norm)
def matrix_norm(x: Tensor, keepdims: bool = False, ord: Any = "fro") -> Tensor:
    return norm(x, ord, (-2, -1), keepdims)


@implements(np.linalg.vector_norm)
def vector_norm(x: Tensor, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Tensor:
    axes = list(range(x.ndim)) if axis is None else integers(axis, "an axis")
    moved = ops.moveaxis(x, axes, range(len(axes)))
    result = ops.norm(moved.reshape(-1, *shape_of(moved)[len(axes) :]), ord, 0)
    return ops.expand_dims(result, axes) if keepdims else result
