"""Normalisation, and the per-channel arithmetic that goes with it."""

import math

from outboard_protocol.errors import InvalidArgumentError, ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths.reductions import moments
from outboard_server.compiler.primitives import Axes, Value


def per_channel(parameter: Value, x: Value, axis: int = 1) -> Value:
    """Reshape a vector with an element for each channel of `x` to broadcast against it."""
    axis = p.axis_of(x, axis)
    if parameter.shape != (x.shape[axis],):
        raise ShapeError(f"{parameter} does not have one element for each channel of {x}")
    return parameter.reshape(x.shape[axis], *[1] * (x.ndim - axis - 1))


def inverse_deviation(variance: Value, epsilon: float) -> Value:
    return 1 / p.sqrt(p.widened(variance) + epsilon)


def standardize(x: Value, mean: Value, variance: Value, epsilon: float) -> Value:
    """Return `(x - mean) / sqrt(variance + epsilon)`, in at least 32 bits."""
    return (p.widened(x) - mean) * inverse_deviation(variance, epsilon)


def affine(x: Value, scale: Value | None, bias: Value | None) -> Value:
    """Return `x * scale + bias`, where neither may broadcast the result beyond `x`."""
    if scale is not None:
        x = x * _within(scale, x)
    return x if bias is None else x + _within(bias, x)


def _within(parameter: Value, x: Value) -> Value:
    if p.broadcast_shapes(parameter.shape, x.shape) != x.shape:
        raise ShapeError(f"cannot broadcast {parameter} to {list(x.shape)}")
    return parameter


def batch_norm_inference(
    x: Value, scale: Value, bias: Value, mean: Value, variance: Value, epsilon: float, axis: int = 1
) -> Value:
    """Normalise by given moments. Combining the vectors first leaves one multiply-add on `x`."""
    scale, bias, mean, variance = (per_channel(v, x, axis) for v in (scale, bias, mean, variance))
    factor = scale * inverse_deviation(variance, epsilon)
    return (p.widened(x) * factor + (bias - mean * factor)).astype(p.floating(x).dtype)


def batch_moments(x: Value, axis: int = 1) -> tuple[Value, Value]:
    """Return the mean and the biased variance of each channel, as vectors."""
    others = [other for other in range(x.ndim) if other != p.axis_of(x, axis)]
    mean, variance = moments(x, others)
    return p.squeeze(mean, others), p.squeeze(variance, others)


def batch_norm_training(
    x: Value, scale: Value, bias: Value, mean: Value, variance: Value, epsilon: float, axis: int = 1
) -> Value:
    """Normalise by the batch's own moments. Centring first keeps digits, in the gradient too."""
    scale, bias, mean, variance = (per_channel(v, x, axis) for v in (scale, bias, mean, variance))
    factor = scale * inverse_deviation(variance, epsilon)
    return ((p.widened(x) - mean) * factor + bias).astype(p.floating(x).dtype)


def running_average(old: Value, new: Value, momentum: float) -> Value:
    if old.shape != new.shape:
        raise ShapeError(f"the running statistic {old} must have the shape {list(new.shape)}")
    return (momentum * p.widened(old) + (1 - momentum) * new).astype(p.floating(old).dtype)


def channel_count(x: Value) -> int:
    if x.ndim < 2:
        raise ShapeError(f"needs a batch axis and a channel axis, and got {x}")
    return x.shape[1]


def group_norm(
    x: Value, scale: Value, bias: Value, groups: int, epsilon: float
) -> tuple[Value, Value, Value]:
    """Return the normalised `x`, and its mean and 1 / deviation in the shape (batch, groups)."""
    channels = channel_count(x)
    if groups < 1 or channels % groups:
        raise ShapeError(f"cannot divide the {channels} channels of {x} into {groups} groups")
    grouped = x.reshape(x.shape[0], groups, channels // groups * math.prod(x.shape[2:]))
    mean, variance = moments(grouped, 2)
    standardized = p.reshape(standardize(grouped, mean, variance, epsilon), x.shape)
    y = affine(standardized, per_channel(scale, x), per_channel(bias, x))
    spread = inverse_deviation(variance, epsilon)
    return y.astype(p.floating(x).dtype), p.squeeze(mean, 2), p.squeeze(spread, 2)


def local_response_norm(
    x: Value, size: int, alpha: float, beta: float, bias: float
) -> tuple[Value, Value]:
    """Return `x / divisor ** beta` and the divisor, which grows with nearby channels' squares."""
    channels, dtype = channel_count(x), p.floating(x).dtype
    if size < 1:
        raise InvalidArgumentError(f"size must be positive, not {size}")
    if x.size == 0:
        return x.astype(dtype), x.astype(dtype)
    before, after = min((size - 1) // 2, channels - 1), min(size // 2, channels - 1)
    wide = p.widened(x)
    squares = p.pad((wide * wide).reshape(x.shape[0], channels, -1), [(before, after), (0, 0)])
    nearby = p.windows(squares, (before + 1 + after, 1), (1, 1), (1, 1)).sum((0, 1))
    divisor = bias + alpha / size * p.reshape(nearby, x.shape)
    return (wide * divisor**-beta).astype(dtype), divisor.astype(dtype)


def scaled_lp_norm(x: Value, order: float, axes: Axes) -> tuple[Value, Value]:
    """Return the norm as a unit and a multiple of it, so that no power overflows. Axes are kept.

    Both are in at least 32 bits. Where the norm is 0, so is its gradient.
    """
    if not 0 < order < math.inf:
        raise InvalidArgumentError(f"p must be positive and finite, not {order}")
    wide = p.widened(x)
    peak = p.stop_gradient(abs(wide).max(axes, keepdims=True))
    unit = p.where((peak > 0) & (peak < math.inf), peak, 1)
    scaled = wide / unit
    total = (scaled * scaled if order == 2 else abs(scaled) ** order).sum(axes, keepdims=True)
    vanishes = p.equal(total, 0)
    return unit, p.where(vanishes, 0, p.where(vanishes, 1, total) ** (1 / order))
