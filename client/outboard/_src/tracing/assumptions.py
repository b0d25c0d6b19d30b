"""What a trace has learnt of shapes, and so the shapes that its graph is right for.

Each assumption is a node, which makes the server refuse the graph as stale. One that is only about
the lengths of arguments is a condition as well, which the client checks without a round trip.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from outboard._src.tracing.source import user_line

# A formula computes a number or a truth from the shapes of a call's arguments.
Formula: TypeAlias = Callable[[Sequence[tuple[int, ...]]], Any]


@dataclass
class History:
    """What all of a function's traces have found out about the way it uses shapes."""

    # This holds the length of each axis that the code has read, or None once it has had two. An
    # axis is known by the line that read it, by how often that line had read, and by its number.
    lengths: dict[tuple[str, int, int], int | None] = field(default_factory=dict)
    needs_ints: bool = False  # whether the code may tell a `Length` from an int, or stores one


@dataclass
class Assumptions:
    history: History = field(default_factory=History)
    may_give_lengths: bool = True  # Otherwise the user's code gets ints even for axes that vary.
    conditions: list[Formula] = field(default_factory=list)
    fixed_blobs: set[str] = field(default_factory=set)  # These must keep their whole specs.
    has_read_shapes: bool = False
    has_given_lengths: bool = False  # whether the user's code has had a `Length` for an int
    made_lengths: list[weakref.ref[Any]] = field(default_factory=list)
    # Whether it has fixed a varying length that only the server can check. Once such a graph is
    # refused, the function's other graphs would most likely be refused too.
    is_narrow: bool = False
    _reads: Counter[str] = field(default_factory=Counter)

    def note_read(self, shape: tuple[int, ...]) -> list[bool]:
        """Note that the user's code reads a shape, and return which of its axes have varied."""
        self.has_read_shapes = True
        self._reads[line := user_line()] += 1
        axes = [(line, self._reads[line], axis) for axis in range(len(shape))]
        seen = self.history.lengths
        for axis, length in zip(axes, shape, strict=True):
            if seen.setdefault(axis, length) != length:
                seen[axis] = None
        return [seen[axis] is None for axis in axes]
