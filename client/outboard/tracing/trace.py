"""A graph in the making: operations on traced tensors append nodes to it."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from outboard import graph as graphs
from outboard import limits, wire
from outboard.errors import InvalidArgumentError, LimitError, TracingError
from outboard.graph import EncodedGraph, Graph, Input, Node
from outboard.tracing.source import user_line
from outboard.transport.remote import RemoteWorkspace

_CHEAP_TO_SEND_BYTES = 1 << 16

_current: ContextVar["Trace | None"] = ContextVar("trace", default=None)


def current_trace() -> "Trace | None":
    return _current.get()


class Trace:
    """Knows values by name only. It has no shape rules: for a spec, it asks the server."""

    def __init__(self, remote: RemoteWorkspace) -> None:
        self.remote = remote
        self.graph = Graph()
        self._names = (f"{wire.UNNAMED_PREFIX}{number}" for number in itertools.count())
        self._inputs: dict[str, tuple[Input, wire.TensorSpec]] = {}
        self._producers: dict[str, int] = {}
        self._specs: dict[str, wire.TensorSpec] = {}
        self._literals: dict[tuple[object, ...], str] = {}
        self._blobs: dict[str, str] = {}  # the value that each blob holds at this point
        self._blob_reads: dict[str, str] = {}  # the value that each held at the start

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def add_input(self, label: str, spec: wire.TensorSpec, weak: bool) -> str:
        is_usable = label.isprintable() and len(label) < 200 and label not in self._inputs
        name = label if is_usable else next(self._names)
        self.graph.inputs.append(Input(name, weak))
        self._inputs[name] = self.graph.inputs[-1], spec
        if not weak:
            self._specs[name] = spec
        return name

    def add_node(
        self,
        domain: str,
        operator: str,
        inputs: Sequence[str],
        attributes: Mapping[str, Any],
        count: int = 1,
    ) -> list[str]:
        """Gives the names of its `count` outputs."""
        if max(len(self.graph.nodes) + 1, count) > limits.MAX_GRAPH_NODES:
            raise LimitError(f"a graph may have only {limits.MAX_GRAPH_NODES:,} operators")
        outputs = list(itertools.islice(self._names, count))
        self._producers.update(dict.fromkeys(outputs, len(self.graph.nodes)))
        self.graph.nodes.append(Node(domain, operator, inputs, outputs, attributes, user_line()))
        return outputs

    def literal(self, value: Any) -> str:
        """A Python number or an array, as it is now, as a part of the graph."""
        if isinstance(value, float | int) and not isinstance(value, bool):
            if isinstance(value, int) and not -(2**63) <= value < 2**64:
                raise InvalidArgumentError(f"the integer {value} does not fit in 64 bits")
            domain, operator, array = "outboard", "Number", np.asarray(value)
        else:
            domain, operator, array = "onnx", "Constant", wire.as_array(value)
        data = array.tobytes()
        key = (operator, array.dtype, array.shape, data)
        if key not in self._literals:
            frozen = np.frombuffer(data, array.dtype).reshape(array.shape)
            (self._literals[key],) = self.add_node(domain, operator, [], {"value": frozen})
        return self._literals[key]

    def read_blob(self, blob: str) -> str:
        if limits.check_name(blob, "blob") not in self._blobs:
            (name,) = self.add_node("outboard", "Read", [wire.BLOB_PREFIX + blob], {})
            self._blobs[blob] = self._blob_reads[blob] = name
        return self._blobs[blob]

    def assign_blob(self, blob: str, name: str) -> None:
        target = wire.BLOB_PREFIX + limits.check_name(blob, "blob")
        (self._blobs[blob],) = self.add_node("outboard", "Assign", [name], {})
        self.graph.nodes.append(Node("outboard", "Assign", [name], [target], {}, user_line()))

    def spec(self, name: str) -> wire.TensorSpec:
        if name not in self._specs:
            self._describe([name])
        return self._specs[name]

    def finish(self, outputs: Sequence[str], tf32: bool) -> EncodedGraph:
        if unknown := [name for name in self._blob_reads.values() if name not in self._specs]:
            self._describe(unknown)
        self.graph.outputs = list(outputs)
        return graphs.encode(self.graph, self._assumed_blobs(), tf32=tf32)

    def _assumed_blobs(self) -> dict[str, wire.TensorSpec]:
        reads = self._blob_reads.items()
        return {blob: self._specs[name] for blob, name in reads if name in self._specs}

    def _describe(self, names: Sequence[str]) -> None:
        """Send only the nodes since the values whose specs are known, and learn all of theirs."""
        inputs: dict[str, tuple[Input, wire.TensorSpec]] = {}
        positions: set[int] = set()
        pending = list(names)
        while pending:
            name = pending.pop()
            if name in self._inputs:
                inputs[name] = self._inputs[name]
            elif self._is_summed_up(name):
                inputs[name] = Input(name), self._specs[name]
            elif name in self._producers and self._producers[name] not in positions:
                positions.add(self._producers[name])
                pending += self.graph.nodes[self._producers[name]].inputs
        nodes = [self.graph.nodes[position] for position in sorted(positions)]
        outputs = [name for node in nodes for name in node.outputs] + list(names)
        part = Graph([declared for declared, _ in inputs.values()], nodes, outputs)
        specs = [spec for _, spec in inputs.values()]
        described = self.remote.describe(graphs.encode(part), specs)
        for name, spec in zip(outputs, described, strict=True):
            self._specs.setdefault(name, spec)

    def _is_summed_up(self, name: str) -> bool:
        """Whether a spec is all that rules may need: a scalar may be weak, and a shape be read."""
        spec = self._specs.get(name)
        if spec is None or not spec.shape:
            return False
        if spec.dtype.kind in "iu" and spec.nbytes <= 16 * limits.MAX_RANK:
            return False
        is_constant = self.graph.nodes[self._producers[name]].operator == "Constant"
        return not is_constant or spec.nbytes > _CHEAP_TO_SEND_BYTES


def require_trace(what: str) -> Trace:
    trace = current_trace()
    if trace is None:
        raise TracingError(f"{what} works only inside a function decorated with @ws.function")
    return trace
