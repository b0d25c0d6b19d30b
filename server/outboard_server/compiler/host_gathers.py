"""Finds the rows that a segment takes from tensors which are best left in the host's memory."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from outboard_server.compiler.primitives import ALIASES, Key, Place, Value

_VIEWS = ALIASES | {"reshape", "slice", "transpose"}


class HostTensors(NamedTuple):
    """The inputs and blobs of a run on a GPU that go there only if most of each is needed."""

    keys: frozenset[Key] = frozenset()
    # Only the host can gather from them between trips, which is worth a loop's speed only if they
    # can hardly be on the GPU.
    is_firm: bool = False

    def source_of(self, value: Value) -> Value | None:
        """Return the one of them that a value is, or is a view of."""
        while value.is_pending and value.primitive in _VIEWS:
            value = value.operands[0]
        return value if value.place and value.place.key in self.keys else None

    def parts(self, needed: Collection[Value], results: Sequence[Value]) -> list[Value]:
        """Return, in order, the gathers and slices of them that are worth making on the host."""
        reads = [(result, result) for result in results]  # Each is a part, and what it is taken of.
        for value in needed:
            if value.is_pending and value.primitive == "gather":
                reads += zip((value, value.operands[1]), value.operands, strict=True)
            elif value.is_pending and value.primitive not in _VIEWS:
                reads += [(operand, operand) for operand in value.operands]
        parts: defaultdict[tuple[Place | None, int], set[Value]] = defaultdict(set)
        for part, view in reads:
            if (source := self.source_of(view)) is not None:
                parts[source.place, source.size].add(part)
        few = (some for (_, size), some in parts.items() if 2 * sum(x.size for x in some) <= size)
        return sorted((part for some in few for part in some), key=lambda part: part.serial)
