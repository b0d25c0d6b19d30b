"""Where batching meets gradients: Jacobians, and the batching rule of a custom gradient."""

import itertools
from collections.abc import Sequence
from typing import Any

from outboard_kernels.program import Spec
from outboard_server.compiler import primitives as p
from outboard_server.compiler.batching.batch import Batch, per_example
from outboard_server.compiler.batching.forward import for_each_example, rebuild
from outboard_server.compiler.batching.rules import RULES
from outboard_server.compiler.gradients.backward import gradients
from outboard_server.compiler.gradients.custom import emit_custom_gradient
from outboard_server.compiler.primitives import Body, Value


def jacobians(targets: Sequence[Value], sources: Sequence[Value]) -> list[Value]:
    """Return the Jacobian of each target with respect to each source, target by target.

    Each element of a target is an example, whose seed is 1 there alone. One walk serves them all.
    """
    bounds = [0, *itertools.accumulate(y.size for y in targets)]

    def row(index: Value) -> dict[int, Value]:
        seeds = [
            p.equal(p.iota(y.size) + first, index).reshape(*y.shape).astype(y.dtype)
            for y, first in zip(targets, bounds, strict=False)
        ]
        return dict(enumerate(gradients(targets, seeds, sources)))

    stacks = for_each_example(bounds[-1], row).values()
    return [
        p.slice_along(stack, 0, first, stop).reshape(*y.shape, *stack.shape[1:])
        for y, (first, stop) in zip(targets, itertools.pairwise(bounds), strict=True)
        for stack in stacks
    ]


def _custom_gradient(
    batch: Batch, y: Value, *operands: Value, body: Body, results: Sequence[Spec], **_: Any
) -> list[Value]:
    """A body need not be linear, so even a shared argument gets each example's gradient apart."""
    count, stop = len(results), len(results) + len(body.outputs)
    stacks = list(map(batch.stacked, operands[:stop]))
    inputs = [p.stand_in(x.spec) for x in 2 * stacks[:count]]
    inner = Batch(batch.size, active=batch.active)
    inner.values |= zip(body.inputs, [*inputs, *(batch[x] for x in operands[stop:])], strict=True)
    if batch.active is not None:  # An idle example's seeds are zeros, which the body may not allow.
        inner.replace_idle(body.inputs, batch.active)
    rebuild(inner, body.steps)
    given = list(map(inner.stacked, body.outputs))
    if batch.active is not None:
        given = [per_example(batch.active, gradient, 0) for gradient in given]
    return emit_custom_gradient(stacks, inputs, given)


RULES["custom_gradient"] = _custom_gradient
