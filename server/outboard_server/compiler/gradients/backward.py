"""Walks from targets back to sources, applying each primitive's rule."""

from collections.abc import Container, Sequence

from outboard_kernels.dtypes import FLOATS, computed_in
from outboard_protocol.errors import DtypeError, ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.gradients.absence import absent_gradient
from outboard_server.compiler.gradients.recomputing import Recomputation
from outboard_server.compiler.gradients.rules import RULES, SEVERAL_RULES, Partials
from outboard_server.compiler.primitives import Value, current_trace
from outboard_server.compiler.rewrites.attention import as_attention

# These primitives' rules work in 16 bits if the primitive did. That makes products much faster, and
# they accumulate in 32 bits anyway. The other two rules fill whole tensors in memory.
_NARROW_RULES = frozenset(
    {"matmul", "conv", "conv_input_gradient", "conv_weight_gradient", "slice", "windows"}
)


def gradients(
    targets: Sequence[Value], seeds: Sequence[Value | None], sources: Sequence[Value]
) -> list[Value]:
    """Return each source's gradient of the sum of `target * seed`, or zeros if it has none."""
    current_trace.get().note_gradient(targets, sources)
    sums = backpropagate(targets, seeds, sources)
    return [sums[x].astype(x.dtype) if x in sums else absent_gradient(x) for x in sources]


def backpropagate(
    targets: Sequence[Value], seeds: Sequence[Value | None], sources: Sequence[Value]
) -> dict[Value, Value]:
    """Return the gradient of each value between the sources and the targets that has one.

    The results are made of primitives too, so they can be differentiated again. The gradient of
    a 16-bit value is summed and passed on in 32 bits, since it may be one term of a long sum, as
    over the trips of a loop.
    """
    for value in (*targets, *sources):
        if value.dtype not in FLOATS:
            raise DtypeError(f"only floats have gradients, not {value}")
    asked = set(sources)
    path = _between(asked, targets, min((source.serial for source in sources), default=0))
    sums: dict[Value, Value] = {}
    # A primitive with several results is differentiated once, when all of their sums are complete.
    several: dict[Value, list[Value]] = {}

    def is_kept(value: Value) -> bool:
        return value.is_watched or value in asked

    def accumulate(value: Value, gradient: Value) -> None:
        gradient = _unbroadcast(gradient, value)
        if gradient.dtype != value.dtype:
            gradient = gradient.astype(computed_in(value.dtype))
        sums[value] = p.accumulating(sums[value]) + gradient if value in sums else gradient

    for target, seed in zip(targets, seeds, strict=True):
        if seed is not None and seed.shape != target.shape:
            raise ShapeError(f"the seed {seed} does not have the shape of its target {target}")
        wide = computed_in(target.dtype)
        accumulate(target, p.full(target.shape, 1 if seed is None else seed, wide))

    again = Recomputation().of
    trace = current_trace.get()
    request = trace.origin, trace.autocast
    trace.autocast = None  # Each product's gradient keeps the precision that the product had.
    pending = list(path)
    while pending:
        value = pending.pop()
        is_wanted = [operand in path for operand in value.operands]
        if not (value in sums or value in several) or not any(is_wanted):
            continue
        if value.primitive == "result":
            several.setdefault(value.operands[0], []).append(value)
            continue
        trace.yield_point()
        trace.origin = value.origin  # Errors and profiles then point at the forward line.
        start = p.next_serial()
        if value.primitive == "matmul" and (fused := as_attention(value, is_kept)) is not None:
            # The gradient takes a detour, so that it does not hold all the scores either.
            detour = _between(path, [fused], start)
            for step in detour:
                step.recomputed_in = value.recomputed_in
            sums[fused] = sums[value]
            path |= detour
            pending += detour
            continue
        if value in several:
            of_results = {again(y): sums[y] for y in several[value]}
            partials = _joint_partials(again(value), of_results, is_wanted)
        else:
            partials = _partials(again(value), sums[value])
        for operand, partial in zip(value.operands, partials, strict=False):
            if partial is not None and operand in path:
                trace.look_for_nan(partial, "its gradient")
                accumulate(operand, partial)
    trace.origin, trace.autocast = request
    return sums


def _partials(value: Value, gradient: Value) -> Partials:
    """Return what the gradient of a value contributes to that of each of its operands."""
    rule = RULES[value.primitive]
    if value.primitive in _NARROW_RULES:
        return rule(gradient.astype(value.dtype), value, *value.operands, **value.params)
    return rule(*map(p.accumulating, (gradient, value, *value.operands)), **value.params)


def _joint_partials(several: Value, sums: dict[Value, Value], is_wanted: list[bool]) -> Partials:
    """Return what the gradients of a primitive's results contribute to those of its operands."""
    results = p.results_of(several)
    totals: list[Value | None] = [None] * len(results)
    for result, gradient in sums.items():  # An earlier gradient may have picked a result again.
        total = totals[index := result.params["index"]]
        totals[index] = gradient if total is None else p.accumulating(total) + gradient
        results[index] = result
    rule = SEVERAL_RULES[several.primitive]
    return rule(totals, results, is_wanted, *several.operands, **several.params)


def _between(
    sources: Container[Value], targets: Sequence[Value], earliest: int
) -> dict[Value, None]:
    """Return the floats from a serial on that depend on a source and lead to a target, in order."""
    upstream = set(targets)
    pending = list(targets)
    yield_point = current_trace.get().yield_point
    while pending:
        yield_point()
        for operand in pending.pop().operands:
            if operand not in upstream and operand.serial >= earliest and operand.dtype in FLOATS:
                upstream.add(operand)
                pending.append(operand)
    path: dict[Value, None] = {}
    for value in sorted(upstream, key=lambda value: value.serial):
        yield_point()
        operands = () if value.primitive == "stop_gradient" else value.operands
        if value in sources or any(x in path or x in sources for x in operands):
            path[value] = None
    return path


def _unbroadcast(gradient: Value, operand: Value) -> Value:
    """Sum over the axes along which `operand` was repeated, so that no rule has to."""
    if gradient.shape == operand.shape:
        return gradient
    extents = (1,) * (gradient.ndim - operand.ndim) + operand.shape
    repeated = [axis for axis, extent in enumerate(extents) if extent == 1]
    return p.reshape(p.accumulating(gradient).sum(repeated, keepdims=True), operand.shape)
