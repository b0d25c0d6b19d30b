"""Reductions that need no kernel of their own."""

import math

from outboard.errors import ShapeError
from outboard_kernels.dtypes import INT64, computed_in
from outboard_server import primitives as p
from outboard_server.primitives import Axes, Value


def as_columns(x: Value, axes: Axes) -> Value:
    """`axes` merged into a first axis, followed by the others."""
    merged = p.axes_of(x, axes)
    moved = p.moveaxis(x, merged, range(len(merged)))
    return moved.reshape(math.prod(moved.shape[: len(merged)]), *moved.shape[len(merged) :])


def product(x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    """Multiplies halves, so that gradients of every order are exact at zeros too."""
    factors = as_columns(x, axes).astype(computed_in(x.dtype))
    while factors.shape[0] != 1:
        half = max(1, -(-factors.shape[0] // 2))
        widths = [(0, 2 * half - factors.shape[0]), *[(0, 0)] * (factors.ndim - 1)]
        left, right = p.split(p.pad(factors, widths, 1), [half, half], 0)
        factors = left * right
    result = p.squeeze(factors, 0).astype(x.dtype)
    return p.expand_dims(result, p.axes_of(x, axes)) if keepdims else result


def positions_along(x: Value, axis: int) -> Value:
    """0, 1, 2... along an axis, shaped to broadcast against `x`."""
    axis = p.axis_of(x, axis)
    return p.iota(x.shape[axis]).reshape(x.shape[axis], *[1] * (x.ndim - axis - 1))


def arg_extreme(x: Value, axis: int, *, largest: bool, keepdims: bool, last: bool = False) -> Value:
    """Where the first, or last, maximum or minimum is. A NaN counts as both."""
    extent = x.shape[p.axis_of(x, axis)]
    if extent == 0:
        raise ShapeError(f"axis {axis} of {x} is empty")
    extreme = x.max(axis, keepdims=True) if largest else x.min(axis, keepdims=True)
    found = p.equal(x, extreme) | p.not_equal(x, x)
    candidates = p.where(found, positions_along(x, axis), -1 if last else extent).astype(INT64)
    return candidates.max(axis, keepdims) if last else candidates.min(axis, keepdims)


def moments(x: Value, axes: Axes) -> tuple[Value, Value]:
    """The mean and the biased variance, with the axes kept, in at least 32 bits."""
    x = p.widened(x)
    mean = x.mean(axes, keepdims=True)
    return mean, ((x - mean) ** 2).mean(axes, keepdims=True)


def logsumexp(x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    wide = p.widened(x)
    peak = p.stop_gradient(wide.max(axes, keepdims=True))
    shift = p.where(abs(peak) < math.inf, peak, 0)
    result = (p.log(p.exp(wide - shift).sum(axes, keepdims=True)) + shift).astype(
        p.floating(x).dtype
    )
    return result if keepdims else p.squeeze(result, p.axes_of(x, axes))
