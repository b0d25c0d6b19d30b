"""Losses, and the accuracy that is reported beside them."""

import math

from outboard_kernels.dtypes import FLOAT32, INT64
from outboard_protocol.errors import InvalidArgumentError, ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths import activations, arranging, indexing, losses, reductions
from outboard_server.compiler.operators.arguments import require_rank, require_same_shape
from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.primitives import Value

_LEAST_PROBABILITY = 1e-20
_DISTRIBUTION_SLACK = 1e-2  # Probabilities may sum to 1 within this, as 16-bit floats need.


def _one_per_row(x: Value, rows: Value, what: str) -> Value:
    if x.size != rows.shape[0]:
        raise ShapeError(f"needs a {what} for each of {rows.shape[0]} examples, and got {x}")
    return x.reshape(x.size)


def _label_column(labels: Value, rows: Value) -> Value:
    column = p.expand_dims(_one_per_row(labels, rows, "label"), 1)
    return p.checked_indices(column, rows.shape[1], wrap=False, noun="label")


def _at_labels(rows: Value, labels: Value) -> Value:
    return p.squeeze(indexing.take_along_axis(rows, _label_column(labels, rows), 1), 1)


def _floored_log(probabilities: Value) -> Value:
    return p.log(activations.clip(p.widened(probabilities), _LEAST_PROBABILITY, None))


def _mean_of_last_axis(terms: Value, logits: Value) -> Value:
    return (terms.mean(-1) if terms.ndim else terms).astype(p.floating(logits).dtype)


@operator("caffe2", "Accuracy")
def accuracy(scores: Value, labels: Value, *, top_k: int = 1) -> Value:
    """The share of rows whose label is among the `top_k` scores. The earlier class wins a tie."""
    require_rank(scores, 2)
    if top_k < 1:
        raise InvalidArgumentError(f"top_k must be positive, not {top_k}")
    labels = _label_column(labels, scores)
    own = indexing.take_along_axis(scores, labels, 1)
    is_earlier = reductions.positions_along(scores, 1) < labels
    ahead = (scores > own) | (p.equal(scores, own) & is_earlier)
    is_among_best = ahead.astype(INT64).sum(1, keepdims=True) < top_k
    return (is_among_best & p.equal(own, own)).astype(FLOAT32).mean()  # NaN predicts nothing.


@operator("caffe2", "AveragedLoss")
def averaged_loss(x: Value) -> Value:
    """The mean of all elements as a scalar, or 0 if there are none."""
    return x.mean() if x.size else p.floating(x).sum()


@operator("caffe2", "CrossEntropy")
def cross_entropy(x: Value, labels: Value) -> Value:
    """`-sum(labels * log(x))` for each row, with `x` at least 1e-20. A vector is one row."""
    rows = arranging.flatten(x, int(x.ndim > 1))
    targets = arranging.flatten(labels, int(labels.ndim > 1))
    if targets.shape != rows.shape:
        raise ShapeError(f"needs a label for each probability in {x}, and got {labels}")
    return -(targets * _floored_log(rows)).sum(1).astype(p.floating(x).dtype)


@operator("caffe2", "LabelCrossEntropy")
def label_cross_entropy(x: Value, labels: Value) -> Value:
    """`-log(x[label])` for each row, with `x` at least 1e-20. A vector is one row."""
    rows = arranging.flatten(x, int(x.ndim > 1))
    return -_floored_log(_at_labels(rows, labels)).astype(p.floating(x).dtype)


@operator("caffe2", "MakeTwoClass")
def make_two_class(x: Value) -> Value:
    """`1 - x` and `x`, along a new last axis."""
    return p.stack([1 - x, x], -1)


@operator("caffe2", "MarginRankingCriterion")
def margin_ranking_criterion(x1: Value, x2: Value, y: Value, *, margin: float = 1.0) -> Value:
    """`max(0, margin - y * (x1 - x2))`, where `y` is 1 if `x1` should rank higher, or else -1."""
    if not x1.size == x2.size == y.size:
        raise ShapeError(f"needs equal sizes, and got {x1}, {x2} and {y}")
    lead = p.widened(x1) - p.reshape(x2, x1.shape)
    shortfall = margin - p.reshape(y, x1.shape).astype(lead.dtype) * lead
    return activations.clip(shortfall, 0, None).astype(p.floating(x1).dtype)


