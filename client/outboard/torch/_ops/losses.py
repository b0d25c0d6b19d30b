"""The losses of classifiers, and the gradients that PyTorch has no formula for."""

from typing import Any

import torch
from torch._decomp import decomposition_table

from outboard.torch._lazy.values import Value
from outboard.torch._ops.lowering import (
    Tensor,
    aten,
    gradients,
    lowers,
    node,
    refuse_unless,
    require,
    tensor,
)
from outboard.torch._ops.whole import composes, whole

_REDUCTIONS = ("none", "mean", "sum")  # PyTorch passes a position in this list.


@composes(aten.cross_entropy_loss.default)
def compare_with_targets(
    scores: Tensor,
    targets: Tensor,
    weights: Tensor | None = None,
    reduction: int = 1,
    ignored: int = -100,
    smoothing: float = 0.0,
) -> Tensor:
    return cross_entropy(scores, targets, weights, reduction, ignored, smoothing)[0]


@whole
def cross_entropy(
    scores: Tensor,
    targets: Tensor,
    weights: Tensor | None,
    reduction: int,
    ignored: int,
    smoothing: float,
) -> list[Tensor]:
    has_labels = targets.shape != scores.shape or not targets.is_floating_point()
    targets = _labels(targets) if has_labels else targets
    operands = (scores, targets, weights)
    on_meta = [None if x is None else torch.empty_like(x, device="meta") for x in operands]
    expected = aten.cross_entropy_loss(*on_meta, reduction, ignored, smoothing)
    settings: dict[str, Any] = {
        "axis": min(1, scores.ndim - 1),
        "finite_peak": True,  # `GradScaler` finds an overflow by the NaN that it makes.
        "reduction": _REDUCTIONS[reduction],
    }
    if has_labels:
        targets = targets.view(()) if scores.ndim == 1 else targets
        settings["ignore_index"] = ignored
    loss = node("outboard.CrossEntropy", scores, targets, weights, smoothing or None, **settings)
    return [tensor(loss, expected, dtype=scores.dtype).to(expected.dtype)]


def _labels(targets: Tensor) -> Tensor:
    are_labels = targets.dtype in (torch.int64, torch.uint8)
    refuse_unless(are_labels, "the loss", f"labels of dtype Long or Byte, not {targets.dtype}")
    return targets.long()


def _likelihood_loss(
    logs: Tensor, labels: Tensor, weights: Tensor | None, reduction: int, ignored: int
) -> Value:
    labels = _labels(labels)
    if logs.ndim == 1:  # The sum of one example's loss has no batch axis.
        logs, labels, reduction = logs[None], labels.view(1), reduction or _REDUCTIONS.index("sum")
    settings = {"ignore_index": ignored, "reduction": _REDUCTIONS[reduction]}
    return node("onnx.NegativeLogLikelihoodLoss", logs, labels, weights, **settings)


@lowers(aten.nll_loss_forward, aten.nll_loss2d_forward)
def likelihood_loss(
    logs: Tensor, labels: Tensor, weights: Tensor | None, reduction: int, ignored: int
) -> tuple[Value, Value]:
    """Return the loss, and the total weight of the labels, which is the sum of losses of 1."""
    ones = logs.new_full((), -1).expand(logs.shape)
    total = _likelihood_loss(ones, labels, weights, _REDUCTIONS.index("sum"), ignored)
    return _likelihood_loss(logs, labels, weights, reduction, ignored), total


@lowers(aten.nll_loss_backward, aten.nll_loss2d_backward)
def likelihood_loss_backward(seed: Tensor, logs: Tensor, *rest: Any) -> Value:
    return gradients(lambda logs: _likelihood_loss(logs, *rest[:-1]), [logs], seed)[0]


@lowers(aten.binary_cross_entropy.default)
def binary_cross_entropy(x: Tensor, targets: Tensor, *rest: Any) -> Tensor:
    """PyTorch's decomposition would make NaN of what its kernels refuse."""
    for name, values in ("input", x), ("target", targets):
        require((values >= 0) & (values <= 1), f"all elements of {name} should be between 0 and 1")
    return decomposition_table[aten.binary_cross_entropy.default](x, targets, *rest)


@lowers(aten.multi_margin_loss_backward)
def margin_loss_backward(seed: Tensor, x: Tensor, *rest: Any) -> Tensor:
    return tensor(gradients(lambda x: aten.multi_margin_loss(x, *rest), [x], seed)[0], x)


@lowers(aten.multilabel_margin_loss_backward)
def multilabel_loss_backward(seed: Tensor, x: Tensor, *rest: Any) -> Tensor:
    found = gradients(lambda x: aten.multilabel_margin_loss_forward(x, *rest[:-1])[0], [x], seed)
    return tensor(found[0], x)
