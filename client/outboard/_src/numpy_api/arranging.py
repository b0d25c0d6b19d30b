"""NumPy's functions that make, rearrange or pick elements."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from outboard._src import ops
from outboard._src.numpy_api.dispatch import as_tensors, implement_by_name, implements, unsupported
from outboard._src.ops.arguments import (
    Axes,
    Ints,
    TensorLike,
    integer,
    integers,
    invalid,
    is_several,
    shape_of,
)
from outboard._src.tensor import Tensor

implement_by_name(
    np.broadcast_to, np.concatenate, np.diag, np.diagonal, np.expand_dims, np.flip, np.full_like,
    np.linspace, np.moveaxis, np.nonzero, np.ones_like, np.repeat, np.reshape, np.roll, np.split,
    np.squeeze, np.stack, np.swapaxes, np.take, np.take_along_axis, np.tile, np.transpose,
    np.zeros_like,
)  # fmt: skip
implements(np.empty_like)(ops.zeros_like)
implements(np.ravel)(Tensor.ravel)
implements(np.matrix_transpose, np.linalg.matrix_transpose)(lambda x: x.mT)
implements(np.fliplr)(lambda x: ops.flip(x, 1))
implements(np.flipud)(lambda x: ops.flip(x, 0))
implements(np.diagflat)(lambda x, k=0: ops.diag(x.ravel(), k))
implements(np.flatnonzero)(lambda x: x.ravel().nonzero()[0])
implements(np.argwhere)(lambda x: ops.stack(x.nonzero(), 1))
implements(np.unstack)(lambda x, axis=0: tuple(ops.moveaxis(x, axis, 0)))
implements(np.vsplit)(lambda x, sections: ops.split(x, sections, 0))
implements(np.hsplit)(lambda x, sections: ops.split(x, sections, min(1, x.ndim - 1)))
implements(np.dsplit)(lambda x, sections: ops.split(x, sections, 2))


def _as_matrices(x: Tensor) -> Tensor:
    """Repeat a vector as the rows of a square matrix, as NumPy does before it takes a triangle."""
    return ops.broadcast_to(x, shape_of(x) * 2) if x.ndim == 1 else x


implements(np.tril)(lambda x, k=0: ops.tril(_as_matrices(x), k))
implements(np.triu)(lambda x, k=0: ops.triu(_as_matrices(x), k))


@implements(np.pad)
def pad(x: Tensor, widths: Any, mode: Any = "constant", constant_values: TensorLike = 0) -> Tensor:
    if mode not in ("constant", "edge", "reflect", "wrap"):
        raise unsupported(f"numpy.pad with the mode {mode!r:.80}")
    if is_several(constant_values) or isinstance(widths, dict):
        raise unsupported("numpy.pad with several constants, or with widths in a dict")
    return ops.pad(x, widths, mode, constant_values)


def _at_least(rank: int, x: Tensor) -> Tensor:
    """Add the axes that NumPy's `atleast_*` add: a first one up to rank 2, and then a last one."""
    for missing in range(x.ndim, rank):
        x = x[None] if missing < 2 else x[..., None]
    return x


def _all_at_least(rank: int, tensors: Sequence[TensorLike]) -> list[Tensor]:
    return [_at_least(rank, x) for x in as_tensors(*tensors)]


def _each_at_least(rank: int) -> Callable[..., Tensor | tuple[Tensor, ...]]:
    def at_least(*tensors: TensorLike) -> Tensor | tuple[Tensor, ...]:
        results = tuple(_all_at_least(rank, tensors))
        return results[0] if len(results) == 1 else results

    return at_least


implements(np.atleast_1d)(_each_at_least(1))
implements(np.atleast_2d)(_each_at_least(2))
implements(np.atleast_3d)(_each_at_least(3))
implements(np.vstack)(lambda tensors: ops.concatenate(_all_at_least(2, tensors), 0))
implements(np.dstack)(lambda tensors: ops.concatenate(_all_at_least(3, tensors), 2))


