"""Branches and loops.

A loop's body is lowered once if it can be, with the branches in it. Any other branch or trip runs
as it is lowered. Either way, gradients follow the path taken.
"""

from collections.abc import Sequence

from outboard_kernels.dtypes import BOOL, FLOATS, INT64
from outboard_protocol.errors import DataDependentError, GraphError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.graph.module import Graph
from outboard_server.compiler.operators import staging
from outboard_server.compiler.operators.arguments import read_int, scalar
from outboard_server.compiler.operators.onnx.counting import folded_count, read_count, solved_count
from outboard_server.compiler.operators.onnx.stepping import nothing_collected
from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.primitives import Value
from outboard_server.compiler.scope import Scope


def _holds(condition: Value) -> bool:
    return bool(scalar(condition, "the condition").read())


def _unknown(values: Sequence[Value]) -> list[Value]:
    return [p.stand_in(value.spec) for value in values]


def _either(these: Sequence[Value], those: Sequence[Value]) -> list[Value]:
    """Return stand-ins for results that may come from two paths, in a run that only describes."""
    first, second = ([p.strong(value) for value in path] for path in (these, those))
    if [value.spec for value in first] != [value.spec for value in second]:
        raise DataDependentError("its results' shapes or dtypes depend on the path that it takes")
    return _unknown(first)


@operator("onnx", "If")
def branch(
    condition: Value, *, then_branch: Graph, else_branch: Graph, scope: Scope
) -> list[Value]:
    """The outputs of one branch. Only that branch runs."""
    condition = scalar(condition, "the condition")
    if scope.is_describing and condition.known is None:
        return _either(scope.call(then_branch, []), scope.call(else_branch, []))
    if condition.known is None and not condition.follows_extents and not scope.can_read(condition):
        return staging.branch(scope, condition, then_branch, else_branch)
    taken = then_branch if _holds(condition) else else_branch
    return [p.strong(output) for output in scope.call(taken, [])]


@operator("onnx", "Loop")
def loop(
    max_trips: Value | None = None,
    condition: Value | None = None,
    *initial: Value,
    body: Graph,
    if_no_trip: Graph | None = None,
    scope: Scope,
) -> list[Value]:
    """Repeats a body from (trip, condition, *carried) to (condition, *carried, *collected).

    Returns the last carried values, and then each collected one, stacked over the trips. After no
    trip those are empty; if only a trip could tell their shapes, the graph `if_no_trip` gives them.
    """
    if len(body.outputs) <= len(initial):
        raise GraphError(f"the body must give a condition and {len(initial)} carried values")
    limit = None if max_trips is None else read_int(max_trips, "the number of trips")
    going_on = p.constant(True, BOOL) if condition is None else condition
    trip, carried = p.constant(0, INT64), list(initial)
    if scope.is_describing:
        return _either(carried, scope.call(body, _unknown([trip, going_on, *carried]))[1:])
    if limit is None or limit > 0:
        staged = _stage(body, condition, [trip, going_on, *carried], scope)
        if staged is not None:
            return _emit(staged, limit, scope)[3:]
    trips = 0
    columns: list[list[Value]] = [[] for _ in body.outputs[1 + len(initial) :]]
    while (limit is None or trips < limit) and (condition is None or _holds(going_on)):
        going_on, *results = map(p.strong, scope.call(body, [trip, going_on, *carried]))
        trip, trips, carried = trip + 1, trips + 1, results[: len(initial)]
        scope.settle(trip, going_on, *results)
        for column, collected in zip(columns, results[len(initial) :], strict=True):
            column.append(p.expand_dims(collected, 0))
    if columns and not trips:
        arguments = [*_unknown([trip, going_on]), *carried]
        return carried + nothing_collected(len(columns), body, arguments, if_no_trip, scope)
    return carried + [p.concatenate(column, 0) for column in columns]


@staging.or_none
def _stage(
    body: Graph, condition: Value | None, inputs: Sequence[Value], scope: Scope
) -> staging.StagedLoop:
    """Stage a loop whose state is whether its condition holds, and then the body's inputs."""

    def trip(loop: p.Loop, inner: Scope) -> tuple[list[Value], list[Value]]:
        holds = loop.carry(_truth(condition))
        number, going_on, *carried = state = staging.carry(loop, inputs)
        # A trip is made only if the condition holds, and many bodies just pass that on.
        seen = going_on if condition is None else p.full(going_on.shape, 1, going_on.dtype)
        goes_on, *outputs = inner.call(body, [number, seen, *carried])
        loop.updates |= {
            holds: _truth(None if condition is None else goes_on),
            number: number + 1,
            going_on: goes_on if condition is None else going_on,
        }
        return [holds, *state], staging.update(loop, carried, outputs)

    return staging.StagedLoop(scope, trip)


def _emit(staged: staging.StagedLoop, limit: int | None, scope: Scope) -> list[Value]:
    """Emit a loop with a count if that is known or needed, and otherwise with its condition."""
    loop, (holds, number, *_) = staged.loop, staged.state
    if limit is not None:
        if all(x.known is not None and x.known for x in (loop.initial[holds], loop.updates[holds])):
            return staged.scan(limit)
        loop.updates[holds] &= loop.updates[number] < limit
    trips = folded_count(loop, holds, scope.meter)
    has_gradient = scope.differentiates and any(x.dtype in FLOATS for x in staged.carried)
    if trips is None and (staged.rows or has_gradient):
        trips = solved_count(loop, holds)
        if trips is None and (staged.rows or not scope.is_backward):
            trips = read_count(loop, holds)
    return staged.repeat(holds) if trips is None else staged.scan(trips)


def _truth(condition: Value | None) -> Value:
    if condition is None:
        return p.constant(True, BOOL)
    return scalar(condition, "the condition").astype(BOOL)
