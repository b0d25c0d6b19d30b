"""Normalisation, and the per-channel arithmetic that goes with it."""

from outboard.errors import ShapeError
from outboard_server import primitives as p
from outboard_server.primitives import Value


def per_channel(parameter: Value, x: Value, axis: int = 1) -> Value:
    """A vector with an element for each channel of `x`, shaped to broadcast against it."""
    axis = p.axis_of(x, axis)
    if parameter.shape != (x.shape[axis],):
        raise ShapeError(f"{parameter} does not have one element for each channel of {x}")
    return parameter.reshape(x.shape[axis], *[1] * (x.ndim - axis - 1))


def standardize(x: Value, mean: Value, variance: Value, epsilon: float) -> Value:
    """In at least 32 bits."""
    return (p.widened(x) - mean) * (1 / p.sqrt(p.widened(variance) + epsilon))


def affine(x: Value, scale: Value | None, bias: Value | None) -> Value:
    """`x * scale + bias`, where neither may make the result larger than `x`."""
    if scale is not None:
        x = x * _within(scale, x)
    return x if bias is None else x + _within(bias, x)


def _within(parameter: Value, x: Value) -> Value:
    if p.broadcast_shapes(parameter.shape, x.shape) != x.shape:
        raise ShapeError(f"cannot broadcast {parameter} to {list(x.shape)}")
    return parameter
