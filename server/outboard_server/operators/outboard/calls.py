"""Operators that steer a run: calls of whole graphs, and checks."""

from outboard.errors import GraphError
from outboard_kernels.dtypes import UINT64
from outboard_server import primitives as p
from outboard_server.compiler.scope import Scope
from outboard_server.graph.model import Graph
from outboard_server.operators.registry import operator
from outboard_server.primitives import Operand, Value


@operator("outboard", "Call")
def call(*arguments: Operand, body: Graph, takes_draw: bool = False, scope: Scope) -> list[Value]:
    """The outputs of a graph that sees none of the caller's names but the blobs.

    With `takes_draw`, the last input is not the graph's: it is a draw, from which all of the
    graph's random numbers derive.
    """
    values = [p.as_value(argument) for argument in arguments]
    if not takes_draw:
        return scope.call_privately(body, values)
    if not values or values[-1].spec != (UINT64, (4,)):
        raise GraphError("the last input must be a draw")
    with scope.drawing_from(values.pop()):
        return scope.call_privately(body, values)


@operator("outboard", "Check")
def check(condition: Value, *, message: str, scope: Scope) -> list[Value]:
    """Fails the run, with this message, unless every element of the condition is true."""
    scope.checks.require(condition, message)
    return []
