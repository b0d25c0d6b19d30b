"""Translates ONNX's graphs into ours, expanding functions and giving each value its own name."""

import itertools
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import AttributeProto
from onnx.defs import OpSchema

from outboard_protocol import limits, wire
from outboard_protocol.errors import GraphError, LimitError, quoted
from outboard_protocol.graph import Graph, Input, Node
from outboard_server.compiler.metering import Meter
from outboard_server.compiler.onnx import opsets
from outboard_server.compiler.onnx.attributes import BYTES_PER_CHARACTER, bind, check_dtypes, count
from outboard_server.compiler.onnx.gradient_notes import GradientNotes
from outboard_server.compiler.onnx.inference import Application, Types
from outboard_server.compiler.onnx.modes import frozen_layers
from outboard_server.compiler.onnx.ordering import in_running_order

_MAX_DEPTH = 64  # how deep functions and subgraphs may nest
_MAX_LABEL_LENGTH = 200
# These estimate Python's objects, and the message and bytes that the translated graph is encoded
# in.
_BYTES_PER_NODE, _BYTES_PER_NAME, _BYTES_PER_TENSOR = 400, 120, 2000


class StoredTensor(NamedTuple):
    """An initializer, or the value of a Constant node."""

    name: str  # its name in the file
    tensor: onnx.TensorProto
    is_initializer: bool


class Translation(NamedTuple):
    graph: Graph  # This reads the stored values, and does not yet assign them.
    stored: dict[str, StoredTensor]
    nodes: list[Node]  # These include subgraphs' nodes. Tensor attributes are still TensorProtos.

    def tensor_attributes(self) -> list[tuple[Node, str, onnx.TensorProto]]:
        return [
            (node, name, value)
            for node in self.nodes
            for name, value in node.attributes.items()
            if isinstance(value, onnx.TensorProto)
        ]

    def tensors(self) -> list[onnx.TensorProto]:
        """Return every tensor whose data the graph needs."""
        attributes = [value for _, _, value in self.tensor_attributes()]
        return attributes + [item.tensor for item in self.stored.values()]


@dataclass(frozen=True)
class _Frame:
    """The opsets, names and attributes that are in force at one place in the model."""

    opsets: Mapping[str, int]
    names: ChainMap[str, str] = field(default_factory=ChainMap)  # from the file's to ours
    nodes: list[Node] = field(default_factory=list)
    attributes: Mapping[str, AttributeProto] = field(default_factory=dict)  # the function call's
    caller: str = ""  # the node that calls this function
    depth: int = 0


def translate(model: onnx.ModelProto, notes: GradientNotes, meter: Meter) -> Translation:
    translator = _Translator(model, notes, meter)
    graph = translator.graph(model.graph, _Frame(opsets.versions_of(model.opset_import)))
    for position in notes.detached_outputs:
        graph.outputs[position] = translator.detached(graph.outputs[position], "", graph.nodes)
    if translator.unsupported:
        listed = ", ".join(sorted(translator.unsupported))
        raise GraphError(f"the model has operators that are not supported: {listed}")
    return Translation(graph, translator.stored, translator.nodes)


