"""Turns an uploaded graph into a `Module`, refusing all that is wrong whatever the inputs."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from outboard_kernels.dtypes import HALVES
from outboard_kernels.program import Spec
from outboard_protocol import limits, wire
from outboard_protocol.errors import Error, GraphError, LimitError, quoted, suggestion
from outboard_protocol.v1 import graph_pb2
from outboard_server.compiler.graph.digests import digest_of
from outboard_server.compiler.graph.footprint import measure_footprint
from outboard_server.compiler.graph.module import ForeignRead, Graph, Input, Module, Node
from outboard_server.compiler.graph.origins import describe_origin, locate
from outboard_server.compiler.metering import Meter
from outboard_server.compiler.operators import find_operator
from outboard_server.compiler.primitives import ForeignBlob, RandomStream

DECODING = "decoding the graph"  # A refusal for lack of memory names the work with this.

# These estimate the Python objects that a `Module` keeps for each part of its message.
_BYTES_PER_MESSAGE, _BYTES_PER_STRING, _BYTES_PER_NUMBER = 100, 100, 48
_BYTES_PER_CHARACTER = 2  # One emoji makes Python keep each character of a string in four bytes.


def decode_module(
    serialized: bytes | memoryview, constants: Sequence[np.ndarray], meter: Meter | None = None
) -> Module:
    """Check a serialized graph and return its `Module`. The meter is charged for that too."""
    meter = meter or Meter()
    footprint = measure_footprint(serialized, graph_pb2.Graph, meter)
    nbytes = (
        _BYTES_PER_MESSAGE * (footprint.messages + len(constants))
        + _BYTES_PER_STRING * footprint.strings
        + _BYTES_PER_NUMBER * footprint.numbers
        + _BYTES_PER_CHARACTER * footprint.string_bytes
    )
    meter.take(nbytes)
    try:
        message = graph_pb2.Graph.FromString(serialized)  # type: ignore[arg-type]
    except DecodeError:
        depth = limits.MAX_GRAPH_NESTING
        raise GraphError(f"the bytes are not a Graph that nests at most {depth} deep") from None
    decoder = _Decoder(list(map(_read_only, constants)), meter.yield_point)
    graph = decoder.graph(message, depth=0)

    return Module(
        handle=digest_of(serialized, constants).hex(),
        graph=graph,
        assumed_blobs={
            name: Spec(*wire.decode_spec(spec)) for name, spec in message.assumed_blobs.items()
        },
        assumed_models=dict(message.assumed_models),
        assumed_functions=dict(message.assumed_functions),
        tf32=message.tf32,
        may_change_dtypes=message.may_change_dtypes,
        find_nans=message.find_nans,
        device=message.device,
        blobs_read=tuple(decoder.blobs_read),
        foreign_blobs=decoder.foreign_blobs,
        foreign_authors=decoder.foreign_authors,
        differentiates=decoder.differentiates,
        tells_presence=decoder.tells_presence,
        nbytes=nbytes + sum(constant.nbytes for constant in constants),
    )


def _read_only(constant: np.ndarray) -> np.ndarray:
    """Return a read-only view, because all runs of a module share its constants."""
    view = constant.view()
    view.flags.writeable = False
    return view


class _Decoder:
    def __init__(self, constants: Sequence[np.ndarray], yield_point: Callable[[], None]) -> None:
        self.nodes = 0
        self.differentiates = self.tells_presence = False
        self.blobs_read: dict[str, None] = {}
        self.foreign_blobs: dict[ForeignBlob, str] = {}
        self.foreign_authors: dict[str, set[str]] = {}
        self._constants = constants
        self._yield_point = yield_point
        self._seeds: Counter[int] = Counter()
        self._assigned: set[str] = set()  # on at least one path, perhaps in a subgraph
        self._surely_assigned: set[str] = set()

    def graph(self, message: graph_pb2.Graph, depth: int) -> Graph:
        if depth > limits.MAX_GRAPH_NESTING:
            raise LimitError(f"graphs may nest only {limits.MAX_GRAPH_NESTING} deep")
        self.nodes += len(message.nodes)
        if max(self.nodes, len(message.inputs), len(message.outputs)) > limits.MAX_GRAPH_NODES:
            raise LimitError(
                f"a graph may have only {limits.MAX_GRAPH_NODES:,} operators, inputs or outputs"
            )
        inputs = tuple(Input(item.name, wire.Weakness.of_input(item)) for item in message.inputs)
        for name, _ in inputs:
            self._assign(name, depth)
        if len({name for name, _ in inputs}) < len(inputs):
            raise GraphError("two inputs of a graph have the same name")
        nodes = tuple(self._node(node, depth) for node in message.nodes)
        for name in message.outputs:
            self._read(name)
        return Graph(inputs, nodes, tuple(message.outputs))

    def _node(self, message: graph_pb2.Node, depth: int) -> Node:
        self._yield_point()
        origin = describe_origin(message.operator, message.source)
        try:
            operator = find_operator(message.domain, message.operator)
            inputs, outputs = tuple(message.inputs), tuple(message.outputs)
            operator.check_inputs(inputs)
            for name in filter(None, inputs):
                self._read(name)
            given = {  # A protobuf map has no order, and a subgraph may assign names, so sort.
                name: self._attribute(name, message.attributes[name], depth)
                for name in sorted(message.attributes)
            }
            stream = self._stream(given.pop("seed", None)) if operator.is_random else None
            attributes = operator.check_attributes(given)
            if operator.reads_foreign:
                self._read_foreign(operator.reads_foreign(**attributes))
            autocast = wire.decode_dtype(message.autocast) if message.autocast else None
            if autocast is not None and autocast not in HALVES:
                raise GraphError(f"autocast takes float16 or bfloat16, not {autocast}")
            for name in filter(None, outputs):
                self._assign(name, depth)
        except Error as error:
            raise locate(error, origin) from None
        self.differentiates |= operator.differentiates
        self.tells_presence |= operator.tells_presence or "tells_presence" in given
        return Node(operator, inputs, outputs, attributes, origin, stream, autocast)

    def _stream(self, seed: object) -> RandomStream:
        if seed is None:
            return RandomStream()
        if not isinstance(seed, int):
            raise GraphError("the seed must be an integer")
        self._seeds[seed] += 1
        return RandomStream(seed, self._seeds[seed])

    def _attribute(self, name: str, message: graph_pb2.Attribute, depth: int) -> Any:
        match kind := message.WhichOneof("value"):
            case None:
                raise GraphError(f"the attribute {quoted(name)} has no value")
            case "graph":
                return self.graph(message.graph, depth + 1)
            case "constant":
                if message.constant >= len(self._constants):
                    raise GraphError(f"constant {message.constant} was not uploaded")
                return self._constants[message.constant]
            case "integers" | "reals" | "texts":
                return tuple(getattr(message, kind).values)
        return getattr(message, kind)

    def _read(self, name: str) -> None:
        if name in self._surely_assigned:
            return
        _check_name(name)
        if name.startswith(wire.BLOB_PREFIX):
            self.blobs_read[name.removeprefix(wire.BLOB_PREFIX)] = None
        elif name not in self._assigned:
            hint = suggestion(name, self._assigned)
            raise GraphError(f"{quoted(name)} is read before anything assigns it{hint}")

    def _read_foreign(self, read: ForeignRead) -> None:
        blob = ForeignBlob(read.workspace, read.blob)
        self.foreign_blobs[blob] = read.model_version or self.foreign_blobs.get(blob, "")
        self.foreign_authors.setdefault(read.workspace, set()).update(read.authors)

    def _assign(self, name: str, depth: int) -> None:
        _check_name(name)
        self._assigned.add(name)
        if depth == 0:
            self._surely_assigned.add(name)


def _check_name(name: str) -> None:
    kind = "blob" if name.startswith(wire.BLOB_PREFIX) else "value"
    limits.check_name(name.removeprefix(wire.BLOB_PREFIX), kind)
