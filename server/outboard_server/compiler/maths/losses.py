"""Losses of classifiers, in at least 32 bits. A logit may be infinite, as under a mask."""

import math
from typing import Literal, TypeAlias

from outboard_protocol.errors import ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths.indexing import take_along_axis
from outboard_server.compiler.primitives import Operand, Value

Reduction: TypeAlias = Literal["mean", "sum", "none"]


def weighted(weights: Operand, losses: Value) -> Value:
    """Return `weights * losses`, except that a weight of 0 cancels even an infinite loss."""
    is_cancelled = p.equal(weights, 0) & p.equal(abs(losses), math.inf)
    return weights * p.where(is_cancelled, 0, losses)


def reduced(losses: Value, reduction: Reduction) -> Value:
    return losses if reduction == "none" else losses.mean() if reduction == "mean" else losses.sum()


def binary_cross_entropy(logits: Value, targets: Value) -> Value:
    """Return the loss as a sum of two non-negative terms, so that a small one cannot cancel."""
    x = p.widened(logits)
    t = targets.astype(x.dtype)
    # Unlike abs, `where` has the right derivatives of every order at 0.
    positive = x > 0
    size, wrong_share = p.where(positive, x, -x), p.where(positive, 1 - t, t)
    return weighted(wrong_share, size) + p.log1p(p.exp(-size))


def label_loss(
    log_probabilities: Value,
    labels: Value,
    axis: int,
    *,
    class_weights: Value | None,
    ignore_index: int | None,
    reduction: Reduction,
    smoothing: Value | None = None,
) -> Value:
    """Return the negative log likelihood of integer labels, for classes that lie along `axis`.

    With `smoothing`, that share of each label is spread evenly over all classes. The mean divides
    by the total weight of the labels that are not ignored.
    """
    require_label_for_each_row(log_probabilities, labels, axis)
    class_count = log_probabilities.shape[axis]
    counted = p.constant(True) if ignore_index is None else p.not_equal(labels, ignore_index)
    classes = labels if ignore_index is None else p.where(counted, labels, p.zeros_like(labels))
    classes = p.checked_indices(classes, class_count, wrap=False, noun="label")
    picked = take_along_axis(log_probabilities, p.expand_dims(classes, axis), axis)
    losses = -p.widened(p.squeeze(picked, axis))
    shares = p.broadcast_to(counted.astype(losses.dtype), losses.shape)
    if class_weights is not None:
        shares = shares * p.gather(class_weights, classes, 0)
        losses = weighted(shares, losses)
    if smoothing is not None:
        spread = distribution_loss(log_probabilities, smoothing / class_count, axis, class_weights)
        losses = weighted(1 - smoothing, losses) + spread
    if ignore_index is not None:
        losses = p.where(counted, losses, 0)
    return losses.sum() / shares.sum() if reduction == "mean" else reduced(losses, reduction)


def distribution_loss(
    log_probabilities: Value, targets: Value, axis: int, class_weights: Value | None
) -> Value:
    """Return the cross entropy of each row, for target probabilities along `axis`."""
    if class_weights is not None:
        targets = targets * p.expand_dims(class_weights, range(1, log_probabilities.ndim - axis))
    return weighted(targets, -p.widened(log_probabilities)).sum(axis)


def require_label_for_each_row(scores: Value, labels: Value, axis: int) -> None:
    if scores.ndim <= axis or labels.shape != scores.shape[:axis] + scores.shape[axis + 1 :]:
        raise ShapeError(f"{labels} does not have one label for each row of {scores}")
