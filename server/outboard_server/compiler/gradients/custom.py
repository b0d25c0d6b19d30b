"""The primitive "custom_gradient", whose gradient rule is a body that the user has written.

Its operands are a function's outputs, those of its arguments that get a gradient, and the values
that the body captures. Its results equal the outputs, and replace it before any kernel could see
it. The body takes the results' gradients, the results and the captured values, and gives the
arguments' gradients.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from outboard_server.compiler import primitives as p
from outboard_server.compiler.gradients.rules import SEVERAL_RULES, Partials
from outboard_server.compiler.primitives import Body, Value


def with_custom_gradient(
    outputs: Sequence[Value],
    arguments: Collection[Value],
    seeds: Sequence[Value],
    gradients: Mapping[Value, Value],
) -> list[Value]:
    """Return the outputs, whose arguments get these gradients in place of their usual ones.

    The gradients are computed from the seeds, which stand in for those of the outputs.
    """
    # The body gets the results in place of the outputs, so higher orders use the same rule.
    inputs = [*seeds, *(p.stand_in(y.spec) if y in arguments else y for y in outputs)]
    operands = [*_detached(outputs, arguments), *gradients]
    return emit_custom_gradient(operands, inputs, list(gradients.values()))


def emit_custom_gradient(
    operands: Sequence[Value], inputs: Sequence[Value], gradients: Sequence[Value]
) -> list[Value]:
    """Apply the primitive, with a body of all that the gradients have made from its inputs."""
    steps = _dependents(inputs, gradients, inputs[0].serial)
    body, captured = Body.cut_out(inputs, steps, gradients)
    specs = [y.spec for y in operands[: len(operands) - len(gradients)]]
    return p.emit_several("custom_gradient", (*operands, *captured), specs, body=body)


def _detached(outputs: Sequence[Value], arguments: Collection[Value]) -> list[Value]:
    """Return the outputs as computed from arguments that no gradient reaches.

    Whatever else they use, such as a weight, thus keeps its usual gradient. So do the original
    values, which the body may capture. A program merges the copies with those again.
    """
    copies = {x: p.stop_gradient(x) for x in arguments}
    earliest = min((x.serial for x in arguments), default=p.next_serial())
    for value in _dependents(arguments, outputs, earliest):
        copies[value] = copy = p.reapplied(value, [copies.get(x, x) for x in value.operands])
        copy.known, copy.place = value.known, value.place
    return [copies.get(y, y) for y in outputs]


def _dependents(inputs: Collection[Value], results: Sequence[Value], earliest: int) -> list[Value]:
    """Return in order the values from a serial on that use an input and lead to a result."""
    behind, pending = set[Value](), list(results)
    while pending:
        p.current_trace.get().yield_point()
        if (value := pending.pop()).serial >= earliest and value not in behind:
            behind.add(value)
            pending += value.operands
    reached = dict.fromkeys(inputs)
    count = len(reached)
    for value in sorted(behind, key=lambda value: value.serial):
        if any(operand in reached for operand in value.operands):
            reached[value] = None
    return list(reached)[count:]


def _rule(
    gradients: Sequence[Value | None],
    results: Sequence[Value],
    is_wanted: Sequence[bool],
    /,
    *operands: Value,
    body: Body,
    **_: Any,
) -> Partials:
    pairs = zip(gradients, results, strict=True)
    seeds = [p.zeros_like(y) if g is None else g.astype(y.dtype) for g, y in pairs]
    captured = operands[len(results) + len(body.outputs) :]
    return [*gradients, *body(*seeds, *results, *captured)]


SEVERAL_RULES["custom_gradient"] = _rule
