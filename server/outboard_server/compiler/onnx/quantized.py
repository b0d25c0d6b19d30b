"""Gives a quantised model straight-through gradients.

Each integer tensor that stems from floats gets a twin, which holds the same numbers as floats in a
run that differentiates. Whatever turns integers back into floats reads the twin. The integers stay
for all other readers, and the compiler drops them if there is none.
"""

import sys
from collections.abc import Iterator

from onnx import TensorProto

from outboard_protocol import wire
from outboard_protocol.graph import Graph, Node

_QUANTIZERS = {"QuantizeLinear", "DynamicQuantizeLinear"}
INTEGER_PRODUCTS = {"MatMulInteger", "ConvInteger"}
_DEQUANTIZERS = {"DequantizeLinear", "MatMulIntegerToFloat", "QAttention"}
# These operators take quantised data at these positions, and their other inputs describe it.
_DATA = {
    **dict.fromkeys(["QLinearMatMul", "QLinearConv", "QLinearAdd", "QLinearMul", "QGemm"], (0, 3)),
    **dict.fromkeys(["MatMulIntegerToFloat", "QAttention"], (0, 1)),
    "QLinearWhere": (1, 4),
    "QLinearConcat": range(2, sys.maxsize, 3),
}
_Y_SCALE = 7  # Without this input, QGemm gives floats.
# These operators pick or move elements, and so do the same to floats as to integers.
_SELECTIONS = {
    "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile",
    "Slice", "Split", "Concat", "Gather", "GatherElements", "GatherND", "Pad", "DepthToSpace",
    "SpaceToDepth", "MaxPool", "GlobalMaxPool", "Relu", "Clip", "Max", "Min", "NhwcMaxPool",
}  # fmt: skip
# These do the same to both only if the integers are too wide to wrap around.
_ARITHMETIC = {"Add", "Sub", "Mul"}
_SYMMETRIC = {"Concat", "Max", "Min", *_ARITHMETIC, *INTEGER_PRODUCTS}
_FLOATS = (TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE)
_WIDE_INTEGERS = (TensorProto.INT32, TensorProto.INT64)


def pass_gradients_through(graph: Graph) -> None:
    _Twins().add_to(graph)


class _Twins:
    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._wide: set[str] = set()

    def add_to(self, graph: Graph) -> None:
        graph.nodes = [result for node in graph.nodes for result in self._rewritten(node)]

    def _rewritten(self, node: Node) -> Iterator[Node]:
        for subgraph in node.subgraphs:
            self.add_to(subgraph)
        operator = node.operator.partition("@")[0]
        inputs = self._twin_inputs(node, operator)
        on_twins = node._replace(inputs=inputs)
        straight = on_twins._replace(attributes={**node.attributes, "straight_through": True})
        is_wide = not self._wide.isdisjoint(node.inputs)

        if operator in _QUANTIZERS and node.outputs:
            yield from (node, self._twin(straight, 1))
        elif inputs == list(node.inputs) or not node.outputs:
            yield node
        elif operator in _DEQUANTIZERS or (operator == "QGemm" and len(inputs) <= _Y_SCALE):
            yield straight
        elif operator == "Cast" and node.attributes.get("to") in _FLOATS:
            yield on_twins
        elif operator == "Cast" and node.attributes.get("to") in _WIDE_INTEGERS:
            exact = on_twins._replace(attributes={"to": TensorProto.DOUBLE})
            yield from (node, self._twin(exact, 1, is_wide=True))
        elif operator in INTEGER_PRODUCTS or operator.startswith(("QLinear", "QGemm")):
            yield from (node, self._twin(straight, 1, is_wide=operator in INTEGER_PRODUCTS))
        elif operator in _SELECTIONS or _is_nearest(node) or (operator in _ARITHMETIC and is_wide):
            count = len(node.outputs) if operator == "Split" else 1
            yield from (node, self._twin(on_twins, count, is_wide))
        else:
            yield node

    def _twin_inputs(self, node: Node, operator: str) -> list[str]:
        """Return the inputs with twins for the data. Zero points and indices stay integers."""
        data = _DATA.get(operator, (0,))
        return [
            self._names.get(name, name) if position in data or operator in _SYMMETRIC else name
            for position, name in enumerate(node.inputs)
        ]

    def _twin(self, node: Node, count: int, is_wide: bool = False) -> Node:
        """Return a copy of the node that computes twins of its first `count` outputs."""
        originals = node.outputs[:count]
        for name in filter(None, originals):
            self._names[name] = f"{wire.UNNAMED_PREFIX}twin{len(self._names)}"
            if is_wide:
                self._wide.add(name)
        return node._replace(outputs=[self._names.get(name, "") for name in originals])


def _is_nearest(node: Node) -> bool:
    is_resize = node.operator.partition("@")[0] in ("Resize", "Upsample")
    return is_resize and node.attributes.get("mode", "nearest") == "nearest"
