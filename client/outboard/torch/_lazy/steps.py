"""Makes a record into one step, whose graph is usually registered already."""

import functools
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from outboard._src.transport.remote import RemoteWorkspace
from outboard._src.transport.remote_graph import RemoteGraph
from outboard._src.transport.session import Held
from outboard.torch._lazy import failures
from outboard.torch._lazy.arguments import Arguments
from outboard.torch._lazy.fragments import Instruction, Outline
from outboard.torch._lazy.graphs import Speller
from outboard.torch._lazy.values import Blob, Value
from outboard_protocol import graph as graphs
from outboard_protocol import wire
from outboard_protocol.graph import EncodedGraph, Graph, Input, Node

_MAX_OUTLINES = 256


class Ends(NamedTuple):
    """The values that a step must give, by what becomes of them."""

    carried: dict[Value, Value]  # Each takes the place of an older value, whose tensor it reuses.
    held: list[Value]
    fetched: list[Value]
    assigned: dict[Value, Blob]

    @property
    def outputs(self) -> list[Value]:
        return [*self.carried, *self.held, *self.fetched, *self.assigned]


class _Variant(NamedTuple):
    arguments: Arguments
    encoded: EncodedGraph


# An outline keeps its first variant, whose shapes are fixed, and the one that has served all since.
_variants: OrderedDict[Hashable, tuple[_Variant, ...]] = OrderedDict()


def prepare(
    remote: RemoteWorkspace, instructions: Sequence[Instruction], outline: Outline, ends: Ends
) -> tuple[RemoteGraph, list[np.ndarray | Held]]:
    """Return the graph that computes the ends, and its inputs."""
    outputs = tuple(map(outline.id_of, ends.outputs))
    reused = tuple(map(outline.id_of, ends.carried.values()))
    blobs = tuple([x.place if type(x.place) is Blob else None for x in outline.inputs])
    tf32 = torch.get_float32_matmul_precision() != "highest"
    key = outline.key, outputs, reused, blobs, tuple(ends.assigned.values()), tf32
    fed = [*dict.fromkeys([*ends.carried.values(), *outline.inputs])]
    fed = [value for value in fed if type(value.place) is not Blob]

    variants = _variants.pop(key, ())
    if not (variant := next((v for v in variants if v.arguments.fit(outline.numbers)), None)):
        if variants:
            arguments = variants[-1].arguments.widened(outline.numbers)
        else:
            arguments = _first_arguments(instructions, outline)
        variant = _Variant(arguments, _encode(outline, ends, fed, arguments, tf32))
        variants = (*variants[:1], variant)
    _variants[key] = variants
    if len(_variants) > _MAX_OUTLINES:
        _variants.popitem(last=False)

    graph = RemoteGraph(remote, functools.partial(getattr, variant, "encoded"), variant.arguments)
    return graph, [value.place for value in fed] + variant.arguments.feeds(outline.numbers)  # type: ignore[return-value]


def _first_arguments(instructions: Sequence[Instruction], outline: Outline) -> Arguments:
    """Make an argument of each float operand. Those of different operators are equal by chance."""
    groups: list[Hashable] = [None] * len(outline.numbers)
    uses = (
        (fragment.name, index, operand)
        for fragment, operands, _, _ in instructions
        for index, operand in enumerate(operands)
        if type(operand) is not Value
    )
    for position, (name, index, number) in zip(outline.operand_numbers, uses, strict=True):
        if type(number) is float:
            groups[position] = name, index
    return Arguments(outline.numbers, groups)


def _encode(
    outline: Outline, ends: Ends, fed: list[Value], arguments: Arguments, tf32: bool
) -> EncodedGraph:
    graph = Graph()
    speller = Speller(graph)
    blobs = {value: value.place for value in outline.inputs if isinstance(value.place, Blob)}
    names = {value: f"{wire.UNNAMED_PREFIX}input{k}" for k, value in enumerate(fed)}
    feeds = {k: f"{wire.UNNAMED_PREFIX}number{k}" for k in arguments.positions}
    graph.inputs += map(Input, [*names.values(), *feeds.values()])
    for value, blob in blobs.items():
        (names[value],) = speller.add("outboard.Read", [wire.BLOB_PREFIX + blob.name], {})
    given = {k: speller.number_from(feed, type(outline.numbers[k])) for k, feed in feeds.items()}
    varying = {k: given[leader] for k, leader in enumerate(arguments.leaders) if leader in given}

    skeleton = outline.joined(ends.outputs, failures.label)
    outputs = speller.spell(skeleton, [names[x] for x in outline.inputs], outline.numbers, varying)
    count = len(outputs) - len(ends.assigned)
    graph.outputs += outputs[:count]
    for name, blob in zip(outputs[count:], ends.assigned.values(), strict=True):
        graph.nodes.append(Node("outboard", "Assign", [name], [wire.BLOB_PREFIX + blob.name], {}))
    return graphs.encode(graph, dict(blobs.values()), tf32=tf32, may_change_dtypes=True)
