"""Random numbers. Each call takes one draw of the device's generator."""

from typing import Any

import torch

from outboard.torch._ops.lowering import Tensor, aten, cast, lowers, node, tensor, widened
from outboard.torch._tensors.generator import next_draw


def _sample(sampler: str, like: Tensor, *parameters: Any, dtype: torch.dtype) -> Tensor:
    sampled = node(sampler, next_draw(), *parameters, like.shape, dtype=dtype)
    return tensor(sampled, like, dtype=dtype)


def _unit(like: Tensor, dtype: torch.dtype) -> Tensor:
    """Return uniform numbers in [0, 1). The server's are in (0, 1]."""
    return 1 - _sample("outboard.Uniform", like, 0, 1, dtype=dtype)


@lowers(aten.uniform.default)
def uniform(x: Tensor, low: float = 0, high: float = 1, *, generator: None = None) -> Tensor:
    sampled = (low + (high - low) * _unit(x, x.dtype).to(widened(x.dtype))).to(x.dtype)
    return torch.where(sampled == cast(high, x.dtype), cast(low, x.dtype), sampled)


@lowers(aten.normal_.default)
def normal_(x: Tensor, mean: float = 0, std: float = 1, *, generator: None = None) -> Tensor:
    return x.copy_(_sample("outboard.Normal", x, mean, std, dtype=x.dtype))


@lowers(aten.bernoulli_.float, aten.bernoulli_.Tensor)
def bernoulli_(x: Tensor, p: Tensor | float = 0.5, *, generator: None = None) -> Tensor:
    return x.copy_(tensor(node("outboard.Bernoulli", next_draw(), p, x.shape), x, dtype=torch.bool))
