"""Ways to lay out, repeat and mark elements."""

import math
from collections.abc import Sequence

from outboard_kernels.dtypes import INT64, INTEGERS
from outboard_protocol import limits
from outboard_protocol.errors import InvalidArgumentError, ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths.indexing import merge_axes
from outboard_server.compiler.primitives import Value


def as_matrix(x: Value, axis: int) -> Value:
    """Merge the axes before `axis` into rows, and the rest into columns."""
    axis = p.axis_of(x, axis)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def flatten(x: Value, axis: int) -> Value:
    """Apply `as_matrix`, but also accept the axis past the last, which leaves one column."""
    return x.reshape(x.size, 1) if axis == x.ndim else as_matrix(x, axis)


def transposed_if(wanted: bool, x: Value) -> Value:
    """Swap the last two axes if `wanted`. A vector stays as it is."""
    return p.moveaxis(x, -1, -2) if wanted and x.ndim > 1 else x


def split_evenly(x: Value, parts: int, axis: int) -> list[Value]:
    extent = x.shape[p.axis_of(x, axis)]
    if parts < 1 or extent % parts:
        raise ShapeError(f"axis {axis} of {x} does not split into {parts} equal parts")
    return p.split(x, [extent // parts] * parts, axis)


def tile(x: Value, repeats: Sequence[int]) -> Value:
    if len(repeats) != x.ndim or min(repeats, default=0) < 0:
        raise ShapeError(f"needs a count of 0 or more for each axis of {x}, not {list(repeats)}")
    for axis, count in enumerate(repeats):
        if count != 1:
            x = merge_axes(_copies(x, axis, count), axis, axis + 2)
    return x


def repeat(x: Value, counts: Value, axis: int) -> Value:
    """Repeat as `np.repeat` does. The total decides a shape, so computed counts end a segment."""
    axis = p.axis_of(x, axis)
    extent = x.shape[axis]
    p.require_dtype(counts, INTEGERS, "integer counts")
    if counts.shape not in ((), (1,), (extent,)):
        raise ShapeError(f"needs one count, or one for each slice on axis {axis} of {x}: {counts}")
    most = limits.MAX_ELEMENTS // max(1, extent)  # With this limit, their sum cannot overflow.
    is_valid = (counts >= 0) & (counts <= most)
    counts = p.guard(counts, is_valid, "cannot repeat an element {} times").astype(INT64)
    total = int(counts.sum().read())
    if counts.size == 1:
        return merge_axes(_copies(x, axis + 1, total), axis, axis + 2)
    ends = p.scatter(p.full((total + 1,), 0, INT64), p.cumsum(counts, 0), p.as_value(1), 0)
    return p.gather(x, p.cumsum(p.slice_along(ends, 0, 0, total), 0), axis)


def _copies(x: Value, axis: int, count: int) -> Value:
    """Return `count` copies of `x` along a new axis."""
    return p.broadcast_to(p.expand_dims(x, axis), (*x.shape[:axis], count, *x.shape[axis:]))


def one_hot(indices: Value, depth: int, axis: int) -> Value:
    """Return bools that mark each index along a new axis. One outside [0, depth) marks nothing."""
    if depth < 0:
        raise InvalidArgumentError(f"the number of classes cannot be negative: {depth}")
    axis = p.axis_of(indices, axis, indices.ndim + 1)
    classes = p.iota(depth).reshape(depth, *[1] * (indices.ndim - axis))
    return p.equal(p.expand_dims(indices, axis), classes)


def diagonal_offsets(rows: int, columns: int) -> Value:
    """Return which diagonal each element of a matrix is on: 0 is the main one, 1 is above it."""
    return p.iota(columns) - p.iota(rows).reshape(rows, 1)


def diagonal(x: Value, offset: int) -> Value:
    """Return the elements [..., i, i + offset]."""
    rows, columns = slice(max(0, -offset), None), slice(max(0, offset), None)
    corner = p.sliced(x, [slice(None)] * (x.ndim - 2) + [rows, columns])
    length = min(corner.shape[-2:])
    square = p.slice_along(p.slice_along(corner, -2, 0, length), -1, 0, length)
    return p.slice_along(merge_axes(square, x.ndim - 2, x.ndim), -1, None, None, length + 1)


def diagonal_matrix(vector: Value, offset: int) -> Value:
    """Return the square matrix with `vector` as the elements [i, i + offset], and 0 elsewhere."""
    length = vector.size
    square = p.embed(vector, (0,), (length + 1,), (length * length,)).reshape(length, length)
    above, below = max(0, offset), max(0, -offset)
    return p.pad(square, [(below, above), (above, below)])
