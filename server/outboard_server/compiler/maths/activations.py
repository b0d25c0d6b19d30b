"""Activation functions. Each works in at least 32 bits and rounds once."""

import functools
import math
from collections.abc import Callable
from typing import Concatenate, ParamSpec

from outboard_server.compiler import primitives as p
from outboard_server.compiler.primitives import Axes, Operand, Value

# With these, SELU keeps activations at a mean of 0 and a variance of 1.
SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805

_Rest = ParamSpec("_Rest")


def in_wide_floats(
    function: Callable[Concatenate[Value, _Rest], Value],
) -> Callable[Concatenate[Value, _Rest], Value]:
    """Decorate a function to work on its first argument in 32 bits or more, and round once."""

    @functools.wraps(function)
    def rounded_once(x: Value, /, *args: _Rest.args, **kwargs: _Rest.kwargs) -> Value:
        return function(p.widened(x), *args, **kwargs).astype(p.floating(x).dtype)

    return rounded_once


def shifted_by_peak(x: Value, axes: Axes) -> tuple[Value, Value]:
    """Return `x` less its maximum, so that `exp` cannot overflow, and that maximum.

    Softmax ignores a shift, so this one needs no gradient.
    """
    peak = p.stop_gradient(x.max(axes, keepdims=True))
    return p.subtract_peak(x, peak), peak


def total_weight(weights: Value, axes: Axes) -> Value:
    """Return a divisor: the sum of shifted exponentials, or 1 where all are masked."""
    total = weights.sum(axes, keepdims=True)
    return p.where(p.not_equal(total, 0), total, 1)


@in_wide_floats
def softmax(x: Value, axes: Axes) -> Value:
    """Return the softmax. A row that is all -inf yields zeros, and a gradient of zeros."""
    weights = p.exp(shifted_by_peak(x, axes)[0])
    return weights / total_weight(weights, axes)


@in_wide_floats
def log_softmax(x: Value, axes: Axes, finite_peak: bool = False) -> Value:
    """Return the logarithm of the softmax.

    A row that is all -inf stays so. With `finite_peak`, one whose maximum is infinite is NaN.
    """
    shifted, peak = shifted_by_peak(x, axes)
    shifted = x - peak if finite_peak else shifted
    weights = p.exp(shifted)
    # Each maximum weighs 1, which would swallow small weights and round a small loss to 0.
    ones = p.floor(weights)
    ties = p.relu(ones.sum(axes, keepdims=True) - 1)
    return shifted - p.log1p((weights - ones).sum(axes, keepdims=True) + ties)


@in_wide_floats
def softplus(x: Value) -> Value:
    # Unlike abs and relu, `where` has the right derivatives of every order at 0.
    positive = x > 0
    return p.where(positive, x, 0) + p.log1p(p.exp(p.where(positive, -x, x)))


@in_wide_floats
def gelu(x: Value, approximate: bool) -> Value:
    if approximate:
        return 0.5 * x * (1 + p.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + p.erf(x * math.sqrt(0.5)))


@in_wide_floats
def swish(x: Value, alpha: float) -> Value:
    return x * p.sigmoid(x if alpha == 1 else alpha * x)


@in_wide_floats
def elu(x: Value, alpha: float) -> Value:
    positive = x > 0
    return p.where(positive, x, alpha * p.expm1(p.where(positive, 0, x)))


@in_wide_floats
def selu(x: Value, alpha: float, scale: float) -> Value:
    return scale * elu(x, alpha)


@in_wide_floats
def celu(x: Value, alpha: float) -> Value:
    positive = x > 0
    return p.where(positive, x, alpha * p.expm1(p.where(positive, 0, x) / alpha))


@in_wide_floats
def mish(x: Value) -> Value:
    return x * p.tanh(softplus(x))


@in_wide_floats
def softsign(x: Value) -> Value:
    return x / (1 + abs(x))


@in_wide_floats
def hard_sigmoid(x: Value, alpha: float, beta: float) -> Value:
    return clip(alpha * x + beta, 0, 1)


@in_wide_floats
def hard_swish(x: Value) -> Value:
    return x * hard_sigmoid(x, 1 / 6, 0.5)


def thresholded_relu(x: Value, threshold: float) -> Value:
    return p.where(x > threshold, x, p.zeros_like(x))


def leaky_relu(x: Value, slope: Operand) -> Value:
    return p.where(x > 0, x, x * slope)


def clip(x: Value, low: Operand | None, high: Operand | None) -> Value:
    """Limit `x` to the bounds. An element on a bound keeps its gradient; a NaN bound yields NaN."""
    if low is not None:
        x = p.where((x >= low) | p.not_equal(x, x), x, low)
    if high is not None:
        x = p.where((x <= high) | p.not_equal(x, x), x, high)
    return x
