"""Factorisations of matrices, which are the last two axes. Each is a loop over the diagonal."""

from collections.abc import Callable, Sequence

from outboard_kernels.dtypes import INT64
from outboard_protocol.errors import ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths.indexing import take_along_axis
from outboard_server.compiler.maths.reductions import arg_extreme, positions_along
from outboard_server.compiler.operators.arguments import read_int
from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.primitives import Value


def _for_each(count: int, step: Callable[..., Sequence[Value]], *initial: Value) -> list[Value]:
    """Apply `step(k, *state)` for each k below `count`, given as a vector of one position."""
    if count == 0:
        return list(initial)
    loop = p.Loop()
    k, state = loop.row_of(p.iota(count).reshape(count, 1)), [loop.carry(x) for x in initial]
    with loop.trip():
        loop.updates |= zip(state, step(k, *state), strict=True)
    return loop.scan(count, state, [])


def _matrices(x: Value, square: bool = False) -> Value:
    """Return matrices as floats of at least 32 bits."""
    if x.ndim < 2 or (square and x.shape[-1] != x.shape[-2]):
        raise ShapeError(f"needs {'square ' * square}matrices, and got {x}")
    return p.widened(x)


def _lower_triangle(x: Value) -> Value:
    return p.where(positions_along(x, -2) >= positions_along(x, -1), x, 0)


def _transposed(x: Value) -> Value:
    return p.moveaxis(x, -1, -2)


@operator("outboard", "Cholesky")
def cholesky(x: Value) -> Value:
    """The lower triangle `L` with `L @ L.mT == x`, or with NaNs. Only that of `x` is read."""
    columns = _transposed(_lower_triangle(_matrices(x, square=True)))

    def step(k: Value, upper: Value) -> list[Value]:
        row = p.gather(columns, k, -2) - _transposed(p.gather(upper, k, -1)) @ upper
        row = p.where(positions_along(x, -1) >= k, row / p.sqrt(p.gather(row, k, -1)), 0)
        return [p.scatter(upper, k, row, x.ndim - 2, "set")]

    (upper,) = _for_each(x.shape[-1], step, p.zeros_like(columns))
    return _transposed(upper).astype(p.floating(x).dtype)


@operator("outboard", "TriangularSolve")
def triangular_solve(a: Value, b: Value) -> Value:
    """The `x` with `L @ x == b`, where `L` is the lower triangle of `a`. The batches are equal."""
    lower = _lower_triangle(_matrices(a, square=True))
    if a.shape[:-1] != b.shape[:-1]:
        raise ShapeError(f"needs a row of {b} for each row of {a}")
    targets = b.astype(lower.dtype)

    def step(k: Value, x: Value) -> list[Value]:
        row = p.gather(lower, k, -2)
        solved = (p.gather(targets, k, -2) - row @ x) / p.gather(row, k, -1)
        return [p.scatter(x, k, solved, x.ndim - 2, "set")]

    return _for_each(a.shape[-1], step, p.zeros_like(targets))[0].astype(p.floating(a).dtype)


@operator("outboard", "LU")
def lower_upper(x: Value) -> tuple[Value, Value]:
    """`L`, less its diagonal of ones, plus `U`; and the row that each step has swapped in."""
    matrix = _matrices(x)
    rows, columns, count = positions_along(x, -2), positions_along(x, -1), min(x.shape[-2:])

    def step(k: Value, matrix: Value, pivots: Value) -> list[Value]:
        candidates = p.where(rows >= k, abs(p.gather(matrix, k, -1)), -1)
        chosen = arg_extreme(candidates, -2, largest=True, keepdims=True)
        matrix = _swapped(matrix, k, chosen, -2)
        row = p.gather(matrix, k, -2)
        pivot = p.gather(row, k, -1)
        multiples = p.gather(matrix, k, -1) / p.where(p.equal(pivot, 0), 1, pivot)
        reduced = p.where(p.equal(columns, k), multiples, matrix - multiples * row)
        matrix = p.where((rows > k) & (columns >= k), reduced, matrix)
        return [matrix, p.where(p.equal(p.iota(count), k), p.squeeze(chosen, -1), pivots)]

    matrix, pivots = _for_each(count, step, matrix, p.full((*x.shape[:-2], count), 0, INT64))
    return matrix.astype(p.floating(x).dtype), pivots


@operator("outboard", "PivotedOrder")
def pivoted_order(pivots: Value, length: Value) -> Value:
    """The order in which `length` rows are after the swaps that LU tells of."""
    extent = read_int(length, "the length")
    if not pivots.ndim or pivots.shape[-1] > extent:
        raise ShapeError(f"needs at most {extent} pivots for each matrix, and got {pivots}")
    pivots = p.checked_indices(pivots, extent, wrap=False, noun="pivot")

    def step(k: Value, order: Value) -> list[Value]:
        return [_swapped(order, k, p.gather(pivots, k, -1), -1)]

    unchanged = p.broadcast_to(p.iota(extent), (*pivots.shape[:-1], extent))
    return _for_each(pivots.shape[-1], step, unchanged)[0]


def _swapped(x: Value, k: Value, chosen: Value, axis: int) -> Value:
    """Exchange the slice `k` along an axis with the one chosen for each matrix or vector."""
    places, own = positions_along(x, axis), p.gather(x, k, axis)
    other = take_along_axis(x, p.broadcast_to(chosen, own.shape), axis)
    return p.where(p.equal(places, k), other, p.where(p.equal(places, chosen), own, x))
