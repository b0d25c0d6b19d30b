"""Makes a record into one step, whose graph is usually registered already."""

import functools
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from outboard._src.transport.remote import RemoteWorkspace
from outboard._src.transport.remote_graph import RemoteGraph
from outboard._src.transport.session import Held
from outboard.torch._lazy import failures
from outboard.torch._lazy.arguments import Arguments
from outboard.torch._lazy.fragments import Instruction, Outline
from outboard.torch._lazy.graphs import Speller, allows_tf32
from outboard.torch._lazy.values import Blob, Value
from outboard_protocol import graph as graphs
from outboard_protocol import limits, wire
from outboard_protocol.graph import EncodedGraph, Graph, Input

_MAX_OUTLINES = 256
_MAX_BYTES = 128 << 20
_BYTES_PER_NODE = 300  # This covers a node's encoding, and its share of the key and the numbers.
_MAX_ARGUMENTS = limits.MAX_FEEDS // 4  # The rest of a call's arrays are for uploads.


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
    nbytes: int
    name: object  # The workspace knows the graph's handle by this, which keeps nothing else alive.


# An outline keeps its first variant, whose shapes are fixed, and the one that has served all since.
_variants: OrderedDict[Hashable, tuple[_Variant, ...]] = OrderedDict()


def prepare(
    remote: RemoteWorkspace, instructions: Sequence[Instruction], outline: Outline, ends: Ends
) -> tuple[RemoteGraph, list[np.ndarray | Held], bool]:
    """Return the graph that computes the ends, its inputs, and whether the graph is new."""
    outputs = tuple(map(outline.id_of, ends.outputs))
    reused = tuple(map(outline.id_of, ends.carried.values()))
    blobs = tuple([x.place if type(x.place) is Blob else None for x in outline.inputs])
    tf32 = allows_tf32()
    key = outline.key, outputs, reused, blobs, tuple(ends.assigned.values()), tf32
    fed = [*dict.fromkeys([*ends.carried.values(), *outline.inputs])]
    fed = [value for value in fed if type(value.place) is not Blob]

    variants = _variants.pop(key, ())
    known = next((v for v in variants if v.arguments.fit(outline.numbers)), None)
    if not (variant := known):
        if variants:
            arguments = variants[-1].arguments.widened(outline.numbers)
        else:
            arguments = _first_arguments(instructions, outline)
        if len(arguments.positions) > _MAX_ARGUMENTS:
            arguments = Arguments(outline.numbers, [None] * len(outline.numbers))
        variant = _variant(outline, ends, fed, arguments, tf32)
        variants = (*variants[:1], variant)
    _variants[key] = variants
    while not known and len(_variants) > 1 and _is_full():
        _variants.popitem(last=False)

    graph = RemoteGraph(remote, functools.partial(getattr, variant, "encoded"), variant.name)
    inputs: list[Any] = [value.place for value in fed]
    return graph, inputs + variant.arguments.feeds(outline.numbers), not known


def _is_full() -> bool:
    nbytes = sum(variant.nbytes for variants in _variants.values() for variant in variants)
    return nbytes > _MAX_BYTES or len(_variants) > _MAX_OUTLINES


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


def _variant(
    outline: Outline, ends: Ends, fed: list[Value], arguments: Arguments, tf32: bool
) -> _Variant:
    graph = Graph()
    speller = Speller(graph)
    blobs = {value: value.place for value in outline.inputs if isinstance(value.place, Blob)}
    names = {value: f"{wire.UNNAMED_PREFIX}input{k}" for k, value in enumerate(fed)}
    feeds = {k: f"{wire.UNNAMED_PREFIX}number{k}" for k in arguments.positions}
    graph.inputs += map(Input, [*names.values(), *feeds.values()])
    names |= {value: speller.read(blob) for value, blob in blobs.items()}
    given = {k: speller.number_from(feed, type(outline.numbers[k])) for k, feed in feeds.items()}
    varying = {k: given[leader] for k, leader in enumerate(arguments.leaders) if leader in given}

    dropped = outline.unused(ends.outputs)
    skeleton = outline.joined(ends.outputs + dropped, failures.label)
    outputs = speller.spell(skeleton, [names[x] for x in outline.inputs], outline.numbers, varying)
    if dropped:
        used = len(outputs) - len(dropped)
        speller.add("outboard.CheckUnused", outputs, {"used": used}, count=0)
        outputs = outputs[:used]
    count = len(outputs) - len(ends.assigned)
    graph.outputs += outputs[:count]
    for name, blob in zip(outputs[count:], ends.assigned.values(), strict=True):
        speller.assign(blob, name)
    encoded = graphs.encode(graph, speller.blobs, tf32=tf32, may_change_dtypes=True)
    return _Variant(arguments, encoded, _BYTES_PER_NODE * len(graph.nodes), object())
