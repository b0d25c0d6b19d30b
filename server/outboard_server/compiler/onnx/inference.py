"""The static types of a model's values. Only some of onnx's function bodies need them."""

import contextlib
from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import onnx
from onnx.defs import OpSchema

from outboard_protocol.graph import Graph, Node
from outboard_server.compiler.graph.footprint import measure_footprint
from outboard_server.compiler.metering import Meter
from outboard_server.compiler.onnx.opsets import REFUSALS
from outboard_server.compiler.onnx.tensors import is_external


class Application(NamedTuple):
    """A translated node, with what onnx needs to infer the types of its outputs."""

    schema: OpSchema
    opsets: Mapping[str, int]
    attributes: Sequence[onnx.AttributeProto]
    node: Node


class Types:
    """Records operators as they are translated, and infers types only when one is asked for."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._types: dict[str, onnx.TypeProto] = {}
        self._constants: dict[str, onnx.TensorProto] = {}
        self._pending: deque[Application] = deque()

    def declare(self, name: str, kind: onnx.TypeProto) -> None:
        if kind.tensor_type.elem_type:
            self._types.setdefault(name, kind)

    def declare_constant(self, name: str, tensor: onnx.TensorProto) -> None:
        self._types[name] = onnx.helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
        if not is_external(tensor):
            self._constants[name] = tensor

    def note(self, application: Application) -> None:
        self._pending.append(application)

    def __getitem__(self, name: str) -> onnx.TypeProto:
        """Return a value's type, which is empty if it cannot be inferred."""
        while name and not self._is_settled(name) and self._pending:
            self._meter.yield_point()
            self._infer(self._pending.popleft())
        return self._types.get(name, onnx.TypeProto())

    def _is_settled(self, name: str) -> bool:
        return name in self._types and self._types[name].tensor_type.HasField("shape")

    def _infer(self, application: Application) -> None:
        schema, opsets, attributes, node = application
        if bodies := [value for value in node.attributes.values() if isinstance(value, Graph)]:
            self._pass_on_dtypes(bodies[0], node)
        inputs = set(filter(None, node.inputs))
        if bodies or not inputs <= self._types.keys():
            return
        renamed = onnx.NodeProto(
            op_type=schema.name, input=node.inputs, output=node.outputs, attribute=attributes
        )
        # If the node is malformed, its operator will say so when it runs.
        with contextlib.suppress(*REFUSALS):
            inferred = onnx.shape_inference.infer_node_outputs(
                schema,
                renamed,
                {name: self._types[name] for name in inputs},
                {name: self._constants[name] for name in inputs if name in self._constants},
                opset_imports=[onnx.helper.make_opsetid(*opset) for opset in opsets.items()],
            )
            for kind in inferred.values():
                measure_footprint(kind.SerializeToString(), onnx.TypeProto, self._meter)
            self._types |= {n: kind for n, kind in inferred.items() if not self._is_settled(n)}

    def _pass_on_dtypes(self, body: Graph, node: Node) -> None:
        """Declare that an If's, Loop's or Scan's outputs have the dtypes of its body's last."""
        for outer, inner in zip(reversed(node.outputs), reversed(body.outputs), strict=False):
            if inner in self._types:
                dtype = self._types[inner].tensor_type.elem_type
                self.declare(outer, onnx.helper.make_tensor_type_proto(dtype, None))
