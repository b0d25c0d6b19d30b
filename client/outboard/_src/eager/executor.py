"""Runs one operation at once, as a graph of one node, and records it if a gradient may follow."""

import hashlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from outboard._src.eager import history
from outboard._src.eager.history import Fed, Record, Result, Source
from outboard._src.eager.tensor import EagerTensor, note_untracked_blobs
from outboard._src.modes import current_modes
from outboard._src.tensor import Tensor, stacked
from outboard._src.tracing.source import user_line
from outboard._src.tracing.updates import eager_updates
from outboard._src.transport.remote import RemoteWorkspace
from outboard._src.transport.session import Held
from outboard_protocol import graph as graphs
from outboard_protocol import wire
from outboard_protocol.errors import AutogradError, Error, GraphNotFoundError, TracingError
from outboard_protocol.graph import EncodedGraph, Graph, Input, Node

_MAX_HANDLES = 1024


class Executor:
    def __init__(self, remote: RemoteWorkspace) -> None:
        self.remote = remote
        self._handles: dict[Hashable, str] = {}

    def apply(
        self,
        domain: str,
        operator: str,
        operands: Sequence[Any],
        attributes: Mapping[str, Any],
        count: int,
    ) -> list[Tensor]:
        modes = current_modes.get()
        sources = [self.source_of(operand) for operand in operands]
        is_tracked = any(isinstance(source, Result | history.Leaf) for source in sources)
        is_tracked &= modes.tracks_gradients and operator != "StopGradient"
        if is_tracked:
            sources = [Fed(s.array.copy(), s.weak) if isinstance(s, Fed) else s for s in sources]
            if operator == "Call" and not attributes.get("takes_draw"):  # a replay must draw alike
                (draw,) = self.apply("outboard", "Draw", [], {}, 1)
                attributes = {**attributes, "takes_draw": True}
                return self.apply(domain, operator, [*operands, draw], attributes, count)

        node = Node(domain, operator, [], [""] * count, attributes, user_line(), modes.autocast)
        record = Record(node, sources)
        if operator == "Gradient":
            held = self.differentiate(record)
        else:
            values = [getattr(o, "_held", s) for o, s in zip(operands, sources, strict=True)]
            held = self._run_alone(node, values)
        results = [
            EagerTensor(self, value, Result(record, k) if is_tracked and _is_float(value) else None)
            for k, value in enumerate(held)
        ]
        if operator not in ("StopGradient", "Gradient"):
            note_untracked_blobs(results, operands)
        if node.is_view_in_numpy and isinstance(operands[0], EagerTensor):
            for result in results:
                if result.ndim:  # NumPy copies a single element
                    result.note_view_of(operands[0])
        return list(results)

    def differentiate(self, request: Record) -> list[Held]:
        """Run a Gradient node on the history of its operands."""
        targets = request.node.attributes["targets"]
        operands = request.operands or []
        if not all(isinstance(s, Result | history.Leaf) for s in operands[2 * targets :]):
            raise AutogradError(
                f"at {user_line()}: a source does not require a gradient, so nothing remembers "
                "its use; call .requires_grad_() on it first"
            )
        graph, inputs = history.replay(request)
        encoded = graphs.encode(graph, find_nans=current_modes.get().find_nans)
        key = None if encoded.constants else hashlib.sha256(encoded.serialized).digest()
        return self._run(key, lambda: encoded, inputs, len(graph.outputs))

    def fetch(self, held: Held) -> np.ndarray:
        graph = Graph([Input("x")], [], ["x"])
        return self._run("fetch", lambda: graphs.encode(graph), [held], None)[0]

    def read_blob(self, blob: str) -> Held:
        graph = Graph([], [], [wire.BLOB_PREFIX + blob])
        return self._run(("read", blob), lambda: graphs.encode(graph), [], 1)[0]

    def assign_blob(self, blob: str, value: Any) -> None:
        node = Node("outboard", "Assign", [], [wire.BLOB_PREFIX + blob], {})
        value = stacked(value)
        source = self.source_of(value)  # refuses a tensor of another workspace
        self._run_alone(node, [getattr(value, "_held", source)], 0)
        if body := eager_updates.get():
            body.note_assignment(blob)

    def source_of(self, operand: Any) -> Source:
        if operand is None:
            return None
        if not isinstance(operand, Tensor):
            return Fed(*wire.as_operand(operand))
        if not isinstance(operand, EagerTensor):
            raise TracingError(f"at {user_line()}: a traced tensor exists only in its function")
        operand.require_workspace(self.remote)
        return operand._source or operand._held

    def _run_alone(self, node: Node, values: Sequence[Any], count: int | None = None) -> list[Held]:
        kinds = tuple(None if value is None else history.weakness_of(value) for value in values)
        find_nans = current_modes.get().find_nans
        settings = _hashable(node.attributes)
        key = settings and (node[:2], *node.outputs, kinds, settings, node.autocast, find_nans)

        def encode() -> EncodedGraph:
            names = ["" if kind is None else f"%in{k}" for k, kind in enumerate(kinds)]
            inputs = [
                Input(n, kind) for n, kind in zip(names, kinds, strict=True) if kind is not None
            ]
            outputs = [name or f"%{k}" for k, name in enumerate(node.outputs)]
            alone = node._replace(inputs=names, outputs=outputs, source="")
            return graphs.encode(Graph(inputs, [alone], outputs[:count]), find_nans=find_nans)

        inputs = [value for value in values if value is not None]
        return self._run(key, encode, inputs, len(node.outputs[:count]))

    def _run(
        self,
        key: Hashable,
        encode: Callable[[], EncodedGraph],
        inputs: Sequence[Held | Fed],
        held_outputs: int | None,
    ) -> list[Any]:
        """Run the graph that `key` stands for, registering it if the server does not know it."""
        feeds = [value.array if isinstance(value, Fed) else value for value in inputs]
        handle, owner = self._handles.get(key) if key else None, current_modes.get().stream_owner
        if handle:
            answer = self.remote.run_holding(handle, feeds, held_outputs, owner=owner)
        if not handle or isinstance(answer, GraphNotFoundError):
            if len(self._handles) >= _MAX_HANDLES:
                self._handles.clear()
            self._handles[key] = handle = self.remote.register(encode())
            answer = self.remote.run_holding(handle, feeds, held_outputs, owner=owner)
        if isinstance(answer, Error):
            raise answer
        return answer


def _is_float(held: Held) -> bool:
    return held.spec.dtype.kind not in "biu"


def _hashable(attributes: Mapping[str, Any]) -> Hashable:
    """A key for these attributes, or None if one of them makes a poor key."""
    items = [(name, tuple(v) if isinstance(v, list) else v) for name, v in attributes.items()]
    key = (True, *((name, type(value), value) for name, value in items))
    try:
        hash(key)
    except TypeError:
        return None
    return key
