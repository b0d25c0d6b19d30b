"""Branches and loops. They run as they are lowered, so gradients follow the path taken."""

from outboard.errors import GraphError, ShapeError
from outboard_kernels.dtypes import BOOL, INT64
from outboard_server import primitives as p
from outboard_server.compiler.scope import Scope
from outboard_server.graph.model import Graph
from outboard_server.operators.arguments import read_int, scalar
from outboard_server.operators.registry import operator
from outboard_server.primitives import Value


def _holds(condition: Value) -> bool:
    return bool(scalar(condition, "the condition").read())


@operator("onnx", "If")
def branch(
    condition: Value, *, then_branch: Graph, else_branch: Graph, scope: Scope
) -> list[Value]:
    """The outputs of one branch. Only that branch runs."""
    return scope.call(then_branch if _holds(condition) else else_branch, [])


@operator("onnx", "Loop")
def loop(
    max_trips: Value | None = None,
    condition: Value | None = None,
    *initial: Value,
    body: Graph,
    scope: Scope,
) -> list[Value]:
    """Repeats a body from (trip, condition, *carried) to (condition, *carried, *collected).

    Gives the last carried values, and then each collected one, stacked over the trips.
    """
    if len(body.outputs) <= len(initial):
        raise GraphError(f"the body must give a condition and {len(initial)} carried values")
    limit = None if max_trips is None else read_int(max_trips, "the number of trips")
    going_on = p.constant(True, BOOL) if condition is None else condition
    trip, carried = p.constant(0, INT64), list(initial)
    trips = 0
    columns: list[list[Value]] = [[] for _ in body.outputs[1 + len(initial) :]]
    while (limit is None or trips < limit) and (condition is None or _holds(going_on)):
        going_on, *results = map(p.strong, scope.call(body, [trip, going_on, *carried]))
        trip, trips, carried = trip + 1, trips + 1, results[: len(initial)]
        scope.settle(trip, going_on, *results)
        for column, collected in zip(columns, results[len(initial) :], strict=True):
            column.append(p.expand_dims(collected, 0))
    if columns and not trips:
        raise ShapeError("a loop that makes no trip gives no shape to what it collects")
    return carried + [p.concatenate(column, 0) for column in columns]
