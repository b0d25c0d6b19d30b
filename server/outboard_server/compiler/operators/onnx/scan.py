"""Loops over the rows of tensors."""

from collections.abc import Sequence

from outboard_kernels.dtypes import INT64
from outboard_protocol.errors import GraphError, InvalidArgumentError, ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.graph.module import Graph
from outboard_server.compiler.operators import staging
from outboard_server.compiler.operators.arguments import read_int, require_shape
from outboard_server.compiler.operators.onnx.stepping import (
    MAX_STEPS,
    directed,
    nothing_collected,
    settle,
    steps,
)
from outboard_server.compiler.operators.registry import Ints, operator
from outboard_server.compiler.primitives import Value
from outboard_server.compiler.scope import Scope


@operator("onnx", "Scan")
def scan(
    *inputs: Value,
    body: Graph,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
    if_no_trip: Graph | None = None,
    scope: Scope,
) -> list[Value]:
    """Repeats a body from (*carried, *rows) to (*carried, *collected), for the last inputs' rows.

    Returns the last carried values, and then each collected one, stacked over the trips.
    `if_no_trip` is as in Loop.
    """
    kept = _carried_count(inputs, num_scan_inputs, body)
    reading = _layouts(num_scan_inputs, scan_input_axes, scan_input_directions, "input")
    writing = _layouts(len(body.outputs) - kept, scan_output_axes, scan_output_directions, "output")
    scanned = [
        directed(p.moveaxis(x, axis, 0), backwards)
        for x, (axis, backwards) in zip(inputs[kept:], reading, strict=True)
    ]
    _require_equal_lengths(scanned, "scanned")

    length, initial = scanned[0].shape[0], inputs[:kept]
    if 0 < length <= MAX_STEPS and (staged := _stage(body, initial, scanned, scope)):
        results = staged.scan(length)
    else:
        results = _trip_by_trip(body, initial, scanned, if_no_trip, scope)
    return results[:kept] + [
        p.moveaxis(directed(stack, backwards), 0, axis)
        for stack, (axis, backwards) in zip(results[kept:], writing, strict=True)
    ]


@staging.or_none
def _stage(
    body: Graph, initial: Sequence[Value], scanned: Sequence[Value], scope: Scope
) -> staging.StagedLoop:
    def trip(loop: p.Loop, inner: Scope) -> tuple[list[Value], list[Value]]:
        state = staging.carry(loop, initial)
        outputs = inner.call(body, [*state, *map(loop.row_of, scanned)])
        return state, staging.update(loop, state, outputs)

    return staging.StagedLoop(scope, trip)


def _trip_by_trip(
    body: Graph,
    initial: Sequence[Value],
    scanned: Sequence[Value],
    if_no_trip: Graph | None,
    scope: Scope,
) -> list[Value]:
    carried, kept = list(initial), len(initial)
    columns: list[list[Value]] = [[] for _ in body.outputs[kept:]]
    for rows in steps(scanned, scope):
        results = [p.strong(result) for result in scope.call(body, [*carried, *rows])]
        settle(scope, *results)
        carried = results[:kept]
        for column, collected in zip(columns, results[kept:], strict=True):
            column.append(collected)
    if all(columns):
        return carried + list(map(p.stack, columns))
    rows = [p.full(x.shape[1:], 0, x.dtype) for x in scanned]
    return carried + nothing_collected(len(columns), body, [*carried, *rows], if_no_trip, scope)


@operator("onnx", "Scan@8")
def scan_batches(
    sequence_lens: Value | None = None,
    *inputs: Value,
    body: Graph,
    num_scan_inputs: int,
    directions: Ints = (),
    scope: Scope,
) -> list[Value]:
    """A Scan for each example along axis 0, over its first `sequence_lens` rows along axis 1."""
    kept = _carried_count(inputs, num_scan_inputs, body)
    _require_equal_lengths(inputs, "batch")
    batch = inputs[0].shape[:1]
    if batch == (0,):
        raise ShapeError(f"the batch {inputs[0]} is empty, which gives no shape to the results")
    longest = inputs[-1].shape[p.axis_of(inputs[-1], 1)]
    lengths = p.full(batch, longest, INT64) if sequence_lens is None else sequence_lens
    require_shape(lengths, batch, "sequence_lens")

    examples = []
    for length, *example in steps([lengths, *inputs], scope):
        # The results are padded, so their shapes are the same for any length.
        trips = longest if scope.is_describing else read_int(length, "sequence_lens")
        if not 0 <= trips <= longest:
            raise InvalidArgumentError(f"a sequence length of {trips} is not in [0, {longest}]")
        results = scan(
            *example[:kept],
            *(p.slice_along(x, 0, 0, trips) for x in example[kept:]),
            body=body,
            num_scan_inputs=num_scan_inputs,
            scan_input_directions=directions,
            scope=scope,
        )
        padded = [
            p.pad(y, [(0, longest - trips), *[(0, 0)] * (y.ndim - 1)]) for y in results[kept:]
        ]
        examples.append(results[:kept] + padded)
    return [p.stack(column) for column in zip(*examples, strict=True)]


def _carried_count(inputs: Sequence[Value], scanned: int, body: Graph) -> int:
    if not 1 <= scanned <= len(inputs):
        raise GraphError(f"num_scan_inputs must be from 1 to {len(inputs)}, not {scanned}")
    if len(body.outputs) < len(inputs) - scanned:
        raise GraphError(f"the body must give {len(inputs) - scanned} carried values")
    return len(inputs) - scanned


def _layouts(count: int, axes: Ints, directions: Ints, kind: str) -> list[tuple[int, bool]]:
    """Return for each tensor the axis that is scanned, and whether it is scanned backwards."""
    if not {len(axes), len(directions)} <= {0, count} or not set(directions) <= {0, 1}:
        raise GraphError(f"needs an axis and a direction, 0 or 1, for each of {count} {kind}(s)")
    zeros = (0,) * count
    return list(zip(axes or zeros, map(bool, directions or zeros), strict=True))


def _require_equal_lengths(tensors: Sequence[Value], kind: str) -> None:
    for x in tensors:
        if not x.ndim or x.shape[:1] != tensors[0].shape[:1]:
            raise ShapeError(f"{tensors[0]} and {x} must have {kind} axes of equal extent")
