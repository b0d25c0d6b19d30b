"""Activation functions."""

from collections.abc import Callable
from typing import Literal

from outboard_protocol.errors import InvalidArgumentError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths import activations, arranging, reductions
from outboard_server.compiler.maths.activations import SELU_ALPHA, SELU_SCALE
from outboard_server.compiler.operators.common import unary_operators
from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.primitives import Value

unary_operators("onnx", HardSwish=(activations.hard_swish, "`x * clip(x / 6 + 0.5, 0, 1)`."))


@operator("onnx", "Softplus")
def softplus(x: Value) -> Value:
    """`log(1 + exp(x))`, without overflow."""
    return activations.softplus(x)


@operator("onnx", "PRelu")
def prelu(x: Value, slope: Value) -> Value:
    """`x` where it is positive, and `slope * x` elsewhere."""
    return activations.leaky_relu(x, p.broadcast_to(slope, x.shape))


@operator("onnx", "Shrink")
def shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    """0 within `lambd` of 0, and elsewhere `x` moved toward 0 by `bias`."""
    wide = p.widened(x)
    return p.where(x < -lambd, wide + bias, p.where(x > lambd, wide - bias, 0)).astype(x.dtype)


@operator("onnx", "Selu")
def selu(x: Value, *, alpha: float = SELU_ALPHA, gamma: float = SELU_SCALE) -> Value:
    """`gamma * elu(x, alpha)`."""
    return activations.selu(x, alpha, gamma)


@operator("onnx", "Celu")
def celu(x: Value, *, alpha: float = 1.0) -> Value:
    """`x` where it is positive, and `alpha * (exp(x / alpha) - 1)` elsewhere."""
    if alpha == 0:
        raise InvalidArgumentError("alpha cannot be 0")
    return activations.celu(x, alpha)


@operator("onnx", "Gelu")
def gelu(x: Value, *, approximate: Literal["none", "tanh"] = "none") -> Value:
    """`x` times the standard normal distribution function at `x`."""
    return activations.gelu(x, approximate == "tanh")


@operator("onnx", "Swish")
def swish(x: Value, *, alpha: float = 1.0) -> Value:
    """`x * sigmoid(alpha * x)`."""
    return activations.swish(x, alpha)


@operator("onnx", "Softmax")
def softmax(x: Value, *, axis: int = -1) -> Value:
    """`exp(x)`, scaled to sum to 1 along an axis."""
    return activations.softmax(x, axis)


@operator("onnx", "LogSoftmax")
def log_softmax(x: Value, *, axis: int = -1) -> Value:
    """The logarithm of the softmax, without underflow."""
    return activations.log_softmax(x, axis)


@operator("onnx", "Hardmax")
def hardmax(x: Value, *, axis: int = -1) -> Value:
    """1 at the first maximum along an axis, and 0 elsewhere."""
    if x.shape[p.axis_of(x, axis)] == 0:
        return x
    first = reductions.arg_extreme(x, axis, largest=True, keepdims=True)
    return p.equal(reductions.positions_along(x, axis), first).astype(x.dtype)


def _flattening(name: str, along_last_axis: Callable[[Value], Value]) -> None:
    @operator("onnx", f"{name}@12", doc=f"{name} over all the axes from `axis` on, taken as one.")
    def lower(x: Value, *, axis: int = 1) -> Value:
        if x.ndim and axis in (-1, x.ndim - 1):  # Without the reshapes, attention is recognised.
            return along_last_axis(x)
        return p.reshape(along_last_axis(arranging.as_matrix(x, axis)), x.shape)


_flattening("Softmax", softmax)
_flattening("LogSoftmax", log_softmax)
_flattening("Hardmax", hardmax)
