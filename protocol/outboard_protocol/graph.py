"""Graphs as the client and the ONNX importer build them, and their encoding as in graph.proto."""

import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from outboard_protocol import limits, wire
from outboard_protocol.errors import InvalidArgumentError, LimitError
from outboard_protocol.v1 import graph_pb2

_VIEW_OPERATORS = frozenset({
    "BroadcastTo", "Diagonal", "MoveAxis", "Reshape", "Slice", "SplitEvenly", "Squeeze",
    "StopGradient", "SwapAxes", "Transpose", "Unsqueeze",
})  # fmt: skip


class Input(NamedTuple):
    name: str
    weak: wire.Weakness = wire.Weakness.NONE


class Node(NamedTuple):
    domain: str
    operator: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    attributes: Mapping[str, Any]  # An attribute whose value is None is not sent.
    source: str = ""
    autocast: np.dtype | None = None

    @property
    def subgraphs(self) -> list["Graph"]:
        return [value for value in self.attributes.values() if isinstance(value, Graph)]

    @property
    def is_view_in_numpy(self) -> bool:
        """Whether in NumPy the result would share memory with the first input. Here it does not."""
        if self.operator == "Index":
            return "tensor" not in self.attributes["key"]
        return self.operator in _VIEW_OPERATORS

    def names_read(self) -> list[str]:
        """Return its inputs, and the outer names that its subgraphs read."""
        shared = [] if self.operator == "Call" else self.subgraphs
        return [*self.inputs, *(name for graph in shared for name in graph.free_names())]


@dataclass(eq=False)
class Graph:
    inputs: list[Input] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)

    def names_assigned(self) -> set[str]:
        return {name for name, _ in self.inputs}.union(*(node.outputs for node in self.nodes))

    def free_names(self) -> list[str]:
        assigned = self.names_assigned()
        read = [name for node in self.nodes for name in node.names_read()] + self.outputs
        return [name for name in read if name not in assigned]


def walk(nodes: Iterable[Node]) -> Iterator[Node]:
    """Yield these nodes and those in their subgraphs, at any depth."""
    for node in nodes:
        yield node
        for graph in node.subgraphs:
            yield from walk(graph.nodes)


class EncodedGraph(NamedTuple):
    serialized: bytes
    constants: list[np.ndarray]


def encode(
    graph: Graph, assumed_blobs: Mapping[str, wire.HasSpec] | None = None, **options: Any
) -> EncodedGraph:
    """Serialize a graph. `options` are the other fields of the outermost Graph message."""
    assumed = {name: wire.encode_spec(spec) for name, spec in (assumed_blobs or {}).items()}
    message = graph_pb2.Graph(assumed_blobs=assumed, **options)
    constants: list[np.ndarray] = []
    _encode_graph(graph, message, constants)
    serialized = message.SerializeToString(deterministic=True)
    limits.check_graph_size(len(serialized))
    return EncodedGraph(serialized, constants)


def _encode_graph(graph: Graph, message: graph_pb2.Graph, constants: list[np.ndarray]) -> None:
    for name, weak in graph.inputs:
        message.inputs.add(name=name, weak=bool(weak), keeps_float64=weak is wire.Weakness.FLOAT64)
    message.outputs.extend(graph.outputs)
    for domain, operator, inputs, outputs, attributes, source, autocast in graph.nodes:
        node = message.nodes.add(
            domain=domain, operator=operator, inputs=inputs, outputs=outputs, source=source
        )
        if autocast is not None:
            node.autocast = wire.encode_dtype(autocast)
        for name, value in attributes.items():
            try:
                if value is not None:
                    _encode_attribute(value, node.attributes[name], constants)
            except (TypeError, ValueError) as error:
                kind = LimitError if isinstance(error, ValueError) else InvalidArgumentError
                place = f"{operator} at {source}" if source else operator
                raise kind(f"{place}: {name} cannot be {value!r:.80}") from None


def _encode_attribute(
    value: Any, message: graph_pb2.Attribute, constants: list[np.ndarray]
) -> None:
    match value:
        case Graph():
            message.graph.SetInParent()
            _encode_graph(value, message.graph, constants)
        case np.ndarray():
            message.constant = len(constants)
            constants.append(value)
        case np.dtype():
            message.integer = wire.encode_dtype(value)
        case str():
            message.text = value
        case numbers.Integral() | np.bool_():
            message.integer = int(value)
        case numbers.Real():
            message.real = float(value)
        case _:
            _encode_list(list(value), message)


def _encode_list(values: list[Any], message: graph_pb2.Attribute) -> None:
    if all(isinstance(value, numbers.Integral) for value in values):
        message.integers.SetInParent()
        message.integers.values.extend(map(int, values))
    elif all(isinstance(value, str) for value in values):
        message.texts.values.extend(values)
    else:
        message.reals.values.extend(values)


def decode(encoded: EncodedGraph) -> Graph:
    """Undo `encode`, dropping the other fields of the outermost Graph message."""
    return _decode_graph(graph_pb2.Graph.FromString(encoded.serialized), encoded.constants)


def _decode_graph(message: graph_pb2.Graph, constants: Sequence[np.ndarray]) -> Graph:
    nodes = [
        Node(
            node.domain,
            node.operator,
            list(node.inputs),
            list(node.outputs),
            {name: _decode_attribute(value, constants) for name, value in node.attributes.items()},
            node.source,
            wire.decode_dtype(node.autocast) if node.autocast else None,
        )
        for node in message.nodes
    ]
    inputs = [Input(item.name, wire.Weakness.of_input(item)) for item in message.inputs]
    return Graph(inputs, nodes, list(message.outputs))


def _decode_attribute(message: graph_pb2.Attribute, constants: Sequence[np.ndarray]) -> Any:
    kind = message.WhichOneof("value")
    value = getattr(message, kind or "")
    if kind == "graph":
        return _decode_graph(value, constants)
    if kind == "constant":
        return constants[value]
    return tuple(value.values) if kind in ("integers", "reals", "texts") else value
