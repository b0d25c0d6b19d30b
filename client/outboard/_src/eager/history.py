"""What eager tensors remember of how they were computed, and the graph that replays it.

A history keeps no intermediate result. A gradient is one graph that computes those again, from
the leaves and from whatever else the operations took, and then differentiates them.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from outboard._src.tensor import Tensor
from outboard._src.transport.session import Held
from outboard_protocol.errors import AutogradError
from outboard_protocol.graph import Graph, Input, Node
from outboard_protocol.wire import Weakness

_serials = itertools.count()


class Fed(NamedTuple):
    """An operand from the host."""

    array: np.ndarray
    weak: Weakness


@dataclass(frozen=True, eq=False)
class Leaf:
    """One value of a tensor that requires a gradient."""

    held: Held
    tensor: weakref.ref[Tensor]
    blob: str | None = None  # This is set if the tensor came from `ws.parameter`.


@dataclass(eq=False)
class Record:
    """One operation that has run."""

    node: Node  # The names of its inputs and outputs are not used.
    operands: list[Source] | None  # This is None once `backward` has freed them.
    serial: int = field(default_factory=lambda: next(_serials))


class Result(NamedTuple):
    record: Record
    output: int


Source = Result | Leaf | Held | Fed | None


def weakness_of(source: Source) -> Weakness:
    return source.weak if isinstance(source, Fed) else Weakness.NONE


def records_behind(sources: Sequence[Source]) -> list[Record]:
    """Return the operations that the sources were computed by, in the order in which they ran."""
    found: set[Record] = set()
    pending = list(sources)
    while pending:
        source = pending.pop()
        if isinstance(source, Result) and source.record not in found:
            found.add(source.record)
            pending += _operands_of(source.record)
    return sorted(found, key=lambda record: record.serial)


def leaves_behind(source: Source) -> list[Leaf]:
    operands = (operand for record in records_behind([source]) for operand in _operands_of(record))
    return list({leaf: None for leaf in (source, *operands) if isinstance(leaf, Leaf)})


def blob_read_again(targets: Sequence[Source], sources: Sequence[Source]) -> str | None:
    """Return a parameter of which the targets use only other reads than the sources are."""
    asked = {source for source in sources if isinstance(source, Leaf) and source.blob}
    used = {leaf for target in targets for leaf in leaves_behind(target)} if asked else set()
    missed = {leaf.blob for leaf in asked} - {leaf.blob for leaf in asked & used}
    return next((leaf.blob for leaf in used if leaf.blob in missed), None)


def free(source: Source) -> None:
    for record in records_behind([source]):
        record.operands = None


def replay(last: Record) -> tuple[Graph, list[Held | Fed]]:
    """Return a graph that computes the outputs of `last` from its history, and its inputs."""
    graph = Graph()
    inputs: list[Held | Fed] = []
    names: dict[object, str] = {}

    def name_of(source: Source) -> str:
        if source is None:
            return ""
        key = source if isinstance(source, Result) else id(source)
        if key not in names:
            assert not isinstance(source, Result), "records come in order"
            names[key] = f"%in{len(inputs)}"
            graph.inputs.append(Input(names[key], weakness_of(source)))
            inputs.append(source.held if isinstance(source, Leaf) else source)
        return names[key]

    for number, record in enumerate([*records_behind(_operands_of(last)), last]):
        operands = [name_of(operand) for operand in _operands_of(record)]
        graph.outputs = [f"%{number}.{output}" for output in range(len(record.node.outputs))]
        names.update({Result(record, k): name for k, name in enumerate(graph.outputs)})
        graph.nodes.append(record.node._replace(inputs=operands, outputs=graph.outputs))
    return graph, inputs


def _operands_of(record: Record) -> list[Source]:
    if record.operands is None:
        raise AutogradError(
            "an earlier backward() has freed this tensor's history; give that one retain_graph=True"
        )
    return record.operands
