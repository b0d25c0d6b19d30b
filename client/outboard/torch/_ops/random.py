"""Random numbers, from the server's samplers and the device's generator.

No lowering here is given a `generator`: `_dispatch/seeded.py` has put it in the device's place.
"""

import math
from typing import Any

import torch

from outboard.torch._lazy.fragments import Length
from outboard.torch._ops.lowering import (
    Tensor,
    aten,
    cast,
    expects,
    lowers,
    node,
    performs,
    prims,
    refuse_unless,
    require,
    tensor,
    widened,
)
from outboard.torch._tensors.generator import next_draw

_INT64_MAX = 2**63 - 1


def _sample(sampler: str, like: Tensor, *parameters: Any, dtype: torch.dtype) -> Tensor:
    sampled = node(sampler, next_draw(), *parameters, like.shape, dtype=dtype)
    return tensor(sampled, like, dtype=dtype)


def _unit(like: Tensor, dtype: torch.dtype) -> Tensor:
    """Return uniform numbers in (0, 1]."""
    return _sample("outboard.Uniform", like, 0, 1, dtype=dtype)


@lowers(aten.uniform.default)
def uniform(x: Tensor, low: float = 0, high: float = 1, **_: Any) -> Tensor:
    refuse_unless(low <= high, "uniform_", f"an ascending range, not from {low} to {high}")
    sampled = (low + (high - low) * (1 - _unit(x, widened(x.dtype)))).to(x.dtype)
    # Rounding may reach the end, which the range leaves out.
    return torch.where(sampled == cast(high, x.dtype), cast(low, x.dtype), sampled)


@lowers(aten.normal_.default)
def normal_(x: Tensor, mean: float = 0, std: float = 1, **_: Any) -> Tensor:
    refuse_unless(std >= 0, "normal_", f"a std of 0 or more, not {std}")
    return x.copy_(_sample("outboard.Normal", x, mean, std, dtype=x.dtype))


@lowers(prims.normal)
def normal(shape: list[int], *, mean: float, std: float, dtype: torch.dtype, **_: Any) -> Tensor:
    return _sample("outboard.Normal", expects(), mean, std, dtype=dtype)


@lowers(aten.exponential.default)
def exponential(x: Tensor, rate: float = 1, **_: Any) -> Tensor:
    """The result is finite and never 0, since programs divide by it and take its logarithm."""
    refuse_unless(rate > 0, "exponential_", f"a rate above 0, not {rate}")
    unit = _unit(x, widened(x.dtype))
    return unit.clamp(max=1 - torch.finfo(unit.dtype).eps / 2).log() / -rate


@lowers(aten.bernoulli.default, aten.bernoulli.p, aten.bernoulli.Tensor)
def bernoulli(x: Tensor, p: Tensor | float | None = None, **_: Any) -> Tensor:
    sampled = node("outboard.Bernoulli", next_draw(), x if p is None else p, x.shape)
    return tensor(sampled, x, dtype=torch.bool)


@lowers(aten.bernoulli_.float)
def bernoulli_(x: Tensor, p: float = 0.5, **_: Any) -> Tensor:
    return x.copy_(bernoulli(x, p))


@lowers(getattr(aten.random, "from"), aten.random.default)
def integers(x: Tensor, low: int = 0, high: int | None = None, **_: Any) -> Tensor:
    lowest, highest, last = _range_of(x.dtype)
    high = last + 1 if high is None else high
    is_valid = lowest <= low < high <= highest + 1
    refuse_unless(is_valid, "random_", f"a range within {x.dtype}, not from {low} to {high}")
    return _sample("outboard.Integers", x, low, high, dtype=torch.int64)


def _range_of(dtype: torch.dtype) -> tuple[float, float, int]:
    """Return a dtype's lowest and highest numbers, and the last of a range that has no end."""
    if dtype == torch.bool:
        return 0, 1, 1
    if dtype.is_floating_point:
        floats = torch.finfo(dtype)
        return floats.min, floats.max, round(2 / floats.eps)  # It has every integer up to there.
    ints = torch.iinfo(dtype)
    return ints.min, ints.max, min(ints.max, _INT64_MAX - 1)


@lowers(aten.random.to)
def integers_below(x: Tensor, high: int, **_: Any) -> Tensor:
    return integers(x, 0, high)


@lowers(aten.randperm)
def permutation(count: int, **_: Any) -> Any:
    return node("outboard.Permutation", next_draw(), Length(count), dtype=expects().dtype)


@lowers(aten.multinomial.default)
def multinomial(weights: Tensor, count: int, replacement: bool = False, **_: Any) -> Tensor:
    refuse_unless(weights.is_floating_point() and count > 0, "multinomial", "floats, and a count")
    require((weights >= 0) & (weights < math.inf), "a probability is negative, infinite or NaN")
    require((weights > 0).any(-1), "all probabilities of a distribution are 0")
    if replacement and count > 1:
        totals = weights.double().cumsum(-1)
        return torch.searchsorted(totals, _unit(expects(), torch.float64) * totals[..., -1:])
    # Each class waits for an exponential time at its own rate, and the first to finish are chosen.
    return (weights / exponential(weights)).topk(count).indices


@lowers(aten.poisson.default)
def poisson(rate: Tensor, generator: None = None) -> Tensor:
    return _sample("outboard.Poisson", rate, rate, dtype=rate.dtype)


@lowers(aten._standard_gamma.default)
def gamma(k: Tensor, generator: None = None) -> Tensor:
    return _sample("outboard.Gamma", k, k, 1, dtype=k.dtype).clamp(min=torch.finfo(k.dtype).tiny)


@lowers(aten._sample_dirichlet.default)
def dirichlet(concentration: Tensor, generator: None = None) -> Tensor:
    shares, limits = gamma(concentration.double()), torch.finfo(concentration.dtype)
    shares = (shares / shares.sum(-1, keepdim=True)).to(concentration.dtype)
    return shares.clamp(limits.tiny, 1 - limits.eps / 2)


@performs(aten.binomial.default)
def binomial(count: Tensor, p: Tensor, generator: None = None) -> Tensor:
    """Count the uniform numbers below `p`, of which each round settles half by their median.

    The largest count is read, since it decides the number of rounds.
    """
    left, p = torch.broadcast_tensors(count.double(), p.double())
    successes = torch.zeros_like(left)
    for _ in range(int(left.max()).bit_length() if left.numel() else 0):
        rank = ((left + 1) // 2).clamp(min=1)
        rest = (left - rank).clamp(min=0)
        median = _sample("outboard.Beta", left, rank, rest + 1, dtype=torch.float64)
        is_below = (median <= p) & (left > 0)
        successes = successes + rank * is_below
        left = torch.where(is_below, rest, rank - 1)
        p = torch.where(is_below, (p - median) / (1 - median), p / median)
    return successes.to(count.dtype)
