"""Runs single nodes and replayed histories on values that the server holds."""

import hashlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from outboard._src.eager import history
from outboard._src.eager.history import Fed, Leaf, Record, Result
from outboard._src.modes import current_modes
from outboard._src.ops.gradients import another_read
from outboard._src.tracing.source import user_line
from outboard._src.transport.remote import RemoteWorkspace
from outboard._src.transport.remote_graph import RemoteGraph, StepOptions
from outboard._src.transport.session import Held
from outboard_protocol import graph as graphs
from outboard_protocol import wire
from outboard_protocol.errors import AutogradError
from outboard_protocol.graph import EncodedGraph, Graph, Input, Node


class Runner:
    def __init__(self, remote: RemoteWorkspace) -> None:
        self._remote = remote

    def run_node(self, node: Node, values: Sequence[Any], count: int | None = None) -> list[Held]:
        """Run a graph of this one node, and hold its first `count` outputs, by default all.

        Each value is a `Held`, a `Fed`, or None for an input that is left out. The values follow
        the node's own inputs, which are blobs.
        """
        kinds = tuple(None if value is None else history.weakness_of(value) for value in values)
        find_nans = current_modes.get().find_nans
        settings = _hashable(node.attributes)
        wiring = tuple(node.inputs), tuple(node.outputs)
        key = settings and (node[:2], wiring, kinds, settings, node.autocast, find_nans)

        def encode() -> EncodedGraph:
            names = ["" if kind is None else f"%in{k}" for k, kind in enumerate(kinds)]
            inputs = [Input(names[k], kind) for k, kind in enumerate(kinds) if kind is not None]
            outputs = [name or f"%{k}" for k, name in enumerate(node.outputs)]
            alone = node._replace(inputs=[*node.inputs, *names], outputs=outputs, source="")
            return graphs.encode(Graph(inputs, [alone], outputs[:count]), find_nans=find_nans)

        inputs = [value for value in values if value is not None]
        return self._hold(key, encode, inputs, len(node.outputs[:count]))

    def differentiate(self, request: Record) -> list[Held]:
        """Run a Gradient node on the history of its operands."""
        targets, operands = request.node.attributes["targets"], request.operands or []
        sources = operands[2 * targets :]  # They follow the targets and the seeds.
        if not all(isinstance(source, Result | Leaf) for source in sources):
            raise AutogradError(
                f"at {user_line()}: a source does not require a gradient, so nothing remembers "
                "its use; call .requires_grad_() on it first"
            )
        if blob := history.blob_read_again(operands[:targets], sources):
            raise another_read(blob)
        return self.replay(request)

    def replay(self, last: Record) -> list[Held]:
        """Run a node after the history of its operands, in one graph."""
        graph, inputs = history.replay(last)
        encoded = graphs.encode(graph, find_nans=current_modes.get().find_nans)
        key = None if encoded.constants else hashlib.sha256(encoded.serialized).digest()
        return self._hold(key, lambda: encoded, inputs, len(graph.outputs))

    def fetch(self, held: Held) -> np.ndarray:
        return self._run("fetch", lambda: graphs.encode(Graph([Input("x")], [], ["x"])), [held])[0]

    def read_blobs(self, blobs: Sequence[str]) -> list[Held]:
        graph = Graph([], [], [wire.BLOB_PREFIX + blob for blob in blobs])
        return self._hold(("read", *blobs), lambda: graphs.encode(graph), [], len(blobs))

    def _hold(
        self,
        key: Hashable,
        encode: Callable[[], EncodedGraph],
        inputs: Sequence[Held | Fed],
        count: int,
    ) -> list[Held]:
        outputs = self._remote.session.new_tensors(count)
        self._run(key, encode, inputs, outputs)
        return outputs

    def _run(
        self,
        key: Hashable,
        encode: Callable[[], EncodedGraph],
        inputs: Sequence[Held | Fed],
        hold: Sequence[Held] | None = None,
    ) -> list[Any]:
        values = [value.array if isinstance(value, Fed) else value for value in inputs]
        options = StepOptions(owner=current_modes.get().random_owner)
        return RemoteGraph(self._remote, encode, key).run(values, options, hold)


def _hashable(attributes: Mapping[str, Any]) -> Hashable:
    """Return a key for these attributes, which is never empty, or None if one is unhashable."""
    items = [(name, tuple(v) if isinstance(v, list) else v) for name, v in attributes.items()]
    key = (True, *((name, type(value), value) for name, value in items))
    try:
        hash(key)
    except TypeError:
        return None
    return key
