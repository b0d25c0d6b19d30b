"""Stretches: the runs of commands into which a plan template is cut for its first run at a length.

Much of a plan may not depend on the length, like all of a decoder's layer but its attention. Such a
stretch is captured as a CUDA graph of its own, which then serves every length.
"""

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from cachetools import LRUCache

from outboard_kernels.cuda.driver import Engine
from outboard_kernels.cuda.plan import Command, Pointer, Problem
from outboard_kernels.extents import holds
from outboard_kernels.templates import Blank

_FEWEST_COMMANDS = 3  # Launching a CUDA graph costs about as much as launching two kernels.
_CAPTURES_PER_STRETCH = 4


class Graph(NamedTuple):
    """A captured CUDA graph. It keeps its engines, since their kernels may end with them."""

    launch: Callable[[], None]
    engines: Mapping[Problem, Engine]


# By the addresses for which each holds: a CUDA graph, or whether one may yet be captured.
Graphs: TypeAlias = LRUCache[Hashable, Graph | bool]


class Stretch(NamedTuple):
    numbers: range  # of its commands
    graphs: Graphs | None = None  # None if the commands are always enqueued one by one
    regions: tuple[Pointer, ...] = ()  # the start of each that the graphs use


def stretches(commands: Sequence[Command]) -> list[Stretch]:
    result, start = [], 0
    for varies, group in itertools.groupby(commands, lambda command: holds(command, Blank)):
        run = list(group)
        stretch = Stretch(range(start, start := start + len(run)))
        if not varies and _FEWEST_COMMANDS <= len(run) < len(commands):
            regions = {Pointer(pointer.region) for command in run for pointer in command.pointers}
            stretch = Stretch(stretch.numbers, LRUCache(_CAPTURES_PER_STRETCH), tuple(regions))
        result.append(stretch)
    return result
