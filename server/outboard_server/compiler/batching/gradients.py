"""Where batching meets gradients: Jacobians, and the batching rule of a custom gradient."""

import itertools
from collections.abc import Sequence
from typing import Any

from outboard_kernels.dtypes import INT64
from outboard_kernels.program import Spec
from outboard_server.compiler import primitives as p
from outboard_server.compiler.batching.batch import Batch
from outboard_server.compiler.batching.forward import rebuild
from outboard_server.compiler.batching.rules import RULES
from outboard_server.compiler.gradients.backward import gradients
from outboard_server.compiler.gradients.custom import emit_custom_gradient
from outboard_server.compiler.primitives import Body, Value


def jacobians(targets: Sequence[Value], sources: Sequence[Value]) -> list[Value]:
    """Return the Jacobian of each target with respect to each source, target by target.

    Each element of a target is an example, whose seed is 1 there alone. One walk serves them all.
    """
    start, checks = p.next_serial(), p.current_trace.get().checks
    index, earlier = p.stand_in(Spec(INT64, (1,))), checks.passed
    bounds = [0, *itertools.accumulate(y.size for y in targets)]
    seeds = [
        p.equal(p.iota(y.size) + first, index).reshape(*y.shape).astype(y.dtype)
        for y, first in zip(targets, bounds, strict=False)
    ]
    rows = gradients(targets, seeds, sources)
    passed, checks.passed = checks.passed, earlier
    if bounds[-1] == 0:
        return [p.full((*y.shape, *x.shape), 0, x.dtype) for y in targets for x in sources]
    batch = Batch(bounds[-1], index)
    rebuild(batch, p.made_since(start, [*rows, passed]))
    checks.passed = batch[passed].min()
    return [
        p.slice_along(batch.stacked(row), 0, first, stop).reshape(*y.shape, *row.shape)
        for y, (first, stop) in zip(targets, itertools.pairwise(bounds), strict=True)
        for row in rows
    ]


def _custom_gradient(
    batch: Batch, y: Value, *operands: Value, body: Body, results: Sequence[Spec], **_: Any
) -> list[Value]:
    """A body need not be linear, so even a shared argument gets each example's gradient apart."""
    count, stop = len(results), len(results) + len(body.outputs)
    stacks = list(map(batch.stacked, operands[:stop]))
    inputs = [p.stand_in(x.spec) for x in 2 * stacks[:count]]
    inner = Batch(batch.size)
    inner.values |= zip(body.inputs, [*inputs, *(batch[x] for x in operands[stop:])], strict=True)
    rebuild(inner, body.steps)
    given = list(map(inner.stacked, body.outputs))
    return emit_custom_gradient(stacks, inputs, given)


RULES["custom_gradient"] = _custom_gradient
