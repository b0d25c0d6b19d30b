"""Operators that pick, write or order elements by index."""

from outboard_kernels.dtypes import BOOL, FLOAT32, FLOATS, INT32, INTEGERS
from outboard_protocol.errors import GraphError, InvalidArgumentError, ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths import arranging, indexing, scattering, sorting
from outboard_server.compiler.operators.arguments import (
    read_int,
    require_rank,
    require_shape,
    scalar,
)
from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.primitives import Value


def _row_count(x: Value) -> int:
    return x.shape[p.axis_of(x, 0)]


@operator("caffe2", "Gather")
def gather(
    x: Value,
    indices: Value,
    *,
    axis: int = 0,
    wrap_indices: bool | None = None,
    match_outer: bool = False,
    dense_gradient: bool = False,
) -> Value:
    """The slices at these positions along an axis. By default, -1 is the last only on axis 0.

    With `match_outer`, the axes before that one are paired with those of `indices`.
    """
    wrap = axis == 0 if wrap_indices is None else wrap_indices
    axis = p.axis_of(x, axis)
    if x.shape[axis] == 0:  # Caffe2 lets an empty batch through, whatever the indices.
        return x
    if match_outer:
        return p.gather(*indexing.positions_of_tuples(x, p.expand_dims(indices, -1), axis, wrap), 0)
    return indexing.take(x, indices, axis, wrap)


@operator("caffe2", "BatchGather")
def batch_gather(x: Value, indices: Value, *, match_outer: bool = False) -> Value:
    """Gather along the second axis."""
    return gather(x, indices, axis=1, match_outer=match_outer)


@operator("caffe2", "BooleanMask")
def boolean_mask(x: Value, mask: Value) -> tuple[Value, Value]:
    """The rows for which the mask is true, and their positions."""
    p.require_dtype(mask, {BOOL}, "a mask of bools")
    require_shape(mask, (_row_count(x),), f"a mask for {x}")
    positions = indexing.true_positions(mask)
    return p.gather(x, positions, 0), positions


@operator("caffe2", "OneHot")
def one_hot(indices: Value, index_size: Value) -> Value:
    """A float32 row of `index_size` zeros for each index, with a one at that index."""
    require_rank(indices, 1)
    size = read_int(index_size, "the index size")
    return arranging.one_hot(p.checked_indices(indices, size, wrap=False), size, 1).astype(FLOAT32)


def _row_positions(x: Value, indices: Value) -> Value:
    return p.checked_indices(indices.reshape(indices.size), _row_count(x), wrap=False)


def _as_rows_of(x: Value, slices: Value, count: int) -> Value:
    """Reshape updates to `count` rows of `x`. Caffe2 checks only their size, not their shape."""
    if slices.size * x.shape[0] != count * x.size:
        raise ShapeError(f"{slices} is not {count} rows of {x}")
    return slices.reshape(count, *x.shape[1:])


@operator("caffe2", "ScatterAssign")
def scatter_assign(x: Value, indices: Value, slices: Value) -> Value:
    """Replaces the rows at these indices. Of several for one row, the last wins."""
    positions = _row_positions(x, indices)
    return scattering.scatter(x, positions, _as_rows_of(x, slices, indices.size), 0, "none")


@operator("caffe2", "ScatterWeightedSum")
def scatter_weighted_sum(x: Value, weight: Value, indices: Value, *terms: Value) -> Value:
    """Scales each indexed row by `weight`, once for each mention. Then adds the weighted slices.

    `terms` alternate: slices with a row for each index, and their weight.
    """
    p.require_dtype(x, FLOATS, "floats")
    if len(terms) % 2:
        raise GraphError("after the indices, each input of slices needs one for its weight")

    def update(table: Value, positions: Value) -> Value:
        rows = p.widened(table)
        mentions = scattering.along(scattering.occurrences(positions, rows.shape[0]), x, 0)
        rows = rows * scalar(weight, "a weight").astype(rows.dtype) ** mentions.astype(rows.dtype)
        for slices, factor in zip(terms[::2], terms[1::2], strict=True):
            updates = p.widened(_as_rows_of(x, slices, indices.size)) * scalar(factor, "a weight")
            rows = p.scatter(rows, positions, updates, 0)
        return rows.astype(x.dtype)

    return scattering.update_slices(x, _row_positions(x, indices), 0, update)


@operator("caffe2", "SparseToDense")
def sparse_to_dense(
    indices: Value, values: Value, like: Value | None = None, *, output_first_dim: int = 0
) -> Value:
    """Sums rows at their indices, into `output_first_dim` rows, those of `like`, or just enough."""
    p.require_dtype(indices, INTEGERS, "integer indices")
    require_shape(indices, (_row_count(values),), f"the indices for {values}")
    if output_first_dim > 0 and like is not None:
        raise GraphError("takes the number of rows from 'output_first_dim' or from a third input")
    if like is not None:
        count = _row_count(like)
    elif output_first_dim > 0:
        count = output_first_dim
    else:
        count = max(0, int(indices.max().read()) + 1) if indices.size else 0
    zeros = p.full((count, *values.shape[1:]), 0, values.dtype)
    return p.scatter(zeros, _row_positions(zeros, indices), values, 0)


@operator("caffe2", "TopK")
def top_k(
    x: Value, k_input: Value | None = None, *, k: int = -1, axis: int = -1
) -> tuple[Value, Value, Value]:
    """The `k` largest elements along an axis, and their positions there and in flattened `x`.

    If the axis has fewer, the remaining values are 0 and their positions -1.
    """
    if k == -1 and k_input is not None:
        k = read_int(k_input, "k")
    if k < 1:
        raise InvalidArgumentError(f"k must be at least 1, not {k}")
    axis = p.axis_of(x, axis)
    found = min(k, x.shape[axis])
    values, positions = sorting.top_k(x, found, axis)
    widths = [(0, k - found if other == axis else 0) for other in range(x.ndim)]
    flat = p.pad(indexing.positions_of_elements(x, positions, axis), widths, -1)
    return p.pad(values, widths), p.pad(positions, widths, -1), flat.reshape(flat.size)


@operator("caffe2", "Unique")
def unique(x: Value) -> tuple[Value, Value]:
    """The distinct elements of a vector in order, and where each element is among them."""
    require_rank(x, 1)
    distinct = sorting.unique(x, 0)
    return distinct.values, distinct.inverse.astype(INT32)
