"""Calls of whole graphs, such as a model's or a saved function's."""

from outboard_server import primitives as p
from outboard_server.compiler.scope import Scope
from outboard_server.graph.model import Graph
from outboard_server.operators.registry import operator
from outboard_server.primitives import Operand, Value


@operator("outboard", "Call")
def call(*arguments: Operand, body: Graph, scope: Scope) -> list[Value]:
    """The outputs of a graph that sees none of the caller's names but the blobs."""
    return scope.call_privately(body, [p.as_value(argument) for argument in arguments])
