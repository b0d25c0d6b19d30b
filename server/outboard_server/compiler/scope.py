"""Lowering: follows a graph's nodes, and turns names that can be reassigned into values."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from outboard import wire
from outboard.errors import (
    BlobNotFoundError,
    DtypeError,
    Error,
    GraphError,
    LimitError,
    StaleGraphError,
    quoted,
    suggestion,
)
from outboard_kernels.backend import Buffer
from outboard_kernels.dtypes import FLOAT64
from outboard_kernels.program import Spec
from outboard_server import primitives as p
from outboard_server.compiler.stretches import Cutter
from outboard_server.graph.model import Function, Graph, Node
from outboard_server.graph.origins import locate
from outboard_server.primitives import Place, Value

# A gradient needs every trip of a loop, and each operator applied takes host memory.
MAX_DIFFERENTIATED_OPERATORS = 1_000_000


def missing_blob(name: str, known: Mapping[str, object]) -> BlobNotFoundError:
    return BlobNotFoundError(f"there is no blob {quoted(name)}{suggestion(name, list(known))}")


class Scope:
    """The names of one run, and what each holds now."""

    def __init__(
        self,
        function: Function,
        blobs: Mapping[str, Buffer],
        cutter: Cutter,
        checkpoint: Callable[[], None],
    ) -> None:
        self.origin = ""
        self._function = function
        self._blobs = blobs
        self._cutter = cutter
        self._checkpoint = checkpoint
        self._values: dict[str, Value] = {}
        self._assigned_blobs: dict[str, None] = {}
        self._applied = 0

    def lower(self, feeds: Sequence[Spec]) -> tuple[list[Value], dict[str, Value]]:
        """The function's outputs, and the last value of each blob that it assigns."""
        graph = self._function.graph
        token = p.current_trace.set(self)
        try:
            self._bind(graph, self._feeds(feeds))
            last_readers = self._last_readers()
            for position, node in enumerate(graph.nodes):
                self._apply(node)
                for name in last_readers.get(position, ()):
                    self._values.pop(name, None)
            outputs = [p.strong(self[name]) for name in graph.outputs]
            return outputs, {name[1:]: self[name] for name in self._assigned_blobs}
        finally:
            p.current_trace.reset(token)

    def call(self, graph: Graph, arguments: Sequence[Value]) -> list[Value]:
        """Lower a subgraph in place."""
        self._bind(graph, arguments)
        for node in graph.nodes:
            self._apply(node)
        return [self[name] for name in graph.outputs]

    def read(self, value: Value) -> np.ndarray:
        return self._cutter.read(value, self._values.values())

    def settle(self, *values: Value) -> None:
        """Run all that is pending. A loop does so each trip, so that its trips share one plan."""
        self._checkpoint()
        self._cutter.settle([*values, *self._values.values()])

    def __getitem__(self, name: str) -> Value:
        if name not in self._values:
            if not name.startswith(wire.BLOB_PREFIX):
                raise GraphError(f"nothing has assigned {quoted(name)} on the path taken")
            self._values[name] = self._load(name.removeprefix(wire.BLOB_PREFIX))
        return self._values[name]

    def __setitem__(self, name: str, value: Value) -> None:
        if name.startswith(wire.BLOB_PREFIX):
            value = p.strong(value)
            self._assigned_blobs[name] = None
        if not name.startswith(wire.UNNAMED_PREFIX):
            value.label = _label(name)
        self._values[name] = value

    def _load(self, blob: str) -> Value:
        buffer = self._blobs.get(blob)
        if buffer is None:
            raise missing_blob(blob, self._blobs)
        assumed = self._function.assumed_blobs.get(blob, buffer.spec)
        if assumed != buffer.spec:
            raise StaleGraphError(f"the blob {quoted(blob)} is {buffer.spec}, not {assumed}")
        value = _input(buffer.spec, Place(blob))
        value.label = _label(wire.BLOB_PREFIX + blob)
        return value

    def _feeds(self, specs: Sequence[Spec]) -> list[Value]:
        feeds = [_input(spec, self._cutter.feed_place()) for spec in specs]
        for feed, (name, weak) in zip(feeds, self._function.graph.inputs, strict=False):
            if weak and feed.spec != Spec(FLOAT64, ()):
                raise DtypeError(f"the weak input {quoted(name)} must be float64[], not {feed}")
            feed.weak = weak
        return feeds

    def _bind(self, graph: Graph, arguments: Sequence[Value]) -> None:
        if len(arguments) != len(graph.inputs):
            raise GraphError(f"the graph has {len(graph.inputs)} inputs, and got {len(arguments)}")
        for (name, _), argument in zip(graph.inputs, arguments, strict=True):
            self[name] = p.copy(argument)

    def _apply(self, node: Node) -> None:
        self._checkpoint()
        self._applied += 1
        outer, self.origin = self.origin, node.origin
        try:
            if self._function.differentiates and self._applied > MAX_DIFFERENTIATED_OPERATORS:
                raise LimitError(
                    f"a run with a gradient may apply {MAX_DIFFERENTIATED_OPERATORS:,} operators"
                )
            inputs = [self[name] if name else None for name in node.inputs]
            start = p.next_serial()
            results = node.operator.lower(
                inputs, node.attributes, output_count=len(node.outputs), scope=self
            )
            if len(results) < len(node.outputs):
                raise GraphError(f"gives {len(results)} output(s), not {len(node.outputs)}")
            # Each assignment is a value of its own, so that a gradient request can name it.
            is_shared = len(results) > 1 or node.subgraphs
            for name, value in zip(node.outputs, results, strict=False):
                if name:
                    self[name] = p.copy(value) if is_shared or value.serial < start else value
        except Error as error:
            raise locate(error, node.origin) from None
        self.origin = outer

    def _last_readers(self) -> dict[int, list[str]]:
        """The local names that nothing reads after each node, so that no stretch keeps them."""
        graph = self._function.graph
        if self._function.differentiates:  # the backward pass may need any of them
            return {}
        last = {
            name: position
            for position, node in enumerate(graph.nodes)
            for name in (*node.names_read(), *node.outputs)
        }
        outputs = set(graph.outputs)
        names: dict[int, list[str]] = {}
        for name, position in last.items():
            if name not in outputs and not name.startswith(wire.BLOB_PREFIX):
                names.setdefault(position, []).append(name)
        return names


def _input(spec: Spec, place: Place) -> Value:
    value = Value("input", (), {}, spec)
    value.place = place
    return value


def _label(name: str) -> str:
    bare = name.removeprefix(wire.BLOB_PREFIX)
    return bare if len(bare) <= 80 and bare.isprintable() else quoted(bare)
