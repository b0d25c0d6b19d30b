"""Losses of class labels."""

from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths import activations, losses
from outboard_server.compiler.operators.arguments import require_shape
from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.primitives import Value


@operator("onnx", "NegativeLogLikelihoodLoss")
def negative_log_likelihood_loss(
    log_probabilities: Value,
    labels: Value,
    weights: Value | None = None,
    *,
    ignore_index: int | None = None,
    reduction: losses.Reduction = "mean",
) -> Value:
    """The loss of log probabilities (batch, classes, ...) for labels (batch, ...)."""
    losses.require_label_for_each_row(log_probabilities, labels, 1)
    if weights is not None:
        require_shape(weights, (log_probabilities.shape[1],), "the class weights")
    loss = losses.label_loss(
        log_probabilities,
        labels,
        axis=1,
        class_weights=weights,
        ignore_index=ignore_index,
        reduction=reduction,
    )
    return loss.astype(p.floating(log_probabilities).dtype)


@operator("onnx", "SoftmaxCrossEntropyLoss")
def softmax_cross_entropy_loss(
    scores: Value,
    labels: Value,
    weights: Value | None = None,
    *,
    ignore_index: int | None = None,
    reduction: losses.Reduction = "mean",
) -> tuple[Value, Value]:
    """The loss of scores (batch, classes, ...) for labels (batch, ...); and the log softmax."""
    losses.require_label_for_each_row(scores, labels, 1)
    log_probabilities = activations.log_softmax(p.widened(scores), 1)
    loss = negative_log_likelihood_loss(
        log_probabilities, labels, weights, ignore_index=ignore_index, reduction=reduction
    )
    dtype = p.floating(scores).dtype
    return loss.astype(dtype), log_probabilities.astype(dtype)
