"""Activation functions and losses."""

from typing import Literal

from outboard.errors import ShapeError
from outboard_server import functions as f
from outboard_server import primitives as p
from outboard_server.operators.arguments import require_shape
from outboard_server.operators.registry import operator
from outboard_server.operators.tables import unary_operators
from outboard_server.primitives import Value

unary_operators(
    "onnx",
    Relu=(p.relu, "`max(x, 0)`."),
    Sigmoid=(p.sigmoid, "`1 / (1 + exp(-x))`."),
)


@operator("onnx", "Softplus")
def softplus(x: Value) -> Value:
    """`log(1 + exp(x))`, without overflow."""
    return f.softplus(x)


@operator("onnx", "LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    """`x` where it is positive, and `alpha * x` elsewhere."""
    return f.leaky_relu(x, alpha)


@operator("onnx", "Elu")
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    return f.elu(x, alpha)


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


@operator("onnx", "SoftmaxCrossEntropyLoss")
def softmax_cross_entropy_loss(
    scores: Value,
    labels: Value,
    weights: Value | None = None,
    *,
    ignore_index: int | None = None,
    reduction: Literal["mean", "sum", "none"] = "mean",
) -> tuple[Value, Value]:
    """The loss of scores (batch, classes, ...) for labels (batch, ...); and the log softmax."""
    if scores.ndim < 2 or labels.shape != scores.shape[:1] + scores.shape[2:]:
        raise ShapeError(f"{labels} does not have one label for each row of {scores}")
    log_probabilities = f.log_softmax(p.widened(scores), 1)
    counted = p.constant(True) if ignore_index is None else p.not_equal(labels, ignore_index)
    classes = labels if ignore_index is None else p.where(counted, labels, p.zeros_like(labels))
    classes = p.checked_indices(classes, scores.shape[1], wrap=False, noun="label")
    losses = -p.squeeze(f.take_along_axis(log_probabilities, p.expand_dims(classes, 1), 1), 1)
    shares = p.broadcast_to(counted.astype(losses.dtype), losses.shape)
    if weights is not None:
        require_shape(weights, scores.shape[1:2], "the class weights")
        shares = shares * p.gather(weights, classes, 0)
        losses = losses * shares
    if ignore_index is not None:
        losses = p.where(counted, losses, 0)
    if reduction != "none":
        losses = losses.sum() / shares.sum() if reduction == "mean" else losses.sum()
    dtype = p.floating(scores).dtype
    return losses.astype(dtype), log_probabilities.astype(dtype)
