"""Reductions that NumPy has and ONNX lacks."""

import math

from outboard_server import functions as f
from outboard_server import primitives as p
from outboard_server.operators.arguments import read_axes
from outboard_server.operators.registry import operator
from outboard_server.primitives import Value


@operator("outboard", "ReduceVariance")
def reduce_variance(
    x: Value,
    axes: Value | None = None,
    *,
    ddof: float = 0.0,
    keepdims: bool = True,
    noop_with_empty_axes: bool = False,
) -> Value:
    """The sum of squared deviations from the mean, over the count less `ddof`."""
    reduced = p.axes_of(x, read_axes(axes, noop_with_empty_axes))
    count = math.prod(x.shape[axis] for axis in reduced)
    variance = f.moments(x, reduced)[1] * p.divide(count, max(0.0, count - ddof))
    return (variance if keepdims else p.squeeze(variance, reduced)).astype(p.floating(x).dtype)
