"""The types of a checked graph. protos/outboard/v1/graph.proto says what their parts mean."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from outboard_kernels.program import Spec
from outboard_protocol import wire
from outboard_protocol.errors import GraphError
from outboard_protocol.wire import Weakness
from outboard_server.compiler.primitives import BlobKey, ForeignBlob, RandomStream, Value


class Lowering(Protocol):
    """What a node needs of its operator."""

    aliases: bool
    differentiates: bool

    def lower(
        self, inputs: Sequence[Value | None], attributes: Mapping[str, Any], **supplied: Any
    ) -> Sequence[Value]: ...


class Input(NamedTuple):
    name: str
    weak: Weakness = Weakness.NONE


class Node(NamedTuple):
    operator: Lowering
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]
    origin: str  # such as "MatMul at train.py:14"
    stream: RandomStream | None = None  # the random stream that a random operator draws from
    autocast: np.dtype | None = None

    @property
    def subgraphs(self) -> list[Graph]:
        return [value for value in self.attributes.values() if isinstance(value, Graph)]

    def names_read(self) -> Iterator[str]:
        """Yield the node's inputs, and every name that its subgraphs read."""
        yield from self.inputs
        for graph in self.subgraphs:
            for node in graph.nodes:
                yield from node.names_read()
            yield from graph.outputs


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: tuple[Input, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]

    @functools.cached_property
    def last_readers(self) -> dict[int, list[str]]:
        """For each node's position, the names that are dead once that node has run."""
        last = {
            name: position
            for position, node in enumerate(self.nodes)
            for name in (*node.names_read(), *node.outputs)
        }
        names: dict[int, list[str]] = {}
        for name in last.keys() - set(self.outputs):
            names.setdefault(last[name], []).append(name)
        return names

    @functools.cached_property
    def free_names(self) -> set[str]:
        """The names that the graph may read before one of its own nodes has assigned them."""
        assigned, free = {name for name, _ in self.inputs}, set[str]()
        for node in self.nodes:
            free |= set(node.inputs).union(*(g.free_names for g in node.subgraphs)) - assigned
            assigned.update(node.outputs)
        return free | set(self.outputs) - assigned

    @functools.cached_property
    def watched_names(self) -> set[str]:
        """The names whose values a gradient request in the graph may have as its sources."""
        pending: list[str] = []
        originals: defaultdict[str, list[str]] = defaultdict(list)
        for node in self.all_nodes():
            if node.operator.differentiates:
                pending += node.inputs[2 * node.attributes.get("targets", 1) :]
            elif node.operator.aliases:
                given = node.subgraphs[0].outputs if node.subgraphs else node.inputs
                for alias, original in zip(node.outputs, given, strict=False):
                    originals[alias].append(original)
        watched = set[str]()
        while pending:
            watched.add(name := pending.pop())
            pending += originals.pop(name, ())
        return watched

    @property
    def assigned_blobs(self) -> list[str]:
        """The blobs that the graph or any of its subgraphs may assign."""
        names = (name for node in self.all_nodes() for name in node.outputs)
        return [name[1:] for name in names if name.startswith(wire.BLOB_PREFIX)]

    def all_nodes(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for graph in node.subgraphs:
                yield from graph.all_nodes()


class ForeignRead(NamedTuple):
    """What a node reads from another workspace, which must be known before a run."""

    workspace: str
    blob: str
    model_version: str = ""
    authors: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Module:
    """An outermost graph, with the settings and assumptions that hold for a whole run of it."""

    handle: str
    graph: Graph
    assumed_blobs: Mapping[str, Spec]
    assumed_models: Mapping[str, bytes]  # the version of each, by name
    assumed_functions: Mapping[str, bytes]
    tf32: bool
    may_change_dtypes: bool
    find_nans: bool
    device: str  # "" for the workspace's own
    blobs_read: tuple[str, ...]  # the blobs whose stored value a run may need
    differentiates: bool
    tells_presence: bool  # whether it asks which gradients are absent, as an optimizer does
    nbytes: int  # roughly what it takes in memory
    carried: int = 0  # how many of the first outputs replace the first inputs
    held: int = 0  # how many of the outputs after those stay on the device
    clamps_windows: bool = False  # whether to read each slice's offset, rather than check it
    timeout: float = 0  # the seconds that a served call of it may take, or 0 for no limit
    # It reads these from other workspaces. Each has the version that its model must have, or "".
    foreign_blobs: Mapping[ForeignBlob, str] = field(default_factory=dict)
    # By the path of each of those workspaces, the users who have saved a node that reads it.
    foreign_authors: Mapping[str, Collection[str]] = field(default_factory=dict)

    @property
    def all_blobs_read(self) -> tuple[BlobKey, ...]:
        return (*self.blobs_read, *self.foreign_blobs)

    @property
    def only_holds_blobs(self) -> bool:
        """Whether it does nothing but hold each of its `blobs_read`, as an eager read does."""
        is_empty = not (self.graph.nodes or self.graph.inputs or self.assumed_blobs)
        return is_empty and len(self.graph.outputs) == len(self.blobs_read) == self.held

    def clamping(self) -> Module:
        return replace(self, handle=f"{self.handle}/clamping", clamps_windows=True)

    def keeping(self, carried: int, fetched: int | None) -> Module:
        """Carry the first outputs, send the last `fetched` (by default all), and hold the rest."""
        count = len(self.graph.outputs)
        if carried + (fetched or 0) > count:
            raise GraphError(
                f"a graph with {count} outputs cannot carry {carried} and fetch {fetched or 0}"
            )
        held = 0 if fetched is None else count - carried - fetched
        if not (carried or held):
            return self
        return replace(self, handle=f"{self.handle}/{carried}/{held}", carried=carried, held=held)
