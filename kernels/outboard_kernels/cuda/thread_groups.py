"""From a reduction's shape to the way in which its threads share the work.

A group of threads in one block computes one result. Each thread, a lane, takes some of the terms.
"""

import math
from typing import NamedTuple

from outboard_kernels.cuda.plan import MAX_BLOCKS, THREADS, WIDTH
from outboard_kernels.cuda.views import View, pick
from outboard_kernels.extents import opaque
from outboard_kernels.program import Shape

_BUSY_BLOCKS = 1024  # This many blocks fill a large GPU.
_TRIPS = 4  # With this many for each lane, a block's rows stay in the L1 cache between passes.
_TRIPS_WORTH_SPLITTING = 16
_ADJACENT_GROUPS = 16  # This many groups side by side read whole cache lines.


class ThreadGroups(NamedTuple):
    """The size and the number of a reduction's thread groups."""

    lanes: int  # threads in a group
    tiles: int  # blocks that all the groups fill

    @classmethod
    def of(cls, results: int, terms: int, along_terms: bool, width: int) -> "ThreadGroups":
        """Size the groups. Terms are adjacent in memory if `along_terms`, and else results are."""
        if along_terms:
            terms = _vectors(terms, width)
        else:
            results = _vectors(results, width)
        lanes = _lanes(results, terms, along_terms)
        return cls(lanes, _tiles(results, lanes))

    def blocks(self, splits: int) -> int:
        return _blocks(self.tiles, splits)


def splits_for(view: View, axes: Shape) -> int:
    """Return among how many blocks each result must be split for a reduction to fill a GPU."""
    terms = math.prod(pick(view.shape, axes))
    innermost = next(axis for axis in reversed(view.order) if view.shape[axis] > 1)
    return _splits(view.spec.size // terms, terms, innermost in axes)


@opaque
def _splits(results: int, terms: int, along_terms: bool) -> int:
    lanes, tiles = ThreadGroups.of(results, terms, along_terms, WIDTH)
    trips = _vectors(terms, lanes * WIDTH if along_terms else lanes)  # of each lane's loop
    if tiles >= _BUSY_BLOCKS // 2 or trips <= _TRIPS_WORTH_SPLITTING:
        return 1
    return min(_BUSY_BLOCKS // tiles, trips // _TRIPS)


@opaque
def _vectors(elements: int, width: int) -> int:
    return -(-elements // width)


@opaque
def _lanes(results: int, terms: int, along_terms: bool) -> int:
    to_fill_gpu = _BUSY_BLOCKS * THREADS // results
    if along_terms:
        return min(THREADS, _power_of_two(max(terms // _TRIPS, min(terms, to_fill_gpu))))
    most = THREADS // min(_ADJACENT_GROUPS, _power_of_two(results))
    return min(most, _power_of_two(min(terms // _TRIPS, to_fill_gpu)))


@opaque
def _tiles(results: int, lanes: int) -> int:
    return -(-results * lanes // THREADS)


@opaque
def _blocks(tiles: int, splits: int) -> int:
    return min(tiles * splits, MAX_BLOCKS)


def _power_of_two(at_least: int) -> int:
    return 1 << max(0, at_least - 1).bit_length()
