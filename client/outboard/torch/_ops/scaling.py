"""What `torch.amp.GradScaler` asks of a device."""

import torch

from outboard.torch._ops.lowering import Tensor, aten, lowers, performs


@performs(aten._amp_foreach_non_finite_check_and_unscale_.default)
def unscale(gradients: list[Tensor], overflowed: Tensor, inverse_scale: Tensor) -> None:
    for gradient in gradients:
        overflowed.masked_fill_(~gradient.isfinite().all(), 1)
        gradient.mul_(inverse_scale.view(()))


@lowers(aten._amp_update_scale_.default)
def update_scale(
    scale: Tensor, streak: Tensor, overflowed: Tensor, growth: float, backoff: float, interval: int
) -> Tensor:
    """`streak` counts the steps since the last overflow or growth."""
    backs_off, is_due, grown = overflowed.view(()) != 0, streak + 1 == interval, scale * growth
    streak.copy_(torch.where(backs_off | is_due, 0, streak + 1))
    kept = torch.where(is_due.view(()) & grown.isfinite(), grown, scale)
    return scale.copy_(torch.where(backs_off, scale * backoff, kept))
