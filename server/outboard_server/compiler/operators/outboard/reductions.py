"""Statistics with NumPy's definitions. Those of integers and bools are float32."""

import math
from collections.abc import Callable

from outboard_kernels.program import Shape
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths import reductions
from outboard_server.compiler.operators.arguments import read_axes
from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.primitives import Value

_SAFE_TO_SQUARE = 1e12  # Float32 holds a long sum of squares of numbers up to this.


@operator("outboard", "ReduceMean")
def reduce_mean(
    x: Value,
    axes: Value | None = None,
    *,
    keepdims: bool = True,
    noop_with_empty_axes: bool = False,
) -> Value:
    """The mean, a float even for integers."""
    return x.mean(read_axes(axes, noop_with_empty_axes), keepdims)


def _spread(name: str, measure: Callable[[Value, Shape, float], Value], doc: str) -> None:
    """Register a measure that takes the deviations from the mean, their axes and the freedom."""

    @operator("outboard", name, doc=doc)
    def lower(
        x: Value,
        axes: Value | None = None,
        *,
        ddof: float = 0.0,
        keepdims: bool = True,
        noop_with_empty_axes: bool = False,
    ) -> Value:
        reduced = p.axes_of(x, read_axes(axes, noop_with_empty_axes))
        count = math.prod(x.shape[axis] for axis in reduced)
        spread = measure(reductions.deviations(x, reduced), reduced, max(0.0, count - ddof))
        return (spread if keepdims else p.squeeze(spread, reduced)).astype(p.floating(x).dtype)


def _variance(deviations: Value, axes: Shape, freedom: float) -> Value:
    return reductions.sum_of_squares(deviations, axes, keepdims=True) / freedom


def _standard_deviation(deviations: Value, axes: Shape, freedom: float) -> Value:
    """Return the root of the variance. Extreme deviations are scaled, so their squares fit."""
    peak = p.stop_gradient(abs(deviations).max(axes, keepdims=True))
    is_extreme = (peak > _SAFE_TO_SQUARE) | ((peak > 0) & (peak < 1 / _SAFE_TO_SQUARE))
    unit = p.where(is_extreme, peak, 1)
    return unit * reductions.root_of_squares(_variance(deviations / unit, axes, freedom))


_spread(
    "ReduceVariance",
    _variance,
    "The sum of squared deviations from the mean, over the count less `ddof`.",
)
_spread(
    "ReduceStd",
    _standard_deviation,
    "The square root of the variance. Where that is 0, so is the gradient.",
)
