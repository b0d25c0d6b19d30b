"""How gamma and beta samples move with their parameters, which `rsample` needs for its gradient.

A sample that keeps its quantile moves by `-(dF / dparameter) / density`. That is an integral over
the tail beyond the sample. For the logarithm of a gamma number, or the logit of a beta number, the
density is smooth and log-concave, so one rule of quadrature serves all parameters.
"""

from collections.abc import Callable

import torch
from torch.nn.functional import logsigmoid

from outboard.torch._ops.creation import iota
from outboard.torch._ops.lowering import Tensor, aten, lowers

_POINTS, _FIRST, _SPACING = 64, -3.0, 0.15


def _motion(
    s: Tensor,
    slope: Tensor,
    curvature: Tensor,
    log_density: Callable[[Tensor], Tensor],
    score: Callable[[Tensor], Tensor],
) -> Tensor:
    """Return the derivative of a sample `s`. All tensors have a last axis of 1, for the points.

    `slope` and `curvature` are those of the log-density at `s`, and `score` is its derivative by
    the parameter.
    """
    t = _FIRST + _SPACING * iota(_POINTS).double()
    # The points lead away from the mode, crowd near the sample and thin out exponentially.
    reach = torch.where(slope > 0, -1, 1) / (slope.abs() + curvature.sqrt())
    offsets = reach * (t - (-t).exp()).exp()
    density = (log_density(s + offsets) - log_density(s)).exp()
    return (score(s + offsets) * density * offsets * (1 + (-t).exp()) * _SPACING).sum(-1)


@lowers(aten._standard_gamma_grad.default)
def gamma_motion(concentration: Tensor, sample: Tensor) -> Tensor:
    k, x = (v.double()[..., None] for v in (concentration, sample))
    return sample * _motion(x.log(), k - x, x, lambda s: k * s - s.exp(), lambda s: s - k.digamma())


@lowers(aten._dirichlet_grad.default)
def beta_motion(sample: Tensor, concentration: Tensor, total: Tensor) -> Tensor:
    """PyTorch expects the derivative of the sample divided by `1 - sample`."""
    x, a, n = (v.double()[..., None] for v in (sample, concentration, total))
    return sample * _motion(
        x.logit(),
        a - n * x,
        n * x * (1 - x),
        lambda s: a * logsigmoid(s) + (n - a) * logsigmoid(-s),
        lambda s: logsigmoid(s) - a.digamma() + n.digamma(),
    )
