"""Losses of class labels."""

from typing import Literal, TypeAlias

from outboard.errors import ShapeError
from outboard_server import functions as f
from outboard_server import primitives as p
from outboard_server.operators.arguments import require_shape
from outboard_server.operators.registry import operator
from outboard_server.primitives import Value

_Reduction: TypeAlias = Literal["mean", "sum", "none"]


@operator("onnx", "NegativeLogLikelihoodLoss")
def negative_log_likelihood_loss(
    log_probabilities: Value,
    labels: Value,
    weights: Value | None = None,
    *,
    ignore_index: int | None = None,
    reduction: _Reduction = "mean",
) -> Value:
    """The loss of log probabilities (batch, classes, ...) for labels (batch, ...)."""
    _require_label_for_each_row(log_probabilities, labels)
    class_count = log_probabilities.shape[1]
    counted = p.constant(True) if ignore_index is None else p.not_equal(labels, ignore_index)
    classes = labels if ignore_index is None else p.where(counted, labels, p.zeros_like(labels))
    classes = p.checked_indices(classes, class_count, wrap=False, noun="label")
    picked = f.take_along_axis(log_probabilities, p.expand_dims(classes, 1), 1)
    losses = -p.widened(p.squeeze(picked, 1))
    if ignore_index is not None:
        losses = p.where(counted, losses, 0)
    shares = p.broadcast_to(counted.astype(losses.dtype), losses.shape)
    if weights is not None:
        require_shape(weights, (class_count,), "the class weights")
        shares = shares * p.gather(weights, classes, 0)
        losses = losses * shares
    if reduction != "none":
        losses = losses.sum() / shares.sum() if reduction == "mean" else losses.sum()
    return losses.astype(p.floating(log_probabilities).dtype)


@operator("onnx", "SoftmaxCrossEntropyLoss")
def softmax_cross_entropy_loss(
    scores: Value,
    labels: Value,
    weights: Value | None = None,
    *,
    ignore_index: int | None = None,
    reduction: _Reduction = "mean",
) -> tuple[Value, Value]:
    """The loss of scores (batch, classes, ...) for labels (batch, ...); and the log softmax."""
    _require_label_for_each_row(scores, labels)
    log_probabilities = f.log_softmax(p.widened(scores), 1)
    loss = negative_log_likelihood_loss(
        log_probabilities, labels, weights, ignore_index=ignore_index, reduction=reduction
    )
    dtype = p.floating(scores).dtype
    return loss.astype(dtype), log_probabilities.astype(dtype)


def _require_label_for_each_row(scores: Value, labels: Value) -> None:
    if scores.ndim < 2 or labels.shape != scores.shape[:1] + scores.shape[2:]:
        raise ShapeError(f"{labels} does not have one label for each row of {scores}")
