"""Activation functions."""

from outboard_protocol.errors import InvalidArgumentError, ShapeError
from outboard_server.compiler import maths as f
from outboard_server.compiler import primitives as p
from outboard_server.compiler.operators.caffe2.windows import Order, channel_axis
from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.operators.tables import unary_operators
from outboard_server.compiler.primitives import Value

unary_operators(
    "caffe2",
    Relu=(p.relu, "`max(x, 0)`."),
    Sigmoid=(p.sigmoid, "`1 / (1 + exp(-x))`."),
    Softplus=(f.softplus, "`log(1 + exp(x))`, without overflow."),
    Softsign=(f.softsign, "`x / (1 + abs(x))`."),
    Swish=(lambda x: f.swish(x, 1), "`x * sigmoid(x)`."),
    Mish=(f.mish, "`x * tanh(softplus(x))`."),
)


@operator("caffe2", "ReluN")
def relu_n(x: Value, *, n: float = 6.0) -> Value:
    """Limits elements to [0, n]."""
    if not n > 0:
        raise InvalidArgumentError(f"n must be positive, not {n}")
    return p.where(x >= n, n, p.relu(x)).astype(x.dtype)


@operator("caffe2", "ThresholdedRelu")
def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Value:
    """`x` where it is above `alpha`, and 0 elsewhere."""
    return f.thresholded_relu(x, alpha)


@operator("caffe2", "LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    """`x` where it is positive, and `alpha * x` elsewhere."""
    return f.leaky_relu(x, alpha)


@operator("caffe2", "PRelu")
def prelu(x: Value, slope: Value, *, order: Order = "NCHW") -> Value:
    """`x` where it is positive, and `slope * x` elsewhere: one slope, or one for each channel."""
    if slope.size == 1:
        return f.leaky_relu(x, slope.reshape())
    channels = p.axis_of(x, channel_axis(order))
    if slope.size != x.shape[channels]:
        raise ShapeError(f"{slope} does not have one slope for each channel of {x} in {order}")
    return f.leaky_relu(x, slope.reshape(slope.size, *[1] * (x.ndim - channels - 1)))


@operator("caffe2", "Elu")
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    return f.elu(x, alpha)


@operator("caffe2", "Selu")
def selu(x: Value, *, alpha: float = f.SELU_ALPHA, scale: float = f.SELU_SCALE) -> Value:
    """`scale * elu(x, alpha)`."""
    return f.selu(x, alpha, scale)


@operator("caffe2", "Gelu")
def gelu(x: Value, *, fast_gelu: bool = False) -> Value:
    """`x` times the standard normal distribution function at `x`, or tanh's approximation."""
    return f.gelu(x, fast_gelu)


@operator("caffe2", "HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    """`alpha * x + beta`, limited to [0, 1]."""
    return f.hard_sigmoid(x, alpha, beta)


@operator("caffe2", "Softmax")
def softmax(x: Value, *, axis: int = 1) -> Value:
    """`exp(x)`, scaled to sum to 1 over all the axes from `axis` on."""
    return p.reshape(f.softmax(f.as_matrix(x, axis), 1), x.shape)
