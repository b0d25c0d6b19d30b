"""Quantiles, of which the median is one."""

import math

from outboard_kernels.dtypes import FLOAT64, INT64
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths import indexing
from outboard_server.compiler.operators.arguments import read_ints
from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.primitives import Operand, Value


@operator("outboard", "Quantile")
def quantile(
    x: Value,
    q: Operand,
    axes: Value | None = None,
    *,
    keepdims: bool = False,
    skip_nans: bool = False,
) -> Value:
    """`np.quantile`, interpolated linearly. The axes of `q` come first in the result."""
    x, q = p.strong(x), p.as_value(q).astype(FLOAT64)
    reduced = p.axes_of(x, None if axes is None else read_ints(axes, "the axes"))
    kept = [axis for axis in range(x.ndim) if axis not in reduced]
    extents = [1 if axis in reduced else extent for axis, extent in enumerate(x.shape)]
    shape = (*q.shape, *(extents if keepdims else (x.shape[axis] for axis in kept)))
    dtype = p.floating(x).dtype
    if x.size == 0:
        return p.full(shape, math.nan, dtype)

    length = math.prod(x.shape[axis] for axis in reduced)
    columns = x.transpose(*reduced, *kept).reshape(length, x.size // length)
    counts = p.equal(columns, columns).astype(INT64).sum(0, keepdims=True)  # NaNs sort after these.
    q = p.guard(q, (q >= 0) & (q <= 1), "a quantile must be in [0, 1], not {}")
    positions = q.reshape(q.size, 1) * p.maximum(counts - 1, 0)
    order = p.argsort(columns, 0)
    below, above = (
        indexing.take_along_axis(columns, indexing.take_along_axis(order, rank.astype(INT64), 0), 0)
        for rank in (p.floor(positions), p.ceil(positions))
    )
    result = _between(below.astype(FLOAT64), above.astype(FLOAT64), positions - p.floor(positions))
    if not skip_nans:
        result = p.where(counts < length, math.nan, result)
    return p.reshape(result, shape).astype(dtype)


def _between(low: Value, high: Value, fraction: Value) -> Value:
    """Interpolate so that equal ends are returned exactly, and an infinite end makes no NaN."""
    gap = high - low
    weighted = p.where(p.equal(fraction, 0), low, low * (1 - fraction) + high * fraction)
    return p.where(gap < math.inf, low + gap * fraction, weighted)
