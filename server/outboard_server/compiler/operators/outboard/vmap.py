"""Maps a graph over examples. It is lowered once if it can be, and otherwise once for each."""

import contextlib
from collections.abc import Sequence

from outboard_kernels.dtypes import INT64
from outboard_kernels.program import Spec
from outboard_protocol import wire
from outboard_protocol.errors import (
    DataDependentError,
    GraphError,
    InvalidArgumentError,
    NotFoundError,
    ShapeError,
    quoted,
)
from outboard_server.compiler import primitives as p
from outboard_server.compiler.batching.batch import Batch
from outboard_server.compiler.batching.forward import rebuild
from outboard_server.compiler.graph.module import Graph
from outboard_server.compiler.operators.onnx.stepping import settle, steps
from outboard_server.compiler.operators.registry import Ints, operator
from outboard_server.compiler.primitives import Operand, Value
from outboard_server.compiler.scope import Scope, Variable

# The examples' outputs, and the last state of each random stream that they have drawn from.
_Outcome = tuple[list[Value], dict[Variable, Value]]


@operator("outboard", "Vmap")
def vmap(
    *inputs: Operand, body: Graph, in_axes: Ints, strict: bool = False, scope: Scope
) -> list[Value]:
    """A graph's outputs for each example, stacked along a new first axis.

    `in_axes` has the axis of the examples for each of the first inputs. Any further inputs have
    none, and all examples get them whole. The graph sees the names around it and the blobs. It may
    assign no blob, and the names that it assigns are its own. With `strict`, a graph is refused if
    it draws random numbers, or has to be lowered example by example.
    """
    if not 0 < len(in_axes) <= len(inputs):
        raise GraphError(f"needs from 1 to {len(inputs)} in_axes, not {len(in_axes)}")
    pairs = zip(inputs, in_axes, strict=False)
    mapped = [p.moveaxis(p.strong(x), axis, 0) for x, axis in pairs]
    shared = [p.as_value(x) for x in inputs[len(mapped) :]]
    size = mapped[0].shape[0]
    for x in mapped:
        if x.shape[0] != size:
            raise ShapeError(f"the mapped axes have different lengths: {size} and {x.shape[0]}")

    outcome = None
    # A fault in the graph may lie on a path that no example takes.
    faults = () if strict or size == 0 else (InvalidArgumentError, NotFoundError)
    with contextlib.suppress(*faults):
        outcome = _all_at_once(body, mapped, shared, scope)
    outputs, streams = outcome or _example_by_example(body, mapped, shared, scope)
    if strict and streams:
        raise DataDependentError("its graph draws random numbers")
    for stream, states in streams.items():
        scope.assign(stream, states.max(0))  # It goes on from where the furthest example has got.
    return outputs


def _all_at_once(
    body: Graph, mapped: Sequence[Value], shared: Sequence[Value], scope: Scope
) -> _Outcome:
    """Lower the graph for an example whose number is a stand-in, and batch what that makes."""
    start, size, checks = p.next_serial(), mapped[0].shape[0], scope.checks
    index = p.stand_in(Spec(INT64, (1,)))
    rows = [p.squeeze(p.gather(x, index, 0), 0) for x in mapped]
    earlier = checks.passed
    try:
        outputs, streams = _example(body, index, [*rows, *shared], scope)
        passed = checks.passed
    finally:
        checks.passed = earlier
    if size == 0:
        return [p.full((0, *y.shape), 0, y.dtype) for y in outputs], {}
    batch = Batch(size, index)
    rebuild(batch, p.made_since(start, [*outputs, *streams.values(), passed]))
    outcome = list(map(batch.stacked, outputs)), {k: batch.stacked(x) for k, x in streams.items()}
    checks.passed = batch[passed].min()
    return outcome


def _example_by_example(
    body: Graph, mapped: Sequence[Value], shared: Sequence[Value], scope: Scope
) -> _Outcome:
    examples: list[_Outcome] = []
    for index, *rows in steps([p.iota(mapped[0].shape[0]), *mapped], scope):
        outputs, streams = _example(body, index, [*rows, *shared], scope)
        settle(scope, *outputs, *streams.values())
        examples.append((outputs, streams))
        for first, y in zip(examples[0][0], outputs, strict=True):
            if y.spec != first.spec:
                raise ShapeError(
                    f"cannot stack the results: example 0 gives {first.spec}, "
                    f"and example {len(examples) - 1} gives {y.spec}"
                )
    columns = zip(*(outputs for outputs, _ in examples), strict=True)
    states: dict[Variable, list[Value]] = {}
    for _, streams in examples:
        for stream, state in streams.items():
            states.setdefault(stream, []).append(state)
    return list(map(p.stack, columns)), {k: p.stack(column) for k, column in states.items()}


def _example(body: Graph, index: Value, arguments: Sequence[Value], scope: Scope) -> _Outcome:
    with scope.example(index) as inner:
        outputs = list(map(p.strong, inner.call(body, arguments)))
    p.require_tensors(outputs, "its outputs")
    assigned = inner.assigned_since(scope)
    for name in assigned:
        if isinstance(name, str) and name.startswith(wire.BLOB_PREFIX):
            blob = quoted(name.removeprefix(wire.BLOB_PREFIX))
            raise GraphError(f"each example would assign the blob {blob}; return its value instead")
    return outputs, {k: x for k, x in assigned.items() if not isinstance(k, str)}
