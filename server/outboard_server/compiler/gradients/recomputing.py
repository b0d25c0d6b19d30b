"""Recomputation, which trades time for memory.

A gradient does not use the values that a call of `recompute` made, but copies of them that it
computes when it gets there. The originals can therefore be freed early. A random draw is an input
like any other, so the copies see the same numbers. A watched value is one too, and has no copy.
"""

from collections.abc import Sequence

from outboard_server.compiler import primitives as p
from outboard_server.compiler.primitives import Value

Calls = tuple[int, ...]  # the serial at which each began, from the outermost inwards


def mark_recomputed(start: int, results: Sequence[Value]) -> None:
    """Have gradients recompute what the results need of all that was made since a serial."""
    for value in p.made_since(start, results):
        value.recomputed_in = (start, *value.recomputed_in)


class Recomputation:
    """The copies that one walk backwards has made."""

    def __init__(self) -> None:
        self._copies: dict[tuple[Value, Calls], Value] = {}

    def of(self, value: Value) -> Value:
        """Return the value from which to differentiate this one: its copy, if it has one."""
        return self._copy(value, _calls_of(value)) if value.is_pending else value

    def _copy(self, value: Value, calls: Calls) -> Value:
        """Return a value as the innermost of these calls sees it when it is computed again."""
        if not calls or value.known is not None:
            return value
        missing: set[Value] = set()
        pending = [value]
        while pending:
            if (x := pending.pop()) not in missing and (x, calls) not in self._copies:
                missing.add(x)
                pending += x.operands if _is_within(x, calls) else ()
        for x in sorted(missing, key=lambda x: x.serial):
            if _is_within(x, calls):
                copy = p.reapplied(x, [self._copies[operand, calls] for operand in x.operands])
                copy.recomputed_in = ()
            else:
                copy = distinct_view(self._copy(x, calls[:-1]))
            self._copies[x, calls] = copy
        return self._copies[value, calls]


def _calls_of(value: Value) -> Calls:
    maker = value.operands[0] if value.primitive == "result" else value
    return () if value.is_watched else maker.recomputed_in


def _is_within(value: Value, calls: Calls) -> bool:
    return value.is_pending and _calls_of(value)[: len(calls)] == calls


def distinct_view(x: Value) -> Value:
    """Return a free view of an input, so that its users are not merged with the originals."""
    return x if x.known is not None else p.emit("reshape", (x,), x.spec, shape=x.shape)
