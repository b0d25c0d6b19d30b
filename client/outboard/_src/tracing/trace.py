"""A graph in the making: operations on traced tensors append nodes to it."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from outboard._src.modes import assigned, current_modes
from outboard._src.tracing.assumptions import Assumptions
from outboard._src.tracing.guards import Guard
from outboard._src.tracing.source import user_line
from outboard._src.tracing.specs import Specs
from outboard._src.tracing.updates import Updates
from outboard._src.transport.remote import RemoteWorkspace
from outboard_protocol import graph as graphs
from outboard_protocol import limits, wire
from outboard_protocol.errors import LimitError, TracingError, quoted
from outboard_protocol.graph import EncodedGraph, Graph, Input, Node

_current: ContextVar["Trace | None"] = ContextVar("trace", default=None)
current_trace = _current.get  # This returns None unless a function is being traced.


@dataclass
class Block:
    """The function's own graph, or a branch or loop body that is being traced within it.

    Only the outermost block touches blobs. The others work on values that stand for them.
    """

    is_loop: bool = False
    graph: Graph = field(default_factory=Graph)
    blobs_at_start: dict[str, str] = field(default_factory=dict)  # only those that it has read
    blobs_assigned: dict[str, str] = field(default_factory=dict)
    assumed_shapes: set[tuple[str, tuple[int, ...]]] = field(default_factory=set)


class Trace:
    """Collects the nodes, and knows values only by name. For shapes, `specs` asks the server."""

    def __init__(self, remote: RemoteWorkspace, body: object = None, tf32: bool = False) -> None:
        self.remote = remote
        self.body = body  # the callable that is being traced
        self.tf32 = tf32
        self.specs = Specs(remote)
        self.is_open = False  # whether the function's code is still running
        self.assumptions = Assumptions()
        self.arguments: dict[str, int] = {}  # These are the first inputs, with their positions.
        self.captured: dict[Any, str] = {}  # These eager tensors become the last inputs.
        self.find_nans = False
        self.guards: list[Guard] = []  # These guard what Outboard's own code has read.
        self.assumed_models: dict[str, bytes] = {}  # versions, by name
        self.assumed_functions: dict[str, bytes] = {}
        self.foreign_models: dict[tuple[RemoteWorkspace, str], str] = {}  # versions, in hex
        self.made_without_gradients: set[str] = set()
        self.parameters: set[str] = set()  # Read eagerly, these blobs would require gradients.
        self._blob_values: defaultdict[str, list[str]] = defaultdict(list)  # in order
        self._foreign_values: dict[tuple[RemoteWorkspace, str], str] = {}
        self._blocks = [Block()]
        self._names = (f"{wire.UNNAMED_PREFIX}{number}" for number in itertools.count())
        self._node_count = 0
        self._literals: dict[tuple[object, ...], str] = {}
        self._out_of_scope: set[str] = set()
        self.updates = Updates()

    @property
    def graph(self) -> Graph:
        return self._blocks[0].graph

    @property
    def block(self) -> Block:
        """The innermost block, which is being traced now."""
        return self._blocks[-1]

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        self.is_open = True
        try:
            with assigned(_current, self):
                yield
        finally:
            self.is_open = False

    @contextlib.contextmanager
    def nested(self, is_loop: bool = False) -> Iterator[Block]:
        if len(self._blocks) > limits.MAX_GRAPH_NESTING:
            raise LimitError(f"branches and loops may nest only {limits.MAX_GRAPH_NESTING} deep")
        self._blocks.append(block := Block(is_loop))
        try:
            yield block
        finally:
            self._blocks.pop()
            self._out_of_scope |= block.graph.names_assigned()

    def is_in_scope(self, name: str) -> bool:
        return self.is_open and name not in self._out_of_scope

    def require_in_scope(self, name: str) -> None:
        if name in self._out_of_scope:
            raise TracingError(
                f"at {user_line()}: this tensor exists only in a branch, a loop body or a function "
                "given to `recompute` or `vmap`; return it from there"
            )

    def fresh_name(self, like: str | None = None) -> str:
        """Return a name that no node assigns. Its spec is that of the value named `like`."""
        name = next(self._names)
        if like:
            self.specs.note_node(Node("onnx", "Identity", [like], [name], {}))
        return name

    def add_input(self, label: str, spec: wire.TensorSpec, weak: wire.Weakness) -> str:
        is_usable = 0 < len(label) < 200 and label.isprintable() and label not in self.specs
        name = label if is_usable and label[0] not in "@%" else self.fresh_name()
        self.graph.inputs.append(Input(name, weak))
        self.specs.note_input(self.graph.inputs[-1], spec)
        return name

    def add_argument(self, label: str, spec: wire.TensorSpec, weak: wire.Weakness) -> str:
        name = self.add_input(label, spec, weak)
        self.arguments[name] = len(self.arguments)
        return name

    def capture(self, tensor: Hashable, spec: wire.TensorSpec) -> str:
        if tensor not in self.captured:
            self.captured[tensor] = self.add_input("", spec, wire.Weakness.NONE)
        return self.captured[tensor]

    def add_node(
        self,
        domain: str,
        operator: str,
        inputs: Sequence[str],
        attributes: Mapping[str, Any],
        count: int = 1,
        depth: int = -1,
    ) -> list[str]:
        """Append to the block at `depth`, and return the names of the `count` outputs."""
        self._node_count += 1
        if max(self._node_count, count) > limits.MAX_GRAPH_NODES:
            raise LimitError(f"a graph may have only {limits.MAX_GRAPH_NODES:,} operators")
        modes = current_modes.get()
        self.find_nans |= modes.find_nans
        outputs = list(itertools.islice(self._names, count))
        node = Node(domain, operator, inputs, outputs, attributes, user_line(), modes.autocast)
        self._blocks[depth].graph.nodes.append(node)
        self.specs.note_node(node)
        return outputs

    def literal(self, value: Any) -> str:
        """Copy a Python number or an array into the graph, and return its name."""
        array, weak = wire.as_operand(value)
        domain, operator = ("outboard", "Number") if weak else ("onnx", "Constant")
        data = array.tobytes()
        key = (weak, array.dtype, array.shape, data)
        if key not in self._literals:
            frozen = np.frombuffer(data, array.dtype).reshape(array.shape)
            settings = {"value": frozen, "keeps_float64": weak is wire.Weakness.FLOAT64 or None}
            (self._literals[key],) = self.add_node(domain, operator, [], settings, depth=0)
        return self._literals[key]

    def assume_spec(self, name: str, fixed: Collection[int] = ()) -> wire.TensorSpec:
        """Return a value's spec, and assume its dtype, its rank and the lengths of the fixed axes.

        Even a rank may depend on lengths, as that of `x.squeeze()` does.
        """
        spec, position = self.specs.of(name), self.arguments.get(name)
        if not self.is_in_scope(name):
            if self.is_open:  # No node can check the value, but equal inputs give equal specs.
                self.assume_all_inputs()
            return spec
        shape = tuple(extent if axis in fixed else -1 for axis, extent in enumerate(spec.shape))
        is_in_key = position is not None and not fixed
        if is_in_key or any((name, shape) in block.assumed_shapes for block in self._blocks):
            return spec
        self.block.assumed_shapes.add((name, shape))
        self.add_node("outboard", "AssumeSpec", [name], {"dtype": spec.dtype, "shape": shape}, 0)
        if position is not None:
            self.assumptions.conditions.append(
                lambda shapes: all(shapes[position][axis] == shape[axis] for axis in fixed)
            )
        return spec

    def assume_all_inputs(self) -> None:
        """Assume the whole shapes of the arguments and of the blobs that have been read."""
        for name in [*self.arguments, *self._foreign_values.values()]:
            self.assume_spec(name, range(len(self.specs.of(name).shape)))
        self.assumptions.fixed_blobs.update(self._blocks[0].blobs_at_start)

    def read_blob(self, blob: str, depth: int = -1) -> str:
        """Return the name of the value that a blob holds at this point."""
        latest = self._blocks[depth].blobs_assigned.get(limits.check_name(blob, "blob"))
        return latest or self.blob_at_start(blob, depth)

    def read_foreign(self, remote: RemoteWorkspace, blob: str) -> str:
        """Return the name of the value of a blob of another workspace."""
        if remote.connection.address != self.remote.connection.address:
            raise TracingError(
                f"at {user_line()}: a function cannot use the blobs of {quoted(remote.name)}, "
                "which is on another server"
            )
        version = self.foreign_models.get((remote, blob.partition("/")[0]))
        if (key := (remote, blob)) not in self._foreign_values:
            where = {"workspace": remote.path, "blob": blob, "model_version": version}
            (self._foreign_values[key],) = self.add_node("outboard", "ReadForeign", [], where, 1, 0)
        name = self._foreign_values[key]
        if blob in self.assumptions.fixed_blobs:  # The code may have its shape from `blobs()`.
            self.assume_spec(name, range(len(self.specs.of(name).shape)))
        return name

    def foreign_specs(self) -> dict[tuple[RemoteWorkspace, str], wire.TensorSpec]:
        """Return the specs of the blobs that the graph reads from other workspaces."""
        reads = self._foreign_values
        return dict(zip(reads, self.specs.of_all(list(reads.values())), strict=True))

    def blob_specs(self) -> dict[str, wire.TensorSpec]:
        """Return the specs of the blobs that the graph reads."""
        reads = self._blocks[0].blobs_at_start
        return dict(zip(reads, self.specs.of_all(list(reads.values())), strict=True))

    def blobs_behind(self, results: Sequence[str]) -> frozenset[str]:
        """Return the blobs from whose values at the start of a call the results are computed."""
        names, reads = self.specs.names_behind(results), self._blocks[0].blobs_at_start
        return frozenset(blob for blob, name in reads.items() if name in names)

    def blob_at_start(self, blob: str, depth: int = -1) -> str:
        """Return the name of the value that a blob held when the block at `depth` began."""
        block = self._blocks[depth]
        if blob not in block.blobs_at_start:
            is_outermost = block is self._blocks[0]
            if is_outermost:
                (name,) = self.add_node("outboard", "Read", [wire.BLOB_PREFIX + blob], {}, depth=0)
            else:
                name = self.read_blob(blob, depth - 1)
            # In a loop, an earlier trip may have assigned it.
            block.blobs_at_start[blob] = self.fresh_name(like=name) if block.is_loop else name
            if block.is_loop or is_outermost:
                self._blob_values[blob].append(block.blobs_at_start[blob])
        return block.blobs_at_start[blob]

    def assign_blob(self, blob: str, name: str) -> None:
        target = wire.BLOB_PREFIX + limits.check_name(blob, "blob")
        (value,) = self.add_node("outboard", "Assign", [name], {})
        self.block.blobs_assigned[blob] = value
        self._blob_values[blob].append(value)
        self.updates.note_assignment(blob)
        if len(self._blocks) == 1:
            self.graph.nodes.append(Node("outboard", "Assign", [name], [target], {}, user_line()))

    def blob_changed_since(self, targets: Sequence[str], sources: Sequence[str]) -> str | None:
        """Return a blob of which the targets use one value, while the sources have another."""
        suspects = [
            (blob, source)
            for blob, values in self._blob_values.items()
            for source in set(values[1:]).intersection(sources)
        ]
        used = self.specs.names_behind(targets) if suspects else set()
        for blob, source in suspects:
            if source not in used and not used.isdisjoint(self._blob_values[blob]):
                return blob
        return None

    def note_update(self, target: str, result: str) -> None:
        """Note an `x += y`, if it may be meant to change a blob, an argument or another tensor."""
        blobs = [blob for blob, values in self._blob_values.items() if target in values]
        if blobs:
            self.updates.note_blob(blobs[0])
        elif target in self.captured.values() or self._is_shared_in_numpy(target):
            self.updates.note_tensor(result)

    def _is_shared_in_numpy(self, name: str) -> bool:
        """Whether the value is an argument or a view. NumPy never changes a scalar in place."""
        is_view = self.specs.is_view_in_numpy(name) and name not in self.made_without_gradients
        return (is_view or Input(name) in self.graph.inputs) and self.specs.of(name).shape != ()

    def refuse_lost_updates(self, outputs: Sequence[str]) -> None:
        for name in self.specs.names_used().union(outputs):
            self.updates.note_use(name)
        self.updates.refuse_lost()

    def finish(self, outputs: Sequence[str]) -> EncodedGraph:
        self.refuse_lost_updates(outputs)
        fixed = self.assumptions.fixed_blobs
        assumed = {blob: spec for blob, spec in self.blob_specs().items() if blob in fixed}
        self.graph.outputs = list(outputs)
        return graphs.encode(
            self.graph,
            assumed,
            assumed_models=self.assumed_models,
            assumed_functions=self.assumed_functions,
            tf32=self.tf32,
            find_nans=self.find_nans,
        )
