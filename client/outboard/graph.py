"""Graphs as the client builds them, and their encoding. See protos/outboard/v1/graph.proto."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from outboard import limits, wire
from outboard.errors import InvalidArgumentError, LimitError
from outboard.v1 import graph_pb2


class Input(NamedTuple):
    name: str
    weak: bool = False


class Node(NamedTuple):
    domain: str
    operator: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    attributes: Mapping[str, Any]  # None leaves one out
    source: str = ""


@dataclass
class Graph:
    inputs: list[Input] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)


class EncodedGraph(NamedTuple):
    serialized: bytes
    constants: list[np.ndarray]


def encode(
    graph: Graph, assumed_blobs: Mapping[str, wire.HasSpec] | None = None, **options: bool
) -> EncodedGraph:
    """`options` are the outermost Graph message's flags."""
    assumed = {name: wire.encode_spec(spec) for name, spec in (assumed_blobs or {}).items()}
    message = graph_pb2.Graph(assumed_blobs=assumed, **options)  # type: ignore[arg-type]
    constants: list[np.ndarray] = []
    _encode_graph(graph, message, constants)
    serialized = message.SerializeToString(deterministic=True)
    limits.check_graph_size(len(serialized))
    return EncodedGraph(serialized, constants)


def _encode_graph(graph: Graph, message: graph_pb2.Graph, constants: list[np.ndarray]) -> None:
    for name, weak in graph.inputs:
        message.inputs.add(name=name, weak=weak)
    message.outputs.extend(graph.outputs)
    for domain, operator, inputs, outputs, attributes, source in graph.nodes:
        node = message.nodes.add(
            domain=domain, operator=operator, inputs=inputs, outputs=outputs, source=source
        )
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
