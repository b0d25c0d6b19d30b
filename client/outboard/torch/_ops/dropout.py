"""Dropout."""

import torch

from outboard.torch._ops.lowering import Tensor, aten, lowers, node, tensor
from outboard.torch._tensors import generator


@lowers(aten.native_dropout)
def dropout(x: Tensor, rate: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = node("outboard.Bernoulli", generator.next_draw(), 1.0 - rate, x.shape)
    mask = tensor(kept, x, dtype=torch.bool)
    return scale_kept(x, mask, 0.0 if rate == 1 else 1 / (1 - rate)), mask


@lowers(aten.native_dropout_backward)
def scale_kept(x: Tensor, mask: Tensor, gain: float) -> Tensor:
    return x * mask * gain
