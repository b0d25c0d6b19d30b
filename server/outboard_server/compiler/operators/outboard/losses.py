"""The losses of classifiers, with PyTorch's definitions."""

from outboard_kernels.dtypes import FLOATS
from outboard_protocol.errors import InvalidArgumentError, ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths import activations, distributions, losses
from outboard_server.compiler.operators.arguments import require_shape, scalar
from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.primitives import Operand, Value


@operator("outboard", "CrossEntropy")
def cross_entropy(
    logits: Value,
    labels: Value,
    weights: Value | None = None,
    smoothing: Operand | None = None,
    *,
    axis: int = -1,
    finite_peak: bool = False,
    ignore_index: int | None = None,
    reduction: losses.Reduction = "mean",
) -> Value:
    """The loss of scores for integer labels, or for probabilities in the shape of the scores.

    `smoothing` is the share of each label that is spread evenly over all classes. With
    `finite_peak`, a row whose largest score is infinite has a loss and a gradient of NaN.
    """
    axis = p.axis_of(logits, axis)
    class_count = logits.shape[axis]
    logs = activations.log_softmax(p.widened(logits), axis, finite_peak)
    if weights is not None:
        require_shape(weights, (class_count,), "the class weights")
        weights = weights.astype(logs.dtype)
    if smoothing is not None:
        smoothing = distributions.probability_parameter(smoothing, "label_smoothing")
        smoothing = scalar(smoothing.astype(logs.dtype), "label_smoothing")

    if labels.shape == logits.shape:
        p.require_dtype(labels, FLOATS, "floats for labels that are probabilities of each class")
        if ignore_index is not None:
            raise InvalidArgumentError(f"ignore_index needs integer labels, and got {labels}")
        targets = labels.astype(logs.dtype)
        if smoothing is not None:
            targets = (1 - smoothing) * targets + smoothing / class_count
        loss = losses.reduced(losses.distribution_loss(logs, targets, axis, weights), reduction)
    else:
        loss = losses.label_loss(
            logs,
            labels,
            axis,
            class_weights=weights,
            ignore_index=ignore_index,
            reduction=reduction,
            smoothing=smoothing,
        )
    return loss.astype(p.floating(logits).dtype)


@operator("outboard", "BinaryCrossEntropy")
def binary_cross_entropy(
    logits: Value, targets: Value, *, reduction: losses.Reduction = "mean"
) -> Value:
    """The loss of scores before their sigmoid, for bools or probabilities of the same shape."""
    if logits.shape != targets.shape:  # Broadcasting (n, 1) against (n,) would make nonsense.
        raise ShapeError(f"the logits are {logits}, and the targets {targets}")
    loss = losses.reduced(losses.binary_cross_entropy(logits, targets), reduction)
    return loss.astype(p.floating(logits).dtype)
