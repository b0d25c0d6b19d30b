"""Schedules for the learning rate. The server evaluates them, so a change compiles nothing."""

import math
from collections.abc import Callable
from typing import TypeAlias

from outboard._src import ops
from outboard._src.ops.arguments import TensorLike
from outboard._src.tensor import Tensor
from outboard.optim.arguments import require_range

# A schedule maps the number of updates so far, a float64 tensor, to a factor on the learning rate.
Schedule: TypeAlias = Callable[[Tensor], TensorLike]


def cosine_decay(steps: int, final: float = 0.0) -> Schedule:
    """Return a schedule that falls from 1 to `final` along half a cosine, and then stays there."""
    remaining = linear_decay(steps)
    return lambda taken: final + (1 - final) * (1 - ops.cos(math.pi * remaining(taken))) / 2


def linear_decay(steps: int, final: float = 0.0) -> Schedule:
    """Return a schedule that falls linearly from 1 to `final`, and then stays there."""
    require_range("steps", steps, least=1)
    return lambda taken: 1 + (final - 1) * ops.minimum(taken / steps, 1)


def step_decay(every: int, factor: float = 0.1) -> Schedule:
    """Return a schedule that multiplies the rate by `factor` after each `every` updates."""
    require_range("every", every, least=1)
    return lambda taken: factor ** (taken // every)


def with_warmup(steps: int, then: Schedule | None = None) -> Schedule:
    """Return a schedule that rises linearly to 1 in `steps` updates, and then starts `then`."""
    require_range("steps", steps, least=1)
    later = then or (lambda taken: 1.0)
    return lambda taken: ops.minimum((taken + 1) / steps, 1) * later(ops.maximum(taken - steps, 0))
