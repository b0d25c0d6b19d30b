"""The batching rule of a loop, which is one loop over all examples.

If the condition is mapped, trips are made while it holds for any example. The others are idle: they
keep their state, and the body gets an active example's inputs in place of theirs. So it computes
nothing that no example asks for, which might fail a guard, never end, or put NaN into a gradient.
"""

from collections.abc import Sequence
from typing import Any

from outboard_kernels.dtypes import BOOL
from outboard_server.compiler import primitives as p
from outboard_server.compiler.batching.batch import Batch, per_example
from outboard_server.compiler.batching.forward import rebuild
from outboard_server.compiler.batching.rules import RULES
from outboard_server.compiler.primitives import Body, Value


def _loop(
    batch: Batch,
    y: Value,
    *operands: Value,
    body: Body,
    carried: int,
    scanned: int,
    length: int | None,
    conditional: bool,
    **_: Any,
) -> list[Value]:
    mapped = _mapped_inputs(body, [x in batch for x in operands], carried, conditional)
    pairs = zip(operands, body.inputs, strict=True)
    given = [batch.stacked(x) if part in mapped else batch[x] for x, part in pairs]
    initial, sequences = given[:carried], given[carried : carried + scanned]
    enters = initial[0].max() if conditional else p.constant(True, BOOL)
    loop = p.Loop()
    is_branch = conditional and length is not None
    with loop.trip():
        state = initial if is_branch else list(map(loop.carry, initial))
        rows = [
            loop.row_of(p.moveaxis(x, 0, 1) if part in mapped else x)
            for x, part in zip(sequences, body.inputs[carried:], strict=False)
        ]
        inputs = [*state, *rows, *given[carried + scanned :]]
        outputs = _trip(batch, body, inputs, state, conditional)
    if is_branch:
        last = loop.when(enters, outputs[1:], initial[1:], initial[1:])
        return [p.constant(False, BOOL), *last]
    loop.updates |= zip(state, outputs, strict=False)
    if length is None:
        goes_on = loop.carry(enters)
        loop.updates[goes_on] = outputs[0].max()
        return loop.repeat(goes_on, state)
    results = loop.scan(length, state, outputs[carried:])
    return results[:carried] + [
        p.moveaxis(stack, 1, 0) if stack.ndim > row.ndim + 1 else stack
        for stack, row in zip(results[carried:], body.outputs[carried:], strict=True)
    ]


def _mapped_inputs(
    body: Body, is_given_mapped: Sequence[bool], carried: int, conditional: bool
) -> set[Value]:
    """Return the inputs of a body that may differ between examples, on any trip."""
    state = body.inputs[:carried]
    mapped = {x for x, is_mapped in zip(body.inputs, is_given_mapped, strict=True) if is_mapped}
    while True:
        reached = set(mapped)
        for step in body.steps:
            if not reached.isdisjoint(step.operands):
                reached.add(step)
        diverges = conditional and state[0] in mapped
        parts = {x for x, y in zip(state, body.outputs, strict=False) if diverges or y in reached}
        if parts <= mapped:
            return mapped
        mapped |= parts


def _trip(
    outer: Batch, body: Body, inputs: Sequence[Value], state: Sequence[Value], conditional: bool
) -> list[Value]:
    """Return the next state, with the shapes that it had, and then the rows to stack."""
    batch = Batch(outer.size, active=outer.active)
    batch.values |= zip(body.inputs, inputs, strict=True)
    going = inputs[0] if conditional and body.inputs[0] in batch else None
    if going is not None:
        batch.active = going if outer.active is None else going & outer.active
        batch.replace_idle(body.inputs, going)
    rebuild(batch, body.steps)
    outputs = [batch[y] for y in body.outputs]
    for k, old in enumerate(state):
        new = p.broadcast_to(outputs[k], old.shape)
        outputs[k] = new if going is None else per_example(going, new, old)
    return outputs


RULES["loop"] = _loop
