"""The loss of connectionist temporal classification."""

from typing import Any

import torch

from outboard.torch._ops.lowering import Tensor, aten, node, tensor
from outboard.torch._ops.whole import composes, whole


@composes(aten.ctc_loss.IntList)
@composes(aten.ctc_loss.Tensor)
def compare_with_labels(
    logs: Tensor,
    labels: Tensor,
    input_lengths: Any,
    label_lengths: Any,
    blank: int = 0,
    reduction: int = 1,
    zero_infinity: bool = False,
) -> Tensor:
    counts, labels = torch.as_tensor(label_lengths).flatten(), labels.to(logs.device)
    if labels.ndim == 1:  # All examples' labels are in one row.
        longest = torch.arange(int(counts.max()), device=counts.device)
        positions = ((counts.cumsum(0) - counts)[:, None] + longest).clamp(max=len(labels) - 1)
        labels = labels[positions.to(logs.device)]
    lengths = [torch.as_tensor(x).flatten().to(logs.device) for x in (input_lengths, counts)]
    batch = logs[:, None] if logs.ndim == 2 else logs
    (losses,) = ctc_loss(batch, labels, *lengths, blank, zero_infinity)
    if reduction == 1:
        return (losses / lengths[1].clamp(min=1)).mean()
    return losses.sum() if reduction else losses.view(logs.shape[1:-1])


@whole
def ctc_loss(
    logs: Tensor,
    labels: Tensor,
    input_lengths: Tensor,
    label_lengths: Tensor,
    blank: int,
    zero_infinity: bool,
) -> list[Tensor]:
    found = node("outboard.CTCLoss", logs, labels, input_lengths, label_lengths, blank=blank)
    losses = tensor(found, logs, shape=logs.shape[1:2])
    # PyTorch's gradient is that of the scores before a log softmax. This term of 0 adds the rest.
    is_active = torch.arange(len(logs), device=logs.device)[:, None] < input_lengths
    mass = logs.where(is_active[..., None], -torch.inf).exp().sum((0, 2))
    losses = losses + (mass - tensor(node("outboard.StopGradient", mass), mass))
    return [losses.masked_fill(losses == torch.inf, 0) if zero_infinity else losses]
