"""Branches and loops. Their nets read and assign the names around them, and return nothing."""

from outboard_kernels.dtypes import BOOL
from outboard_protocol.errors import GraphError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.graph.module import Graph
from outboard_server.compiler.operators import staging
from outboard_server.compiler.operators.arguments import scalar
from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.primitives import Value
from outboard_server.compiler.scope import Scope


def _truth(condition: Value) -> Value:
    p.require_dtype(condition, {BOOL}, "a boolean condition")
    return scalar(condition, "the condition")


def _holds(condition: Value) -> bool:
    return bool(_truth(condition).read())


@operator("caffe2", "If")
def branch(
    condition: Value, *, then_net: Graph, else_net: Graph | None = None, scope: Scope
) -> list[Value]:
    """Runs one of two nets."""
    taken = then_net if _holds(condition) else else_net
    return [] if taken is None else scope.call(taken, [])


@operator("caffe2", "While")
def loop(*, cond_net: Graph, loop_net: Graph, scope: Scope) -> list[Value]:
    """Runs `cond_net`, whose output is the condition, and then `loop_net`, until that is false."""
    if len(cond_net.outputs) != 1:
        raise GraphError(f"needs one condition, and got {len(cond_net.outputs)}")
    trips = 0
    while _holds(*scope.call(cond_net, [])):
        # The first trip may create blobs. A gradient may name those that any trip assigns.
        may_stage = trips <= 1 and not scope.differentiates
        if may_stage and (staged := _stage(cond_net, loop_net, scope)):
            staged.repeat(*staged.state)
            break
        scope.call(loop_net, [])
        scope.settle()
        trips += 1
    return []


@staging.or_none
def _stage(cond_net: Graph, loop_net: Graph, scope: Scope) -> staging.StagedLoop:
    """Stage the trips of a loop whose condition holds now."""

    def trip(loop: p.Loop, inner: Scope) -> tuple[list[Value], list[Value]]:
        holds = loop.carry(p.constant(True, BOOL))
        inner.call(loop_net, [])
        loop.updates[holds] = _truth(*inner.call(cond_net, []))
        return [holds], []

    return staging.StagedLoop(scope, trip)
