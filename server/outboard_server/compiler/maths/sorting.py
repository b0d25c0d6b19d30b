"""Sorting, and distinct values. Every sort is stable, and puts NaN above every number."""

import math
from typing import NamedTuple

from outboard_kernels.dtypes import INT64
from outboard_protocol.errors import ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths.indexing import positions_of_elements, take_along_axis
from outboard_server.compiler.maths.reductions import arg_extreme
from outboard_server.compiler.maths.scattering import occurrences
from outboard_server.compiler.primitives import Value


def argsort(x: Value, axis: int, descending: bool = False) -> Value:
    if not descending:
        return p.argsort(x, axis)
    # Negation would misplace NaN and the lowest integer. Two reversals keep ties in order too.
    backwards = p.argsort(p.slice_along(x, axis, None, None, -1), axis)
    return x.shape[axis] - 1 - p.slice_along(backwards, axis, None, None, -1)


def top_k(x: Value, k: int, axis: int, largest: bool = True) -> tuple[Value, Value]:
    """Return the `k` largest or smallest elements on an axis, best first, and their positions."""
    if not 0 <= k <= x.shape[p.axis_of(x, axis)]:
        raise ShapeError(f"cannot take {k} elements from axis {axis} of {x}")
    if k == 1 and largest:
        positions = arg_extreme(x, axis, largest=True, keepdims=True)
    else:
        positions = p.slice_along(argsort(x, axis, largest), axis, 0, k)
    return take_along_axis(x, positions, axis), positions


class Distinct(NamedTuple):
    values: Value
    firsts: Value  # where each of the values first occurs
    inverse: Value  # for each slice of the input, which of the values it is
    counts: Value


def unique(x: Value, axis: int, ascending: bool = True) -> Distinct:
    """Return the distinct slices along an axis, sorted or else in order of first occurrence.

    All NaNs are equal. The number of slices decides a shape, so this ends a segment.
    """
    moved = p.moveaxis(x, axis, 0)
    length = moved.shape[0]
    inverse = _ranks_of_rows(moved.reshape(length, math.prod(moved.shape[1:])))
    count = int(inverse.max().read()) + 1 if length else 0
    firsts = p.scatter(p.full((count,), length, INT64), inverse, p.iota(length), 0, "minimum")
    if not ascending:
        order = p.argsort(firsts, 0)
        firsts, inverse = p.gather(firsts, order, 0), p.gather(_undo(order), inverse, 0)
    return Distinct(p.gather(x, firsts, axis), firsts, inverse, occurrences(inverse, count))


def _ranks_of_rows(matrix: Value) -> Value:
    """Return how many distinct rows sort before each. Each round merges pairs of columns."""
    rows = matrix.shape[0]
    if matrix.size == 0:
        return p.full((rows,), 0, INT64)
    ranks = _ranks_in_columns(matrix)
    while ranks.shape[1] > 1:
        ranks = p.pad(ranks, [(0, ranks.shape[1] % 2)])
        major, minor = (p.slice_along(ranks, 1, start, None, 2) for start in (0, 1))
        ranks = _ranks_in_columns(major * rows + minor)
    return ranks.reshape(rows)


def _ranks_in_columns(matrix: Value) -> Value:
    order = p.argsort(matrix, 0)
    ordered = take_along_axis(matrix, order, 0)
    earlier, later = p.slice_along(ordered, 0, None, -1), p.slice_along(ordered, 0, 1, None)
    is_new = p.not_equal(earlier, later) & p.equal(earlier, earlier)  # Only NaN follows a NaN.
    ranks = p.cumsum(p.pad(is_new.astype(INT64), [(1, 0), (0, 0)]), 0)
    places = positions_of_elements(matrix, order, 0)
    return p.reshape(p.scatter(p.full((matrix.size,), 0, INT64), places, ranks, 0), matrix.shape)


def _undo(order: Value) -> Value:
    """Return the inverse of a permutation."""
    return p.scatter(p.zeros_like(order), order, p.iota(order.size), 0)
