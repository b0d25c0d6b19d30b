"""Turns a module for one call into a module for a batch of calls."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from outboard_kernels.dtypes import BOOL
from outboard_protocol import wire
from outboard_server.compiler import primitives as p
from outboard_server.compiler.graph.module import Graph, Input, Module, Node
from outboard_server.compiler.operators import find_operator
from outboard_server.compiler.primitives import Value
from outboard_server.compiler.scope import Scope

_ORIGIN = "a batch of calls"


def mapped(module: Module, size: int) -> Module:
    """Return a module whose inputs and outputs have the calls on a new first axis.

    It has one more output, which says for each call whether its other outputs are valid.
    """
    graph = module.graph
    inputs = _names("input", len(graph.inputs))
    outputs = _names("output", len(graph.outputs) + 1)

    def graph_of(node: Node) -> Graph:
        return Graph(tuple(map(Input, inputs)), (node,), outputs)

    body = graph_of(Node(_OneCall(), inputs, outputs, {"body": graph}, _ORIGIN))
    attributes = {"body": body, "in_axes": (0,) * len(inputs), "strict": True}
    vmap = Node(find_operator("outboard", "Vmap"), inputs, outputs, attributes, _ORIGIN)
    # With a handle for each size, each gets a plan for fixed shapes, which is one CUDA graph.
    return replace(module, handle=f"{module.handle}/batch/{size}", graph=graph_of(vmap))


def _names(kind: str, count: int) -> tuple[str, ...]:
    return tuple(f"{wire.UNNAMED_PREFIX}batch {kind} {number}" for number in range(count))


class _OneCall:
    """Lowers a call's graph so that a failed guard marks the call, and does not end the run.

    Such a guard yields 0, as it does on a GPU. Those within a loop's body stay as they are.
    """

    aliases = differentiates = False

    def lower(
        self, inputs: Sequence[Value | None], attributes: Mapping[str, Any], **supplied: Any
    ) -> list[Value]:
        scope: Scope = supplied["scope"]
        graph: Graph = attributes["body"]
        arguments = [p.copy(cast(Value, x)) for x in inputs]
        for argument, (_, weak) in zip(arguments, graph.inputs, strict=True):
            argument.weak = weak
        start = p.next_serial()
        results = [*map(p.strong, scope.call_privately(graph, arguments)), scope.checks.passed]
        unguarded: dict[Value, Value] = {}
        is_valid = p.constant(True, BOOL)
        for step in p.made_since(start, results):
            operands = [unguarded.get(x, x) for x in step.operands]
            if step.primitive == "guard" and step.size:
                x, holds = operands
                unguarded[step] = p.emit("where", (holds, x, p.constant(0, x.dtype)), x.spec)
                is_valid &= holds.min()
            elif not unguarded.keys().isdisjoint(step.operands):
                unguarded[step] = p.reapplied(step, operands)
        *outputs, scope.checks.passed = (unguarded.get(y, y) for y in results)
        return [*outputs, is_valid]
