"""Sections: the runs of commands into which a plan template is cut for its first run at a length.

Much of a plan may not depend on the length, like all of a decoder's layer but its attention. Such a
section is captured as a CUDA graph of its own, which then serves every length.
"""

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from cachetools import LRUCache

from outboard_kernels.cuda.driver import Engine
from outboard_kernels.cuda.plan import Command, Problem
from outboard_kernels.cuda.submissions import Submission
from outboard_kernels.cuda.views import pick
from outboard_kernels.extents import holds
from outboard_kernels.templates import Blank

_FEWEST_COMMANDS = 3  # Launching a CUDA graph costs about as much as launching two kernels.
_CAPTURES_PER_SECTION = 4
_SPACES = ("scratch", "load", "store")


class Graph(NamedTuple):
    """A captured CUDA graph. It keeps its engines, since their kernels may end with them."""

    launch: Callable[[], None]
    engines: Mapping[Problem, Engine]


# By the addresses for which each holds: a CUDA graph, or whether one may yet be captured.
Graphs: TypeAlias = LRUCache[Hashable, Graph | bool]


class Section(NamedTuple):
    numbers: range  # of its commands
    graphs: Graphs | None = None  # None if the commands are always enqueued one by one
    # The numbers of the regions that the graphs use, in each of three spaces.
    scratch: tuple[int, ...] = ()
    loads: tuple[int, ...] = ()
    stores: tuple[int, ...] = ()

    def addresses(self, submission: Submission) -> Hashable:
        """Return those of a run's addresses on which the section's graphs depend."""
        at, offsets = submission.at, submission.plan.layout.offsets
        loads, stores = pick(at.loads, self.loads), pick(at.stores, self.stores)
        return at._replace(loads=loads, stores=stores), pick(offsets, self.scratch)


def sections(commands: Sequence[Command]) -> list[Section]:
    result, start = [], 0
    for varies, group in itertools.groupby(commands, lambda command: holds(command, Blank)):
        run = list(group)
        section = Section(range(start, start := start + len(run)))
        if not varies and _FEWEST_COMMANDS <= len(run) < len(commands):
            regions = {pointer.region for command in run for pointer in command.pointers}
            used = (tuple(n for s, n in regions if s == space) for space in _SPACES)
            section = Section(section.numbers, LRUCache(_CAPTURES_PER_SECTION), *used)
        result.append(section)
    return result
