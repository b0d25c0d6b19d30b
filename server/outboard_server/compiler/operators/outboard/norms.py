"""Norms of vectors and matrices, as in `np.linalg.norm`."""

import math
from typing import Literal

from outboard_kernels.program import Shape
from outboard_protocol.errors import InvalidArgumentError, ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.operators.arguments import read_ints
from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.primitives import Value


@operator("outboard", "Norm")
def norm(
    x: Value,
    axes: Value | None = None,
    *,
    ord: float | Literal["fro"] | None = None,
    keepdims: bool = False,
) -> Value:
    """The norm of vectors along one axis, or of matrices along two. With no `ord`, Euclidean."""
    along = p.axes_of(x, None if axes is None else read_ints(axes, "the axes"))
    wide = p.widened(x)
    if ord is None or (ord == "fro" and len(along) == 2):
        result = _vector_norm(wide, along, 2)
    elif ord == "fro" or len(along) not in (1, 2):
        raise ShapeError(f"there is no norm of order {ord!r} over {len(along)} axes of {x}")
    elif len(along) == 1 and not math.isnan(ord):
        result = _vector_norm(wide, along, ord)
    elif abs(ord) in (1, math.inf):
        summed, compared = along if abs(ord) == 1 else along[::-1]
        sums = _vector_norm(wide, (summed,), 1)
        result = _vector_norm(sums, (compared,), math.copysign(math.inf, ord))
    else:
        raise InvalidArgumentError(
            f"ord={ord:g} is not supported: a vector's may be any number, and a matrix's "
            "'fro', 1, -1, inf or -inf"
        )
    return (result if keepdims else p.squeeze(result, along)).astype(p.floating(x).dtype)


def _vector_norm(x: Value, axes: Shape, order: float) -> Value:
    if order == 0:
        return p.not_equal(x, 0).astype(x.dtype).sum(axes, keepdims=True)
    if order == 1 or (x.size == 0 and order > 0):
        return abs(x).sum(axes, keepdims=True)
    dominant = abs(x).max(axes, keepdims=True) if order > 0 else abs(x).min(axes, keepdims=True)
    if math.isinf(order):
        return dominant

    # In units of the dominant element, no power overflows. If it is 0 or inf, it is the norm.
    dominant = p.stop_gradient(dominant)
    is_regular = (dominant > 0) & (dominant < math.inf)
    unit = p.where(is_regular, dominant, 1)
    ratios = p.where(is_regular, x, 1) / unit
    if order == 2:
        root = p.sqrt((ratios * ratios).sum(axes, keepdims=True))
    else:
        is_zero = p.equal(ratios, 0)  # At 0, a power below 1 has no finite slope.
        powers = p.where(is_zero, 0, p.where(is_zero, 1, abs(ratios)) ** order)
        root = powers.sum(axes, keepdims=True) ** (1 / order)
    return p.where(is_regular, unit * root, dominant)
