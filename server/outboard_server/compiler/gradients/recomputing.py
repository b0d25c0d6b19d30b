"""Recomputation, which trades time for memory.

A gradient does not use the values of a marked region, but copies of them that it computes when it
gets there. The originals can therefore be freed early. A random draw is an input like any other, so
the copies see the same numbers.
"""

from collections.abc import Sequence

from outboard_server.compiler import primitives as p
from outboard_server.compiler.primitives import Value

Regions = tuple[int, ...]  # the serial at which each began, from the outermost inwards


def mark_region(start: int, results: Sequence[Value]) -> None:
    """Have gradients recompute what the results need of all that was made since a serial."""
    for value in p.made_since(start, results):
        value.regions = (start, *value.regions)


class Recomputation:
    """The copies that one walk backwards has made."""

    def __init__(self) -> None:
        self._copies: dict[tuple[Value, Regions], Value] = {}

    def of(self, value: Value) -> Value:
        """Return the value from which to differentiate this one: its copy, if it is in a region."""
        return self._copy(value, _regions_of(value)) if value.is_pending else value

    def _copy(self, value: Value, regions: Regions) -> Value:
        """Return a value as the innermost of these regions sees it when it is computed again."""
        if not regions or value.known is not None:
            return value
        missing: set[Value] = set()
        pending = [value]
        while pending:
            if (x := pending.pop()) not in missing and (x, regions) not in self._copies:
                missing.add(x)
                pending += x.operands if _is_within(x, regions) else ()
        for x in sorted(missing, key=lambda x: x.serial):
            if _is_within(x, regions):
                copy = p.reapplied(x, [self._copies[operand, regions] for operand in x.operands])
                copy.regions = ()
            else:
                copy = _disguised(self._copy(x, regions[:-1]))
            self._copies[x, regions] = copy
        return self._copies[value, regions]


def _regions_of(value: Value) -> Regions:
    return (value.operands[0] if value.primitive == "result" else value).regions


def _is_within(value: Value, regions: Regions) -> bool:
    return value.is_pending and _regions_of(value)[: len(regions)] == regions


def _disguised(x: Value) -> Value:
    """Return a free view of an input, so that its users are not merged with the originals."""
    return x if x.known is not None else p.emit("reshape", (x,), x.spec, shape=x.shape)
