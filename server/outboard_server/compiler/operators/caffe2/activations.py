"""Activation functions."""

from outboard_protocol.errors import InvalidArgumentError, ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths import activations, arranging
from outboard_server.compiler.maths.activations import SELU_ALPHA, SELU_SCALE
from outboard_server.compiler.operators.caffe2.windows import Order, channel_axis
from outboard_server.compiler.operators.common import unary_operators
from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.primitives import Value

unary_operators(
    "caffe2",
    Softplus=(activations.softplus, "`log(1 + exp(x))`, without overflow."),
    Swish=(lambda x: activations.swish(x, 1), "`x * sigmoid(x)`."),
)


@operator("caffe2", "ReluN")
def relu_n(x: Value, *, n: float = 6.0) -> Value:
    """Limits elements to [0, n]."""
    if not n > 0:
        raise InvalidArgumentError(f"n must be positive, not {n}")
    return p.where(x >= n, n, p.relu(x)).astype(x.dtype)


@operator("caffe2", "PRelu")
def prelu(x: Value, slope: Value, *, order: Order = "NCHW") -> Value:
    """`x` where it is positive, and `slope * x` elsewhere: one slope, or one for each channel."""
    if slope.size == 1:
        return activations.leaky_relu(x, slope.reshape())
    channels = p.axis_of(x, channel_axis(order))
    if slope.size != x.shape[channels]:
        raise ShapeError(f"{slope} does not have one slope for each channel of {x} in {order}")
    return activations.leaky_relu(x, slope.reshape(slope.size, *[1] * (x.ndim - channels - 1)))


@operator("caffe2", "Selu")
def selu(x: Value, *, alpha: float = SELU_ALPHA, scale: float = SELU_SCALE) -> Value:
    """`scale * elu(x, alpha)`."""
    return activations.selu(x, alpha, scale)


@operator("caffe2", "Gelu")
def gelu(x: Value, *, fast_gelu: bool = False) -> Value:
    """`x` times the standard normal distribution function at `x`, or tanh's approximation."""
    return activations.gelu(x, fast_gelu)


@operator("caffe2", "Softmax")
def softmax(x: Value, *, axis: int = 1) -> Value:
    """`exp(x)`, scaled to sum to 1 over all the axes from `axis` on."""
    return p.reshape(activations.softmax(arranging.as_matrix(x, axis), 1), x.shape)
