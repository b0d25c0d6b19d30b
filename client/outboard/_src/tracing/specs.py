"""Asks the server for the dtypes and shapes of traced values, and remembers them."""

from collections.abc import Sequence

from outboard._src.transport.remote import RemoteWorkspace
from outboard_protocol import graph as graphs
from outboard_protocol import limits, wire
from outboard_protocol.graph import Graph, Input, Node

_CHEAP_TO_SEND_BYTES = 1 << 16
SPEC_READERS = frozenset({"Assume", "AssumeSpec", "Length"})  # These use no tensor's contents.


class Specs:
    def __init__(self, remote: RemoteWorkspace) -> None:
        self._remote = remote
        self._nodes: list[Node] = []
        self._producers: dict[str, int] = {}
        self._inputs: dict[str, tuple[Input, wire.TensorSpec]] = {}
        self._known: dict[str, wire.TensorSpec] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._inputs or name in self._producers

    def note_input(self, declared: Input, spec: wire.TensorSpec) -> None:
        self._inputs[declared.name] = declared, spec
        if not declared.weak:
            self._known[declared.name] = spec

    def note_node(self, node: Node) -> None:
        self._producers.update(dict.fromkeys(node.outputs, len(self._nodes)))
        self._nodes.append(node)

    def of(self, name: str) -> wire.TensorSpec:
        return self.of_all([name])[0]

    def of_all(self, names: Sequence[str]) -> list[wire.TensorSpec]:
        if unknown := [name for name in names if name not in self._known]:
            self._ask(unknown)
        return [self._known[name] for name in names]

    def is_view_in_numpy(self, name: str) -> bool:
        return name in self._producers and self._nodes[self._producers[name]].is_view_in_numpy

    def names_used(self) -> set[str]:
        """Return the names that any node reads, or that any branch or loop body returns."""
        read = (name for node in self._computing_nodes() for name in node.inputs)
        bodies = (graph for node in self._nodes for graph in node.subgraphs)
        return {*read, *(name for graph in bodies for name in graph.outputs)}

    def names_behind(self, results: Sequence[str]) -> set[str]:
        """Return these names, and those of all the values that they are computed from."""
        names = set(results)
        for node in reversed(self._computing_nodes()):
            if not names.isdisjoint(node.outputs):
                names.update(node.names_read())
        return names

    def nodes_behind(self, result: str) -> list[Node]:
        """Return the nodes that a value is computed by."""
        names = self.names_behind([result])
        return [node for node in self._nodes if not names.isdisjoint(node.outputs)]

    def _computing_nodes(self) -> list[Node]:
        return [node for node in self._nodes if node.operator not in SPEC_READERS]

    def _ask(self, names: Sequence[str]) -> None:
        """Send only the nodes since the values whose specs are known, and learn all of theirs."""
        inputs: dict[str, tuple[Input, wire.TensorSpec]] = {}
        positions: set[int] = set()
        pending = list(names)
        while pending:
            name = pending.pop()
            if name in self._inputs:
                inputs[name] = self._inputs[name]
            elif self._spec_suffices(name):
                inputs[name] = Input(name), self._known[name]
            elif name in self._producers and self._producers[name] not in positions:
                positions.add(self._producers[name])
                pending += self._nodes[self._producers[name]].names_read()
        nodes = [self._nodes[position] for position in sorted(positions)]
        outputs = [name for node in nodes for name in node.outputs] + list(names)
        part = Graph([declared for declared, _ in inputs.values()], nodes, outputs)
        described = self._remote.describe(graphs.encode(part), [s for _, s in inputs.values()])
        for name, spec in zip(outputs, described, strict=True):
            self._known.setdefault(name, spec)

    def _spec_suffices(self, name: str) -> bool:
        """Whether the server can go on from a value's spec, without the nodes that compute it.

        It cannot for a scalar, which may be weak, or for a few integers, which may be a shape.
        """
        spec = self._known.get(name)
        if spec is None or not spec.shape:
            return False
        if spec.dtype.kind in "iu" and spec.nbytes <= 16 * limits.MAX_RANK:
            return False
        is_constant = self._nodes[self._producers[name]].operator == "Constant"
        return not is_constant or spec.nbytes > _CHEAP_TO_SEND_BYTES