@implements(np.hstack)
def hstack(tensors: Sequence[TensorLike]) -> Tensor:
    parts = _all_at_least(1, tensors)
    return ops.concatenate(parts, min(1, parts[0].ndim - 1))


@implements(np.column_stack)
def column_stack(tensors: Sequence[TensorLike]) -> Tensor:
    parts = _all_at_least(1, tensors)
    return ops.concatenate([x[:, None] if x.ndim == 1 else x for x in parts], 1)


@implements(np.append)
def append(x: TensorLike, values: TensorLike, axis: int | None = None) -> Tensor:
    return ops.concatenate(as_tensors(x, values), axis)


@implements(np.array_split)
def array_split(x: Tensor, sections: Ints, axis: int = 0) -> list[Tensor]:
    if is_several(sections):
        return ops.split(x, sections, axis)
    count = integer(sections, "the number of parts")
    if count < 1:
        raise invalid(f"cannot split into {count} parts")
    size, larger = divmod(_extent(x, axis), count)
    return ops.split(x, [k * size + min(k, larger) for k in range(1, count)], axis)


@implements(np.broadcast_arrays)
def broadcast_arrays(*operands: TensorLike) -> tuple[Tensor, ...]:
    tensors = as_tensors(*operands)
    shape = shape_of(functools.reduce(ops.logical_or, tensors))  # Only its shape is ever computed.
    return tuple(ops.broadcast_to(x, shape) for x in tensors)


@implements(np.meshgrid)
def meshgrid(
    *vectors: TensorLike, copy: bool = True, sparse: bool = False, indexing: str = "xy"
) -> tuple[Tensor, ...]:
    if indexing not in ("xy", "ij"):
        raise invalid(f"indexing must be 'xy' or 'ij', not {indexing!r:.80}")
    axes = list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = reversed(axes[:2])
    lines = [
        ops.reshape(vector, [-1 if k == axis else 1 for k in range(len(axes))]).copy()
        for vector, axis in zip(as_tensors(*vectors), axes, strict=True)
    ]
    return tuple(lines) if sparse else broadcast_arrays(*lines)


@implements(np.rot90)
def rot90(x: Tensor, k: int = 1, axes: tuple[int, int] = (0, 1)) -> Tensor:
    first, second = axes
    for _ in range(integer(k, "the number of turns") % 4):
        x = ops.flip(x, second).swapaxes(first, second)
    return x


@implements(np.delete)
def delete(x: TensorLike, positions: Any, axis: int | None = None) -> Tensor:
    if axis is None:
        x, axis = ops.reshape(x, -1), 0
    is_kept = ops.scatter(ops.ones(_extent(ops.asarray(x), axis), bool), (positions,), False)
    return compress(is_kept, x, axis)


@implements(np.compress)
def compress(condition: TensorLike, x: TensorLike, axis: int | None = None) -> Tensor:
    positions = ops.nonzero(condition)
    if len(positions) != 1:
        raise invalid("numpy.compress needs a condition with one axis")
    return ops.take(x, positions[0], axis)


@implements(np.extract)
def extract(condition: TensorLike, x: TensorLike) -> Tensor:
    return compress(ops.reshape(condition, -1), x)


def _shift_by_halves(direction: int) -> Callable[..., Tensor]:
    def shift(x: Tensor, axes: Axes = None) -> Tensor:
        along = list(range(x.ndim)) if axes is None else integers(axes, "an axis")
        return ops.roll(x, [direction * (_extent(x, axis) // 2) for axis in along], along)

    return shift


implements(np.fft.fftshift)(_shift_by_halves(1))
implements(np.fft.ifftshift)(_shift_by_halves(-1))


def _extent(x: Tensor, axis: int) -> int:
    return shape_of(x)[normalize_axis_index(axis, x.ndim)]
