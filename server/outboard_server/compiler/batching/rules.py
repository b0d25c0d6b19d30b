"""The one table of batching rules, written in primitives.

A rule takes the batch, one example's result `y`, its operands and the parameters. At least one
operand is mapped. It returns `y` for all examples, along a first axis. For a primitive with several
results it returns a list, in which one that all examples share may keep its shape.
"""

import math
from collections.abc import Callable
from typing import Any

from outboard_kernels.cpu import elementwise
from outboard_kernels.program import Shape
from outboard_server.compiler import primitives as p
from outboard_server.compiler.batching.batch import Batch
from outboard_server.compiler.primitives import Value


def one_by_one(batch: Batch, y: Value, *operands: Value, **params: Any) -> Value | list[Value]:
    """Apply any primitive in a loop over the examples, which is lowered only once."""
    loop = p.Loop()
    with loop.trip():
        z = p.reapplied(y, [loop.row_of(batch[x]) if x in batch else batch[x] for x in operands])
    if "results" in params:
        return loop.scan(batch.size, [], p.results_of(z))
    return loop.scan(batch.size, [], [z])[0]


def _elementwise(batch: Batch, y: Value, *operands: Value, **_: Any) -> Value:
    return batch.emit(y, *(batch.aligned(x, y.ndim) for x in operands))


def _along_axis(batch: Batch, y: Value, *operands: Value, axis: int, **_: Any) -> Value:
    return batch.emit(y, *map(batch.stacked, operands), axis=axis + 1)


def _shifted(axes: Shape) -> Shape:
    return tuple(axis + 1 for axis in axes)


def _grid(batch: Batch, starts: Shape, steps: Shape, shape: Shape) -> tuple[Shape, Shape, Shape]:
    return (0, *starts), (1, *steps), (batch.size, *shape)


def _pad(batch: Batch, y: Value, x: Value, fill: Value, **grid: Shape) -> Value:
    if fill not in batch:
        return p.embed(batch[x], *_grid(batch, **grid), batch[fill])
    is_filled = p.embed(p.zeros_like(x), **grid, fill=1)
    padded = p.embed(batch.stacked(x), *_grid(batch, **grid))
    return p.where(is_filled, batch.aligned(fill, y.ndim), padded)


def _windows(batch: Batch, y: Value, x: Value, *, sizes: Shape, **steps: Shape) -> Value:
    return p.moveaxis(p.windows(batch[x], sizes, **steps), len(sizes), 0)


def _overlap_add(
    batch: Batch, y: Value, x: Value, *, shape: Shape, strides: Shape, dilations: Shape
) -> Value:
    windows = p.moveaxis(batch[x], 0, len(strides))
    return p.overlap_add(windows, (batch.size, *shape), strides, dilations)


def _gather(batch: Batch, y: Value, x: Value, indices: Value, *, axis: int) -> Value:
    if indices not in batch:
        return p.gather(batch[x], batch[indices], axis + 1)
    if x in batch:
        return p.gather(*_as_rows(batch, x, indices, axis), 0).reshape(batch.size, *y.shape)
    if indices is batch.index:  # This is how an example gets its part of a mapped input.
        return p.moveaxis(batch[x], axis, 0).reshape(batch.size, *y.shape)
    return p.moveaxis(p.gather(batch[x], batch[indices], axis), axis, 0)


def _scatter(
    batch: Batch, y: Value, x: Value, indices: Value, updates: Value, *, axis: int, operation: str
) -> Value:
    if indices not in batch:
        return p.scatter(batch.stacked(x), batch[indices], batch[updates], axis + 1, operation)
    rows, positions = _as_rows(batch, x, indices, axis)
    new = batch.stacked(updates).reshape(*positions.shape, *rows.shape[1:])
    return p.scatter(rows, positions, new, 0, operation).reshape(batch.size, *y.shape)


def _as_rows(batch: Batch, x: Value, indices: Value, axis: int) -> tuple[Value, Value]:
    """Merge the axes of the batch's `x` up to `axis`, and return it with the indices into that."""
    lines, extent = math.prod(x.shape[:axis]), x.shape[axis]
    starts = p.iota(batch.size * lines).reshape(batch.size, lines, 1) * extent
    rows = batch.stacked(x).reshape(batch.size * lines * extent, *x.shape[axis + 1 :])
    return rows, starts + batch.aligned(indices, 2)


RULES: dict[str, Callable[..., Value | list[Value]]] = {
    **dict.fromkeys((*elementwise.PRIMITIVES, *p.ALIASES, "cast", "where"), _elementwise),
    "guard": lambda batch, y, x, valid, **_: batch.emit(y, batch.stacked(x), batch.stacked(valid)),
    "reduce": lambda batch, y, x, axes, **_: batch.emit(y, batch[x], axes=_shifted(axes)),
    **dict.fromkeys(("cumsum", "argsort", "concatenate"), _along_axis),
    "reshape": lambda batch, y, x, shape: batch.emit(y, batch[x], shape=(batch.size, *shape)),
    "transpose": lambda batch, y, x, axes: p.transpose(batch[x], (0, *_shifted(axes))),
    "broadcast": lambda batch, y, x, shape: p.broadcast_to(
        batch.aligned(x, y.ndim), (batch.size, *shape)
    ),
    "slice": lambda batch, y, x, **grid: p.extract(batch[x], *_grid(batch, **grid)),
    "pad": _pad,
    "windows": _windows,
    "overlap_add": _overlap_add,
    "gather": _gather,
    "scatter": _scatter,
    "result": lambda batch, y, several, index: batch.results[several][index],
    **dict.fromkeys(("random_bits", "dequantize"), one_by_one),
}