class _Translator:
    def __init__(self, model: onnx.ModelProto, notes: GradientNotes, meter: Meter) -> None:
        self.stored: dict[str, StoredTensor] = {}
        self.nodes: list[Node] = []
        self.unsupported: set[str] = set()
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self._notes = notes
        self._meter = meter
        self._frozen = frozen_layers(model.graph)
        self._types = Types(meter)
        self._taken: set[str] = set()
        self._visits = itertools.count()

    def graph(self, graph: onnx.GraphProto, outer: _Frame) -> Graph:
        if graph.sparse_initializer:
            self.unsupported.add("sparse initializers")
        frame = replace(outer, names=outer.names.new_child(), nodes=[], depth=outer.depth + 1)
        self._assign([sparse.values.name for sparse in graph.sparse_initializer], frame)
        for tensor in graph.initializer:
            self._store(StoredTensor(tensor.name, tensor, is_initializer=True), frame)
        fed = [value.name for value in graph.input if value.name not in frame.names.maps[0]]
        inputs = self._assign(fed, frame)
        self._translate_all(graph.node, [*graph.input, *graph.value_info, *graph.output], frame)
        outputs = self._read([value.name for value in graph.output], "an output", frame)
        return Graph([Input(name) for name in inputs], frame.nodes, outputs)

    def detached(self, name: str, source: str, nodes: list[Node]) -> str:
        """Append a node that copies a value without its gradient, and return the copy's name."""
        self._meter.take(_BYTES_PER_NODE + BYTES_PER_CHARACTER * len(source))
        node = Node("outboard", "StopGradient", [name], [self._fresh_name()], {}, source)
        nodes.append(node)
        self.nodes.append(node)
        identity = onnx.defs.get_schema("Identity")
        self._types.note(Application(identity, {"": identity.since_version}, [], node))
        return node.outputs[0]

    def _translate_all(
        self,
        nodes: Sequence[onnx.NodeProto],
        declarations: Iterable[onnx.ValueInfoProto],
        frame: _Frame,
    ) -> None:
        if frame.depth > _MAX_DEPTH:
            raise GraphError(f"the model's functions are recursive, or nest over {_MAX_DEPTH} deep")
        declared = {value.name: value.type for value in declarations}

        def declare(names: Iterable[str]) -> None:
            for name in filter(declared.__contains__, filter(None, names)):
                self._types.declare(frame.names[name], declared[name])

        declare(frame.names.maps[0])
        for node in in_running_order(nodes):
            self._translate(node, frame)
            declare(node.output)

    def _translate(self, node: onnx.NodeProto, frame: _Frame) -> None:
        if next(self._visits) >= limits.MAX_GRAPH_NODES:
            raise LimitError(f"a model may have only {limits.MAX_GRAPH_NODES:,} operators")
        source = frame.caller or _label(node.name or next(iter(node.output), ""))
        self._meter.yield_point()
        count(node, frame.attributes, self._meter)
        inputs = self._read(node.input, f"{node.op_type} at {source}", frame)
        noted = "" if frame.caller else next(iter(node.output), "")  # Functions have no notes.
        cut = self._notes.detached_inputs.get(noted, ())
        inputs = [
            self.detached(name, source, frame.nodes) if position in cut else name
            for position, name in enumerate(inputs)
        ]
        attributes = bind(node, frame.attributes)
        domain = opsets.domain_of(node.domain)
        version = frame.opsets.get(domain, 0)
        schema = opsets.find_schema(domain, node.op_type, version)
        ours = opsets.find_ours(domain, node.op_type, version)

        if function := self._functions.get((node.domain, node.op_type, node.overload)):
            defaults = {attribute.name: attribute for attribute in function.attribute_proto}
            self._expand(function, node, inputs, defaults | attributes, source, frame)
        elif ours == "Constant" and _is_plain_constant(node) and not frame.caller:
            self._store(
                StoredTensor(node.output[0], node.attribute[0].t, is_initializer=False), frame
            )
        elif ours:
            check_dtypes(attributes, f"{node.op_type} at {source}")
            values = self._attributes(attributes, source, frame)
            translated = Node(opsets.OUR_DOMAINS[domain], ours, inputs, node.output, values, source)
            if embedding := self._notes.embeddings.get(noted):
                translated = Node("outboard", "Embedding", inputs, node.output, embedding, source)
            elif ours in ("Loop", "Scan") and "body" in attributes:
                values["if_no_trip"] = self._empty_stacks(node, attributes)
            elif ours == "Concat":
                values["skips_empty"] = True
            added = self._add(translated, frame)
            if noted and noted in self._frozen:
                frame.nodes[-1] = self._always_in_inference(added)
            if schema:
                self._types.note(Application(schema, frame.opsets, [*attributes.values()], added))
        elif schema and (body := self._body(schema, version, node, inputs, attributes)):
            self._expand(body, node, inputs, _defaults(schema) | attributes, source, frame)
        else:
            self.unsupported.add(_describe_unsupported(domain, node.op_type, version, schema))
            for attribute in attributes.values():
                if attribute.HasField("g"):  # A subgraph may have more unsupported operators.
                    self.graph(attribute.g, frame)
            self._assign(node.output, frame)

    def _add(self, node: Node, frame: _Frame) -> Node:
        """Append a node whose outputs still have the file's names, and return it with ours."""
        self._meter.take(_BYTES_PER_NODE + BYTES_PER_CHARACTER * len(node.source))
        outputs = self._assign(node.outputs, frame)
        node = node._replace(inputs=_trimmed(node.inputs), outputs=_trimmed(outputs))
        frame.nodes.append(node)
        self.nodes.append(node)
        return node

    def _always_in_inference(self, node: Node) -> Node:
        """Wrap a node in a Call that stays in inference, whatever mode the model is called in."""
        inputs = [name and self._fresh_name() for name in node.inputs]
        outputs = [self._fresh_name() for _ in node.outputs]
        inner = node._replace(inputs=inputs, outputs=outputs)
        body = Graph([Input(name) for name in inputs if name], [inner], outputs)
        attributes: dict[str, Any] = {"body": body, "training": False}
        operands = list(filter(None, node.inputs))
        return Node("outboard", "Call", operands, node.outputs, attributes, node.source)

    def _empty_stacks(
        self, node: onnx.NodeProto, attributes: Mapping[str, AttributeProto]
    ) -> Graph | None:
        """Return a graph of what a Loop or Scan collects in no trip, if the types are declared."""
        if node.op_type == "Loop":  # A Loop's body returns a condition first.
            carried = max(2, len(node.input)) - 1
        else:
            carried = len(node.input) - attributes.get("num_scan_inputs", AttributeProto()).i
        rows = [value.type.tensor_type for value in attributes["body"].g.output[carried:]]
        if not rows or not all(row.elem_type for row in rows):
            return None
        nodes = []
        for row in rows:
            self._meter.take(_BYTES_PER_TENSOR + _BYTES_PER_NAME * len(row.shape.dim))
            # As in ONNX Runtime, an extent that is not declared is 0.
            extents = [0, *(max(0, axis.dim_value) for axis in row.shape.dim)]
            empty = onnx.TensorProto(data_type=row.elem_type, dims=extents)
            nodes.append(Node("onnx", "Constant", [], [self._fresh_name()], {"value": empty}))
        self.nodes += nodes
        return Graph([], nodes, [node.outputs[0] for node in nodes])

    def _body(
        self,
        schema: OpSchema,
        version: int,
        node: onnx.NodeProto,
        inputs: Sequence[str],
        attributes: Mapping[str, AttributeProto],
    ) -> onnx.FunctionProto | None:
        if schema.has_function:  # type: ignore[attr-defined]
            return opsets.fixed_body(schema, version)
        if not schema.has_context_dependent_function:  # type: ignore[attr-defined]
            return None
        bound = onnx.NodeProto(
            op_type=node.op_type,
            input=node.input,
            output=node.output,
            attribute=attributes.values(),
        )
        return opsets.body_for(schema, version, bound, [self._types[name] for name in inputs])

    def _expand(
        self,
        function: onnx.FunctionProto,
        call: onnx.NodeProto,
        inputs: Sequence[str],
        attributes: Mapping[str, AttributeProto],
        source: str,
        outer: _Frame,
    ) -> None:
        place = outer.caller or f"{source} ({_label(call.op_type)})"
        if len(_trimmed(inputs)) > len(function.input):
            raise GraphError(f"{place}: takes {len(function.input)} inputs, not {len(inputs)}")
        arguments = dict.fromkeys(function.input, "") | dict(
            zip(function.input, inputs, strict=False)
        )
        self._meter.take(_BYTES_PER_NAME * (len(outer.opsets) + len(function.opset_import)))
        versions = {**outer.opsets, **opsets.versions_of(function.opset_import)}
        inner = _Frame(
            versions, ChainMap(arguments), outer.nodes, attributes, place, outer.depth + 1
        )
        self._translate_all(function.node, function.value_info, inner)
        for name, result in itertools.zip_longest(call.output, function.output):
            if name and not inner.names.get(result):
                raise GraphError(f"{place}: gives nothing for {quoted(name)}")
            if name:
                outer.names[name] = inner.names[result]

    def _attributes(
        self, attributes: Mapping[str, AttributeProto], source: str, frame: _Frame
    ) -> dict[str, Any]:
        return {name: self._attribute(value, source, frame) for name, value in attributes.items()}

    def _attribute(self, attribute: AttributeProto, source: str, frame: _Frame) -> Any:
        match attribute.type:
            case AttributeProto.FLOAT if attribute.name == "seed":  # Our seeds are integers.
                seed = attribute.f
                return int(seed) if seed.is_integer() else int(np.float32(seed).view(np.int32))
            case AttributeProto.INT:
                return attribute.i
            case AttributeProto.INTS:
                return list(attribute.ints)
            case AttributeProto.FLOAT:
                return attribute.f
            case AttributeProto.FLOATS:
                return list(attribute.floats)
            case AttributeProto.STRING:
                return attribute.s.decode(errors="replace")
            case AttributeProto.STRINGS:
                return [text.decode(errors="replace") for text in attribute.strings]
            case AttributeProto.TENSOR:
                return attribute.t
            case AttributeProto.GRAPH:
                return self.graph(attribute.g, frame)
        kind = AttributeProto.AttributeType.Name(attribute.type).lower()
        raise GraphError(f"{source}: {quoted(attribute.name)} is of the unsupported kind {kind}")

    def _store(self, stored: StoredTensor, frame: _Frame) -> None:
        self._meter.yield_point()
        self._meter.take(_BYTES_PER_TENSOR + _BYTES_PER_NAME * len(stored.tensor.dims))
        (name,) = self._assign([stored.name], frame)
        if name:
            self.stored[name] = stored
            self._types.declare_constant(name, stored.tensor)

    def _assign(self, names: Iterable[str], frame: _Frame) -> list[str]:
        """Return a unique name for each of the file's, since our subgraphs share outer names.

        The file's own name is kept where it can be, since error messages show it.
        """
        ours = []
        for name in names:
            if name in frame.names.maps[0]:
                raise GraphError(f"the model defines {quoted(name)} twice")
            is_reserved = name.startswith((wire.BLOB_PREFIX, wire.UNNAMED_PREFIX))
            is_usable = not (is_reserved or name in self._taken or len(name) > _MAX_LABEL_LENGTH)
            ours.append(name if is_usable else f"{wire.UNNAMED_PREFIX}{len(self._taken)}")
            self._meter.take(_BYTES_PER_NAME + BYTES_PER_CHARACTER * len(name))
            if name:
                self._taken.add(ours[-1])
                frame.names[name] = ours[-1]
        return ours

    def _fresh_name(self) -> str:
        """Return a name for a value that the file does not have."""
        self._taken.add(name := f"{wire.UNNAMED_PREFIX}{len(self._taken)}")
        return name

    def _read(self, names: Sequence[str], reader: str, frame: _Frame) -> list[str]:
        for name in filter(None, names):
            if name not in frame.names:
                raise GraphError(f"{reader} needs {quoted(name)}, which the model does not define")
        ours = [name and frame.names[name] for name in names]
        self._meter.take(_BYTES_PER_NAME * len(ours) + BYTES_PER_CHARACTER * sum(map(len, ours)))
        return ours


def _defaults(schema: OpSchema) -> dict[str, AttributeProto]:
    defaults = {name: attribute.default_value for name, attribute in schema.attributes.items()}
    return {name: default for name, default in defaults.items() if default.type}


def _describe_unsupported(domain: str, operator: str, version: int, schema: OpSchema | None) -> str:
    name = _label(f"{domain}.{operator}" if domain else operator)
    if not domain and version < opsets.OLDEST:
        return f"{name} (at opset {version})"
    if schema and schema.has_context_dependent_function:  # type: ignore[attr-defined]
        return f"{name} (with these attributes, or with inputs of unknown type)"
    return name


def _is_plain_constant(node: onnx.NodeProto) -> bool:
    return len(node.output) == len(node.attribute) == 1 and node.attribute[0].HasField("t")


def _trimmed(names: Sequence[str]) -> list[str]:
    """Drop the omitted optional names from the end of a list."""
    return list(itertools.dropwhile(lambda name: not name, reversed(names)))[::-1]


def _label(name: str) -> str:
    return name if name.isprintable() and len(name) <= _MAX_LABEL_LENGTH else quoted(name)
