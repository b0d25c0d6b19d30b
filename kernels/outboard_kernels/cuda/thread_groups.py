"""From a reduction's shape to the way in which its threads share the work.

A group of threads in one block computes one result. Each thread, a lane, takes some of the terms.
"""

import math
from typing import NamedTuple

from outboard_kernels.cuda.plan import THREADS, WIDTH
from outboard_kernels.cuda.views import View, pick
from outboard_kernels.program import Shape

_BUSY_BLOCKS = 1024  # This many blocks fill a large GPU.
_TRIPS = 4  # With this many for each lane, a block's rows stay in the L1 cache between passes.
_TRIPS_WORTH_SPLITTING = 16
_ADJACENT_GROUPS = 16  # This many groups side by side read whole cache lines.


class ThreadGroups(NamedTuple):
    """The size and the number of a reduction's thread groups."""

    lanes: int  # threads in a group
    tiles: int  # blocks that all the groups fill
    trips: int  # loop iterations of each lane

    @classmethod
    def of(cls, results: int, terms: int, along_terms: bool, width: int) -> "ThreadGroups":
        """Size the groups. Terms are adjacent in memory if `along_terms`, and else results are."""
        if along_terms:
            terms = -(-terms // width)
        else:
            results = -(-results // width)
        to_fill_gpu = _BUSY_BLOCKS * THREADS // results
        if along_terms:
            lanes = min(THREADS, _power_of_two(max(terms // _TRIPS, min(terms, to_fill_gpu))))
        else:
            most = THREADS // min(_ADJACENT_GROUPS, _power_of_two(results))
            lanes = min(most, _power_of_two(min(terms // _TRIPS, to_fill_gpu)))
        return cls(lanes, -(-results * lanes // THREADS), -(-terms // lanes))


def splits_for(view: View, axes: Shape) -> int:
    """Return among how many blocks each result must be split for a reduction to fill a GPU."""
    terms = math.prod(pick(view.shape, axes))
    innermost = next(axis for axis in reversed(view.order) if view.shape[axis] > 1)
    groups = ThreadGroups.of(view.spec.size // terms, terms, innermost in axes, WIDTH)
    if groups.tiles >= _BUSY_BLOCKS // 2 or groups.trips <= _TRIPS_WORTH_SPLITTING:
        return 1
    return min(_BUSY_BLOCKS // groups.tiles, groups.trips // _TRIPS)


def _power_of_two(at_least: int) -> int:
    return 1 << max(0, at_least - 1).bit_length()
