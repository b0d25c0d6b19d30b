"""Limits on the size of gradients."""

from typing import Any

import numpy as np

from outboard._src import ops
from outboard._src.ops.arguments import TensorLike
from outboard._src.tensor import Tensor
from outboard._src.tracing import trees
from outboard.optim.precision import cast_like, widened
from outboard_protocol.errors import InvalidArgumentError


def clip_by_norm(gradients: Any, max_norm: TensorLike) -> Any:
    """Scale nested gradients down together, so that their joint norm is at most `max_norm`.

    The norm and the scaling are computed in at least 32 bits.
    """
    leaves, structure = trees.flatten(gradients)
    if not leaves:
        return gradients
    wide = [widened(leaf) for leaf in leaves]
    total = ops.norm(ops.stack([ops.norm(leaf.reshape(-1)).astype(np.float64) for leaf in wide]))
    ops.check(ops.greater_equal(ops.ones_like(total) * max_norm, 0), "max_norm cannot be negative")
    factor = ops.where(total > max_norm, max_norm / total, 1)
    scaled = (leaf * cast_like(factor, leaf) for leaf in wide)
    return trees.unflatten(structure, map(cast_like, scaled, leaves))


def clip_by_value(gradients: Any, limit: TensorLike) -> Any:
    """Limit each element of nested gradients to [-limit, limit]."""
    leaves, structure = trees.flatten(gradients)
    if not isinstance(limit, Tensor) and not np.all(limit >= 0):
        raise InvalidArgumentError(f"the limit must be 0 or more, not {limit}")
    return trees.unflatten(structure, (ops.clip(leaf, -limit, limit) for leaf in leaves))
