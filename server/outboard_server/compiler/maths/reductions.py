"""Reductions and scans that are composed of primitives, and need no kernel of their own."""

import math
from collections.abc import Callable

from outboard_kernels.dtypes import INT64, computed_in
from outboard_protocol.errors import ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths.activations import shifted_by_peak, total_weight
from outboard_server.compiler.maths.arithmetic import truncating_divide
from outboard_server.compiler.primitives import Axes, Value


def as_columns(x: Value, axes: Axes) -> Value:
    """Merge `axes` into a first axis, which the other axes follow."""
    merged = p.axes_of(x, axes)
    moved = p.moveaxis(x, merged, range(len(merged)))
    return moved.reshape(math.prod(moved.shape[: len(merged)]), *moved.shape[len(merged) :])


def average(x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    """Return the mean in the dtype of `x`, rounded toward zero for integers. It is 0 if empty."""
    count = math.prod(x.shape[axis] for axis in p.axes_of(x, axes))
    return truncating_divide(p.averaging(x).sum(axes, keepdims), max(count, 1)).astype(x.dtype)


def l1_norm(x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    return abs(x).sum(axes, keepdims)


def sum_of_squares(x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    """Return the sum of squares, as float32 for 16-bit floats."""
    wide = p.accumulating(x)
    return (wide * wide).sum(axes, keepdims)


def l2_norm(x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    """Return the Euclidean norm, in at least 32 bits."""
    return root_of_squares(sum_of_squares(p.widened(x), axes, keepdims))


def root_of_squares(squares: Value) -> Value:
    """Return the root of a sum of squares, with a gradient of 0 at the origin instead of NaN."""
    vanishes = p.equal(squares, 0)
    return p.where(vanishes, 0, p.sqrt(p.where(vanishes, 1, squares)))


def product(x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    """Return the product, by multiplying halves, so that all gradients are exact at zeros too."""
    factors = as_columns(x, axes).astype(computed_in(x.dtype))
    while factors.shape[0] != 1:
        half = max(1, -(-factors.shape[0] // 2))
        widths = [(0, 2 * half - factors.shape[0]), *[(0, 0)] * (factors.ndim - 1)]
        left, right = p.split(p.pad(factors, widths, 1), [half, half], 0)
        factors = left * right
    result = p.squeeze(factors, 0).astype(x.dtype)
    return p.expand_dims(result, p.axes_of(x, axes)) if keepdims else result


def running(combine: Callable[[Value, Value], Value], x: Value, axis: int) -> Value:
    """Reduce each prefix along an axis with an associative function, in log2(extent) steps."""
    extent, reach = x.shape[p.axis_of(x, axis)], 1
    while reach < extent:
        complete, rest = p.split(x, [reach, extent - reach], axis)
        x = p.concatenate([complete, combine(p.slice_along(x, axis, 0, -reach), rest)], axis)
        reach *= 2
    return x


def positions_along(x: Value, axis: int) -> Value:
    """Return 0, 1, 2... along an axis, shaped to broadcast against `x`."""
    axis = p.axis_of(x, axis)
    return p.iota(x.shape[axis]).reshape(x.shape[axis], *[1] * (x.ndim - axis - 1))


def arg_extreme(x: Value, axis: int, *, largest: bool, keepdims: bool, last: bool = False) -> Value:
    """Return where the first, or last, maximum or minimum is. A NaN counts as both."""
    extent = x.shape[p.axis_of(x, axis)]
    if extent == 0:
        raise ShapeError(f"axis {axis} of {x} is empty")
    extreme = x.max(axis, keepdims=True) if largest else x.min(axis, keepdims=True)
    found = p.equal(x, extreme) | p.not_equal(x, x)
    candidates = p.where(found, positions_along(x, axis), -1 if last else extent).astype(INT64)
    return candidates.max(axis, keepdims) if last else candidates.min(axis, keepdims)


def moments(x: Value, axes: Axes) -> tuple[Value, Value]:
    """Return the mean and the biased variance, with the axes kept, in at least 32 bits."""
    x = p.widened(x)
    mean = x.mean(axes, keepdims=True)
    # The formula is exact about any centre. A fixed one spares the gradient a pass over `x`.
    centre = p.stop_gradient(mean)
    return mean, ((x - centre) ** 2).mean(axes, keepdims=True) - (mean - centre) ** 2


def deviations(x: Value, axes: Axes) -> Value:
    """Return `x` less its mean, in at least 32 bits, and accurately however large the mean is."""
    x = p.widened_exactly(x)
    rough = x - p.stop_gradient(x.mean(axes, keepdims=True))
    return rough - rough.mean(axes, keepdims=True)  # This removes the first mean's rounding error.


def logsumexp(x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    """Return `log(sum(exp(x)))`. Where all terms are -inf, so is that, with a gradient of 0."""
    shifted, peak = shifted_by_peak(p.widened(x), axes)
    result = (peak + p.log(total_weight(p.exp(shifted), axes))).astype(p.floating(x).dtype)
    return result if keepdims else p.squeeze(result, p.axes_of(x, axes))


def logaddexp(a: Value, b: Value) -> Value:
    """Return `log(exp(a) + exp(b))`. Where both are -inf, as under a mask, the gradient is 0."""
    # Unlike maximum and minimum, `where` has the right derivatives of every order at a tie.
    ascends = a < b
    larger, smaller = p.where(ascends, b, a), p.where(ascends, a, b)
    result = larger + p.log1p(p.exp(p.subtract_peak(smaller, larger)))
    return p.where(p.equal(result, -math.inf), -math.inf, result)
