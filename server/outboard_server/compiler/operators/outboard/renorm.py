"""Limiting the norms of slices."""

import math

import numpy as np

from outboard_server.compiler import primitives as p
from outboard_server.compiler.operators.arguments import scalar
from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.primitives import Operand, Value


@operator("outboard", "Renorm")
def renorm(x: Operand, order: Operand, max_norm: Operand, *, axis: int) -> Value:
    """Scales each slice along `axis` whose norm of this order exceeds `max_norm` down to it."""
    x = p.floating(p.strong(x))
    wide = p.widened(x)
    axis = p.axis_of(x, axis)
    others = [other for other in range(x.ndim) if other != axis]
    order = scalar(p.as_value(order), "p").astype(wide.dtype)
    order = p.guard(order, order > 0, "p must be above 0, not {}")
    limit = scalar(p.as_value(max_norm), "max_norm").astype(wide.dtype)
    limit = p.guard(limit, limit >= 0, "max_norm must be 0 or more, not {}")

    # In units of its largest element, a slice cannot overflow. The unit cancels in the result.
    peak = p.stop_gradient(abs(wide).max(others, keepdims=True))
    unit = wide / p.where(peak > 0, peak, 1)
    total, root = _unit_norm(abs(unit), order, others)
    is_scaled = peak * total**root > limit
    factor = p.where(is_scaled, limit, 0) * total**-root
    return p.where(is_scaled, unit * factor, wide).astype(x.dtype)


def _unit_norm(sizes: Value, order: Value, axes: list[int]) -> tuple[Value, Value]:
    """Return the norm of elements in [0, 1] as `total ** root`, or 1 where all are 0."""
    is_finite = order < math.inf
    order = p.where(is_finite, order, 1)
    counts = sizes >= float(np.finfo(sizes.dtype).tiny)  # Smaller ones overflow the slope.
    powers = p.where(counts, p.where(counts, sizes, 1) ** order, 0)
    total = p.where(is_finite, powers.sum(axes, keepdims=True), sizes.max(axes, keepdims=True))
    return p.where(total > 0, total, 1), 1 / order
