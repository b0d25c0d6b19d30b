"""Einstein summation and determinants."""

from outboard_kernels.dtypes import INT64
from outboard_protocol.errors import LimitError, ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths import contraction, indexing, reductions
from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.primitives import Value

_MAX_DETERMINANT_ROWS = 4096  # Each row unrolls into primitives, which take host memory.


@operator("onnx", "Einsum")
def einsum(*operands: Value, equation: str) -> Value:
    """Sums of products, as in `np.einsum`. Operands are multiplied in pairs, cheapest first."""
    return contraction.einsum(equation, operands)


@operator("onnx", "Det")
def determinant(x: Value) -> Value:
    """The determinant of the last two axes, by elimination with full pivoting."""
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise ShapeError(f"needs square matrices, and got {x}")
    if x.shape[-1] > _MAX_DETERMINANT_ROWS:
        raise LimitError(f"takes at most {_MAX_DETERMINANT_ROWS:,} rows, and got {x}")
    rest = p.widened(x)
    result = p.full((*x.shape[:-2], 1, 1), 1, rest.dtype)
    for size in range(x.shape[-1], 0, -1):
        # With the largest element as the pivot, only the last one is 0 in a matrix that lacks one
        # rank. Nothing is divided by that one, so the gradient is exact there too.
        magnitudes = abs(rest).reshape(*x.shape[:-2], 1, size * size)
        largest = reductions.arg_extreme(magnitudes, -1, largest=True, keepdims=True)
        row, column = largest // size, largest % size
        rest = _brought_first(_brought_first(rest, row, -2), column, -1)
        top, bottom = p.split(rest, [1, size - 1], -2)
        pivot, beside = p.split(top, [1, size - 1], -1)
        below, rest = p.split(bottom, [1, size - 1], -1)
        rest = rest - below / p.where(p.equal(pivot, 0), 1, pivot) * beside
        result = result * p.where(p.equal((row + column) % 2, 0), pivot, -pivot)
    return p.reshape(result, x.shape[:-2]).astype(p.floating(x).dtype)


def _brought_first(x: Value, chosen: Value, axis: int) -> Value:
    """Move the chosen row or column of each matrix first, and keep the others in order."""
    place = reductions.positions_along(x, axis)
    source = p.where(p.equal(place, 0), chosen, place - (place <= chosen).astype(INT64))
    return indexing.take_along_axis(x, p.broadcast_to(source, x.shape), axis)
