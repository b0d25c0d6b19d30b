"""Operators that steer a run: calls of whole graphs, and checks."""

import contextlib
from collections.abc import Iterator

from outboard_kernels.dtypes import UINT64
from outboard_protocol.errors import GraphError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.gradients.recomputing import distinct_view, mark_recomputed
from outboard_server.compiler.graph.module import Graph
from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.primitives import Operand, Value
from outboard_server.compiler.scope import Scope


@operator("outboard", "Call")
def call(
    *arguments: Operand,
    body: Graph,
    takes_draw: bool = False,
    training: bool | None = None,
    aliases: bool = False,
    scope: Scope,
) -> list[Value]:
    """The outputs of a graph that sees none of the caller's names but the blobs.

    With `takes_draw`, the last input is not the graph's: it is a draw, from which all of the
    graph's random numbers derive. `training` overrides the flags of its dropout and batch norm.
    With `aliases`, it gets the inputs themselves, so a gradient in it may lead from one to another.
    """
    values = [p.as_value(argument) for argument in arguments]
    if takes_draw and (not values or values[-1].spec != (UINT64, (4,))):
        raise GraphError("the last input must be a draw")
    draws = scope.drawing_from(values.pop()) if takes_draw else contextlib.nullcontext()
    with draws, _in_mode(scope, training):
        return scope.call_privately(body, values, aliases)


@contextlib.contextmanager
def _in_mode(scope: Scope, training: bool | None) -> Iterator[None]:
    outer = scope.training
    scope.training = outer if training is None else training
    yield
    scope.training = outer


@operator("outboard", "Recompute", aliases=True)
def recompute(*, body: Graph, scope: Scope) -> list[Value]:
    """The outputs of a graph, whose other values a gradient computes again rather than keeps."""
    start = p.next_serial()
    outputs = scope.call(body, [])
    mark_recomputed(start, outputs)
    return outputs


@operator("outboard", "Distinct")
def distinct(x: Value) -> Value:
    """The same tensor. Work on it is done anew, and is not merged with equal work on `x`."""
    return distinct_view(x)


@operator("outboard", "Check")
def check(condition: Value, *, message: str, scope: Scope) -> list[Value]:
    """Fails the run, with this message, unless every element of the condition is true."""
    scope.checks.require(condition, message)
    return []
