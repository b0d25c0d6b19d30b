"""Activation functions."""

from collections.abc import Callable
from typing import Literal

from outboard_protocol.errors import InvalidArgumentError
from outboard_server.compiler import maths as f
from outboard_server.compiler import primitives as p
from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.operators.tables import unary_operators
from outboard_server.compiler.primitives import Value

unary_operators(
    "onnx",
    Relu=(p.relu, "`max(x, 0)`."),
    Sigmoid=(p.sigmoid, "`1 / (1 + exp(-x))`."),
    Softsign=(f.softsign, "`x / (1 + abs(x))`."),
    Mish=(f.mish, "`x * tanh(softplus(x))`."),
    HardSwish=(f.hard_swish, "`x * clip(x / 6 + 0.5, 0, 1)`."),
)


@operator("onnx", "Softplus")
def softplus(x: Value) -> Value:
    """`log(1 + exp(x))`, without overflow."""
    return f.softplus(x)


@operator("onnx", "LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    """`x` where it is positive, and `alpha * x` elsewhere."""
    return f.leaky_relu(x, alpha)


@operator("onnx", "PRelu")
def prelu(x: Value, slope: Value) -> Value:
    """`x` where it is positive, and `slope * x` elsewhere."""
    return f.leaky_relu(x, p.broadcast_to(slope, x.shape))


@operator("onnx", "ThresholdedRelu")
def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Value:
    """`x` where it is above `alpha`, and 0 elsewhere."""
    return f.thresholded_relu(x, alpha)


@operator("onnx", "Shrink")
def shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    """0 within `lambd` of 0, and elsewhere `x` moved toward 0 by `bias`."""
    wide = p.widened(x)
    return p.where(x < -lambd, wide + bias, p.where(x > lambd, wide - bias, 0)).astype(x.dtype)


@operator("onnx", "HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    """`alpha * x + beta`, limited to [0, 1]."""
    return f.hard_sigmoid(x, alpha, beta)


@operator("onnx", "Elu")
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    return f.elu(x, alpha)


@operator("onnx", "Selu")
def selu(x: Value, *, alpha: float = f.SELU_ALPHA, gamma: float = f.SELU_SCALE) -> Value:
    """`gamma * elu(x, alpha)`."""
    return f.selu(x, alpha, gamma)


@operator("onnx", "Celu")
def celu(x: Value, *, alpha: float = 1.0) -> Value:
    """`x` where it is positive, and `alpha * (exp(x / alpha) - 1)` elsewhere."""
    if alpha == 0:
        raise InvalidArgumentError("alpha cannot be 0")
    return f.celu(x, alpha)


@operator("onnx", "Gelu")
def gelu(x: Value, *, approximate: Literal["none", "tanh"] = "none") -> Value:
    """`x` times the standard normal distribution function at `x`."""
    return f.gelu(x, approximate == "tanh")


@operator("onnx", "Swish")
def swish(x: Value, *, alpha: float = 1.0) -> Value:
    """`x * sigmoid(alpha * x)`."""
    return f.swish(x, alpha)


@operator("onnx", "Softmax")
def softmax(x: Value, *, axis: int = -1) -> Value:
    """`exp(x)`, scaled to sum to 1 along an axis."""
    return f.softmax(x, axis)


@operator("onnx", "LogSoftmax")
def log_softmax(x: Value, *, axis: int = -1) -> Value:
    """The logarithm of the softmax, without underflow."""
    return f.log_softmax(x, axis)


@operator("onnx", "Hardmax")
def hardmax(x: Value, *, axis: int = -1) -> Value:
    """1 at the first maximum along an axis, and 0 elsewhere."""
    if x.shape[p.axis_of(x, axis)] == 0:
        return x
    first = f.arg_extreme(x, axis, largest=True, keepdims=True)
    return p.equal(f.positions_along(x, axis), first).astype(x.dtype)


def _flattening(name: str, along_last_axis: Callable[[Value], Value]) -> None:
    @operator("onnx", f"{name}@12", doc=f"{name} over all the axes from `axis` on, taken as one.")
    def lower(x: Value, *, axis: int = 1) -> Value:
        return p.reshape(along_last_axis(f.as_matrix(x, axis)), x.shape)


_flattening("Softmax", softmax)
_flattening("LogSoftmax", log_softmax)
_flattening("Hardmax", hardmax)
