"""Factorisations of matrices, which are the last two axes. Each is a loop of small steps."""

import functools
from collections.abc import Callable, Sequence

from outboard_kernels.dtypes import BOOL, FLOAT64, INT64
from outboard_protocol.errors import ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths.indexing import take_along_axis
from outboard_server.compiler.maths.reductions import arg_extreme, l2_norm, positions_along
from outboard_server.compiler.operators.arguments import read_int
from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.primitives import Value

# Jacobi's method is done once all cosines are below this. It takes some ten sweeps to get there.
_ORTHOGONAL, _MAX_SWEEPS = 1e-14, 40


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


@operator("outboard", "QR")
def householder(x: Value) -> tuple[Value, Value]:
    """`R` with the reflections that make up `Q` below it, and their scales, as LAPACK's geqrf."""
    matrix = _matrices(x)
    rows, columns, count = positions_along(x, -2), positions_along(x, -1), min(x.shape[-2:])

    def step(k: Value, matrix: Value, scales: Value) -> list[Value]:
        column = p.gather(matrix, k, -1)
        top, below = p.gather(column, k, -2), p.where(rows > k, column, 0)
        is_done = p.equal(below, 0).min(-2, keepdims=True)
        length = _length(p.where(rows >= k, column, 0), -2)
        image = p.where(is_done, top, p.where(top < 0, length, -length))
        scale = (image - top) / p.where(is_done, 1, image)
        normal = p.where(p.equal(rows, k), 1, below / p.where(is_done, 1, top - image))
        matrix = p.where(columns > k, _reflected(matrix, normal, scale), matrix)
        packed = p.where(p.equal(rows, k), image, normal)
        matrix = p.where(p.equal(columns, k) & (rows >= k), packed, matrix)
        return [matrix, p.where(p.equal(p.iota(count), k), p.squeeze(scale, -1), scales)]

    matrix, scales = _for_each(count, step, matrix, p.full((*x.shape[:-2], count), 0, matrix.dtype))
    return matrix.astype(p.floating(x).dtype), scales.astype(p.floating(x).dtype)


@operator("outboard", "Reflect")
def reflect(packed: Value, scales: Value, x: Value, *, transpose: bool = False) -> Value:
    """`Q @ x` or `Q.mT @ x`, for the `Q` of which QR gives the reflections."""
    matrix, rows = _matrices(x), positions_along(packed, -2)
    if (
        packed.shape[:-1] != x.shape[:-1]
        or scales.ndim != x.ndim - 1
        or scales.shape[:-1] != x.shape[:-2]
        or scales.shape[-1] > packed.shape[-1]
    ):
        raise ShapeError(f"{packed} and {scales} are no reflections of the columns of {x}")
    count = scales.shape[-1]

    def step(k: Value, matrix: Value) -> list[Value]:
        k = k if transpose else count - 1 - k
        normal = p.where(rows > k, p.gather(packed, k, -1), p.equal(rows, k)).astype(matrix.dtype)
        scale = p.expand_dims(p.gather(scales, k, -1), -1).astype(matrix.dtype)
        return [_reflected(matrix, normal, scale)]

    return _for_each(count, step, matrix)[0].astype(p.floating(x).dtype)


def _reflected(x: Value, normal: Value, scale: Value) -> Value:
    return x - scale * normal * (_transposed(normal) @ x)


def _length(x: Value, axis: int) -> Value:
    unit = _unit(x, axis)
    return unit * l2_norm(x / unit, axis, keepdims=True)


def _unit(x: Value, axes: p.Axes) -> Value:
    """Return a divisor after which no square overflows, and the largest does not underflow."""
    peak = p.stop_gradient(abs(x).max(axes, keepdims=True))
    return p.where(peak > 0, peak, 1)


@operator("outboard", "SingularVectors")
def singular_vectors(x: Value) -> Value:
    """An orthogonal `V` that makes the columns of `x @ V` orthogonal, with no gradient.

    This is Jacobi's method, in float64. Each round turns all the columns, two by two.
    """
    columns = _transposed(p.stop_gradient(_matrices(x)).astype(FLOAT64))
    count, length = columns.shape[-2:]
    identity = p.equal(p.iota(count).reshape(count, 1), p.iota(count)).astype(FLOAT64)
    # Each row has a column of `x @ V`, and then that of `V`. A row of zeros makes the number even.
    both = [
        columns / _unit(columns, (-2, -1)),
        p.broadcast_to(identity, (*x.shape[:-2], count, count)),
    ]
    padded = p.pad(p.concatenate(both, -1), [(0, count % 2), (0, 0)])

    loop = p.Loop()
    goes_on, sweeps, rows = map(loop.carry, [p.full((), True, BOOL), p.full((), 0, INT64), padded])
    with loop.trip():
        turned, has_moved = _for_each(
            max(0, padded.shape[-2] - 1),
            functools.partial(_round, length),
            rows,
            p.full((), False, BOOL),
        )
        loop.updates |= {
            goes_on: has_moved & (sweeps < _MAX_SWEEPS),
            sweeps: sweeps + 1,
            rows: turned,
        }
    (rows,) = loop.repeat(goes_on, [rows])
    vectors = p.slice_along(p.slice_along(rows, -2, 0, count), -1, length, None)
    return _transposed(vectors).astype(p.floating(x).dtype)


def _round(length: int, _: Value, rows: Value, has_moved: Value) -> list[Value]:
    """Turn pairs of rows until their first `length` elements are orthogonal, and pair them anew."""
    half = rows.shape[-2] // 2
    first, second = p.split(rows, [half, half], -2)
    a, b = (p.slice_along(part, -1, 0, length) for part in (first, second))
    aa, ab, bb = ((u * v).sum(-1, keepdims=True) for u, v in [(a, a), (a, b), (b, b)])
    # What is left of a dependent column is rounding error, which never becomes orthogonal.
    must_turn = (abs(ab) > _ORTHOGONAL * p.sqrt(aa * bb)) & (p.minimum(aa, bb) > _ORTHOGONAL**3)
    angle = p.where(must_turn, p.arctan(2 * ab / (bb - aa)) / 2, 0)
    cos, sin = p.cos(angle), p.sin(angle)
    turned = p.concatenate([cos * first - sin * second, sin * first + cos * second], -2)
    # As in a tournament, the first stays and the others move round a ring, until all have met.
    # The ring runs up the first half from 1, and down the second.
    k = p.iota(2 * half)
    order = p.where(k < half, p.maximum(k - 1, 0), p.where(k < 2 * half - 1, k + 1, half - 1))
    order = p.where(p.equal(k, 1), half, order)
    return [p.gather(turned, order, -2), has_moved | must_turn.max()]