@operator("caffe2", "SigmoidCrossEntropyWithLogits")
def sigmoid_cross_entropy_with_logits(
    logits: Value, targets: Value, *, log_D_trick: bool = False, unjoined_lr_loss: bool = False
) -> Value:
    """The cross entropy of `sigmoid(logits)`, averaged over the last axis.

    With `log_D_trick` it is `(1 - 2 * targets) * log(sigmoid(logits))`. With `unjoined_lr_loss`
    it is `(1 - targets) * softplus(logits) - targets * logits`.
    """
    require_same_shape(logits, targets)
    if log_D_trick and unjoined_lr_loss:
        raise InvalidArgumentError("log_D_trick and unjoined_lr_loss cannot both be set")
    x, t = p.widened(logits), p.widened(targets)
    if log_D_trick:
        return _mean_of_last_axis(losses.weighted(2 * t - 1, activations.softplus(-x)), logits)
    if unjoined_lr_loss:
        terms = losses.weighted(1 - t, activations.softplus(x)) - losses.weighted(t, x)
        return _mean_of_last_axis(terms, logits)
    return _mean_of_last_axis(losses.binary_cross_entropy(x, t), logits)


@operator("caffe2", "WeightedSigmoidCrossEntropyWithLogits")
def weighted_sigmoid_cross_entropy_with_logits(
    logits: Value, targets: Value, weights: Value
) -> Value:
    """The cross entropy of `sigmoid(logits)` times `weights`, averaged over the last axis."""
    require_same_shape(logits, targets, weights)
    terms = losses.weighted(weights, losses.binary_cross_entropy(logits, targets))
    return _mean_of_last_axis(terms, logits)


@operator("caffe2", "SoftmaxWithLoss")
def softmax_with_loss(
    logits: Value,
    labels: Value,
    weights: Value | None = None,
    *,
    axis: int = 1,
    label_prob: bool = False,
    scale: float = 1.0,
    average_by_batch_size: bool = False,
) -> tuple[Value, Value]:
    """The softmax over the axes from `axis` on, and `scale` times its weighted mean cross entropy.

    Labels are classes or, with `label_prob`, distributions. Weights that sum to 0 give 0.
    """
    if not scale >= 0:
        raise InvalidArgumentError(f"scale cannot be negative, and is {scale}")
    rows = p.widened(arranging.as_matrix(logits, axis))
    logs = activations.log_softmax(rows, 1)
    if label_prob:
        floored = activations.clip(logs, math.log(_LEAST_PROBABILITY), None)
        terms = -(_distributions(labels, logits, rows) * floored).sum(1)
    else:
        terms = -_at_labels(logs, labels)

    if weights is None:
        loss = terms.sum() / max(1, terms.size)
    else:
        weights = _one_per_row(weights, rows, "weight").astype(rows.dtype)
        has_weight = p.not_equal(weights.sum(), 0)
        divisor = weights.size if average_by_batch_size else weights.sum()
        total = losses.weighted(weights, terms).sum()
        loss = p.where(has_weight, total / p.where(has_weight, divisor, 1), 0)
    dtype = p.floating(logits).dtype
    return p.reshape(p.exp(logs), logits.shape).astype(dtype), (scale * loss).astype(dtype)


def _distributions(labels: Value, logits: Value, rows: Value) -> Value:
    if labels.shape not in (logits.shape, rows.shape):
        raise ShapeError(f"label_prob needs a label for each score in {logits}, and got {labels}")
    shares = p.reshape(p.widened(labels), rows.shape)
    is_whole = abs(shares.sum(1, keepdims=True) - 1) < _DISTRIBUTION_SLACK
    shares = p.guard(shares, shares >= 0, "a label's probability cannot be {}")
    return p.guard(shares, is_whole, "each example's label probabilities must sum to 1")
