"""Walks from targets back to sources, applying each primitive's rule."""

from collections.abc import Sequence

from outboard.errors import DtypeError, ShapeError
from outboard_kernels.dtypes import FLOATS
from outboard_server import primitives as p
from outboard_server.gradients.rules import RULES
from outboard_server.primitives import Value, current_trace


def gradients(
    targets: Sequence[Value], seeds: Sequence[Value | None], sources: Sequence[Value]
) -> list[Value]:
    """For each source, the gradient of the sum of `target * seed`; zeros if no path leads there.

    The results are made of primitives too, so they can be differentiated again.
    """
    for value in (*targets, *sources):
        if value.dtype not in FLOATS:
            raise DtypeError(f"only floats have gradients, not {value}")
    path = _between(sources, targets)
    sums: dict[Value, Value] = {}

    def accumulate(value: Value, gradient: Value) -> None:
        gradient = _unbroadcast(gradient, value).astype(value.dtype)
        sums[value] = sums[value] + gradient if value in sums else gradient

    for target, seed in zip(targets, seeds, strict=True):
        if seed is not None and seed.shape != target.shape:
            raise ShapeError(f"the seed {seed} does not have the shape of its target {target}")
        accumulate(target, p.full(target.shape, 1 if seed is None else seed, target.dtype))

    trace = current_trace.get()
    request = trace.origin, trace.autocast
    trace.autocast = None  # each product's gradient has the precision that the product had
    for value in reversed(path):
        if value not in sums or not any(operand in path for operand in value.operands):
            continue
        trace.checkpoint()
        trace.origin = value.origin  # so that errors and profiles point at the forward line
        rule = RULES[value.primitive]
        partials = rule(sums[value], value, *value.operands, **value.params)
        for operand, partial in zip(value.operands, partials, strict=False):
            if partial is not None and operand in path:
                trace.look_for_nan(partial, "its gradient")
                accumulate(operand, partial)
    trace.origin, trace.autocast = request
    return [sums[source] if source in sums else p.zeros_like(source) for source in sources]


def _between(sources: Sequence[Value], targets: Sequence[Value]) -> dict[Value, None]:
    """The floats that depend on a source and that a target depends on, earliest first."""
    earliest = min((source.serial for source in sources), default=0)
    upstream = set(targets)
    pending = list(targets)
    while pending:
        for operand in pending.pop().operands:
            if operand not in upstream and operand.serial >= earliest and operand.dtype in FLOATS:
                upstream.add(operand)
                pending.append(operand)
    wanted = set(sources)
    path: dict[Value, None] = {}
    for value in sorted(upstream, key=lambda value: value.serial):
        if value in wanted or any(operand in path for operand in value.operands):
            path[value] = None
    return path


def _unbroadcast(gradient: Value, operand: Value) -> Value:
    """Sum over the axes along which `operand` was repeated, so that no rule has to."""
    if gradient.shape == operand.shape:
        return gradient
    extents = (1,) * (gradient.ndim - operand.ndim) + operand.shape
    repeated = [axis for axis, extent in enumerate(extents) if extent == 1]
    return p.reshape(gradient.sum(repeated, keepdims=True), operand.shape)
