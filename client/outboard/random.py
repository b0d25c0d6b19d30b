"""Random numbers, drawn on the device.

Parameters are numbers or tensors, and broadcast to `shape` or, without one, with each other. The
dtype is by default theirs, and float32 for Python numbers. An operation with a `seed` has a random
stream of its own in its function; the others share the workspace's.
"""

from typing import Any

import numpy as np

from outboard._src.ops.arguments import TensorLike, draw, size, size_tensor
from outboard._src.tensor import Tensor, apply, apply_many, first_tensor, operation
from outboard_protocol import wire

__all__ = [
    "uniform", "normal", "gamma", "beta", "poisson", "bernoulli", "integers", "permutation",
    "shuffle", "dropout",
]  # fmt: skip


def uniform(
    shape: TensorLike = None,
    low: TensorLike = 0.0,
    high: TensorLike = 1.0,
    *,
    dtype: Any = None,
    seed: int | None = None,
) -> Tensor:
    """Draw uniform numbers in (low, high]: by default never 0, so that a logarithm is finite."""
    return _sample("Uniform", [low, high], shape, dtype, seed)


def normal(
    shape: TensorLike = None,
    mean: TensorLike = 0.0,
    std: TensorLike = 1.0,
    *,
    dtype: Any = None,
    seed: int | None = None,
) -> Tensor:
    """Draw normal numbers, which are differentiable in `mean` and `std`."""
    return _sample("Normal", [mean, std], shape, dtype, seed)


def gamma(
    k: TensorLike,
    scale: TensorLike = 1.0,
    shape: TensorLike = None,
    *,
    dtype: Any = None,
    seed: int | None = None,
) -> Tensor:
    """Draw gamma numbers of mean `k * scale`. A gradient flows to `scale`, and none to `k`."""
    return _sample("Gamma", [k, scale], shape, dtype, seed)


def beta(
    a: TensorLike,
    b: TensorLike,
    shape: TensorLike = None,
    *,
    dtype: Any = None,
    seed: int | None = None,
) -> Tensor:
    """Draw beta numbers of mean `a / (a + b)`. No gradient flows through them."""
    return _sample("Beta", [a, b], shape, dtype, seed)


def poisson(
    lam: TensorLike, shape: TensorLike = None, *, dtype: Any = None, seed: int | None = None
) -> Tensor:
    """Draw Poisson counts of mean `lam`, as floats. No gradient flows through them."""
    return _sample("Poisson", [lam], shape, dtype, seed)


def bernoulli(p: TensorLike = 0.5, shape: TensorLike = None, *, seed: int | None = None) -> Tensor:
    """Draw bools that are true with probability `p`."""
    return _sample("Bernoulli", [p], shape, None, seed)


def integers(
    low: TensorLike,
    high: TensorLike = None,
    shape: TensorLike = None,
    *,
    dtype: Any = np.int64,
    seed: int | None = None,
) -> Tensor:
    """Draw uniform integers in [low, high) or, without `high`, in [0, low)."""
    return _sample("Integers", [0, low] if high is None else [low, high], shape, dtype, seed)


def permutation(n: TensorLike, dtype: Any = np.int32, *, seed: int | None = None) -> Tensor:
    """Return 0 to n - 1 in a random order. The dtype must hold them all exactly."""
    length = n if isinstance(n, Tensor) else size(n, "the length")
    return _sample("Permutation", [length], None, dtype, seed)


@operation
def shuffle(x: TensorLike, *, seed: int | None = None) -> tuple[Tensor, Tensor]:
    """Return `x[indices]` for a random order of the first axis, and those int32 indices."""
    shuffled, indices = apply_many("outboard.Shuffle", 2, draw(seed), x)
    return shuffled, indices


def dropout(x: TensorLike, rate: TensorLike = 0.5, *, seed: int | None = None) -> Tensor:
    """Zero elements with probability `rate`, and divide the others by `1 - rate`."""
    return _sample("Dropout", [x, rate], None, None, seed)


@operation
def _sample(
    sampler: str, parameters: list[TensorLike], shape: TensorLike, dtype: Any, seed: int | None
) -> Tensor:
    inputs = parameters if shape is None else [*parameters, _shape(shape)]
    dtype = None if dtype is None else wire.as_dtype(dtype)
    return apply(f"outboard.{sampler}", draw(seed), *inputs, dtype=dtype)


def _shape(shape: TensorLike) -> TensorLike:
    """Accept a tensor of extents, one extent, or several of which some may be tensors."""
    return size_tensor(shape, "an extent") if first_tensor([shape]) is None else shape
