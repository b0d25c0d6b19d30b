"""Maps a graph over examples. It is lowered once if it can be, and otherwise once for each."""

from collections import defaultdict
from collections.abc import Sequence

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
from outboard_server.compiler.batching.forward import for_each_example
from outboard_server.compiler.graph.module import Graph
from outboard_server.compiler.operators.onnx.stepping import settle, steps
from outboard_server.compiler.operators.registry import Ints, operator
from outboard_server.compiler.primitives import Operand, Value
from outboard_server.compiler.scope import Scope, Variable

_Key = int | Variable  # an output's position, or a random stream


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

    def at_once(index: Value) -> dict[_Key, Value]:
        rows = [p.squeeze(p.gather(x, index, 0), 0) for x in mapped]
        return _example(body, index, [*rows, *shared], scope)

    try:
        stacks = for_each_example(size, at_once)
    except (InvalidArgumentError, NotFoundError):  # A fault may lie on a path that none takes.
        if strict or size == 0:
            raise
        stacks = _example_by_example(body, mapped, shared, scope)
    for stream, states in stacks.items():
        if not isinstance(stream, int) and size:
            if strict:
                raise DataDependentError("its graph draws random numbers")
            scope.assign(stream, states.max(0))  # It goes on from the example that drew most often.
    return [stacks[position] for position in range(len(body.outputs))]


def _example_by_example(
    body: Graph, mapped: Sequence[Value], shared: Sequence[Value], scope: Scope
) -> dict[_Key, Value]:
    columns: defaultdict[_Key, list[Value]] = defaultdict(list)
    for index, *rows in steps([p.iota(mapped[0].shape[0]), *mapped], scope):
        results = _example(body, index, [*rows, *shared], scope)
        settle(scope, *results.values())
        for key, y in results.items():
            (column := columns[key]).append(y)
            if y.spec != column[0].spec:
                raise ShapeError(
                    f"cannot stack the results: example 0 gives {column[0].spec}, "
                    f"and example {len(column) - 1} gives {y.spec}"
                )
    return {key: p.stack(column) for key, column in columns.items()}


def _example(
    body: Graph, index: Value, arguments: Sequence[Value], scope: Scope
) -> dict[_Key, Value]:
    """Return one example's outputs, and the last state of each stream that it has drawn from."""
    with scope.example(index) as inner:
        results: dict[_Key, Value] = dict(enumerate(map(p.strong, inner.call(body, arguments))))
    p.require_tensors(results.values(), "its outputs")
    for variable, value in inner.assigned_since(scope).items():
        if not isinstance(variable, str):
            results[variable] = value
        elif variable.startswith(wire.BLOB_PREFIX):
            blob = quoted(variable.removeprefix(wire.BLOB_PREFIX))
            raise GraphError(f"each example would assign the blob {blob}; return its value instead")
    return results
