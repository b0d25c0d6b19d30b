"""How the threads of a reduction share its work."""

import math
from typing import NamedTuple

from outboard_kernels.cuda.plan import THREADS, WIDTH
from outboard_kernels.cuda.views import View, pick
from outboard_kernels.program import Shape

_BUSY_BLOCKS = 1024  # fill a large GPU
_TRIPS = 4  # few enough that a block's rows stay in the L1 cache from one pass to the next
_TRIPS_WORTH_SPLITTING = 16
_ADJACENT_TEAMS = 16  # so that a row of them reads whole cache lines


class Teams(NamedTuple):
    """A team of threads, its lanes, works on one result. Each thread takes a pack at a time."""

    lanes: int
    tiles: int  # the blocks that all teams take up
    trips: int  # of each lane

    @classmethod
    def of(cls, results: int, terms: int, along_terms: bool, width: int) -> "Teams":
        """With `along_terms`, a result's terms lie side by side in memory, and else the results."""
        if along_terms:
            terms = -(-terms // width)
        else:
            results = -(-results // width)
        to_fill_gpu = _BUSY_BLOCKS * THREADS // results
        if along_terms:
            lanes = min(THREADS, _power_of_two(max(terms // _TRIPS, min(terms, to_fill_gpu))))
        else:
            most = THREADS // min(_ADJACENT_TEAMS, _power_of_two(results))
            lanes = min(most, _power_of_two(min(terms // _TRIPS, to_fill_gpu)))
        return cls(lanes, -(-results * lanes // THREADS), -(-terms // lanes))


def splits_for(view: View, axes: Shape) -> int:
    """Among how many blocks each result must be split for a reduction to keep a GPU busy."""
    terms = math.prod(pick(view.shape, axes))
    innermost = next(axis for axis in reversed(view.order) if view.shape[axis] > 1)
    teams = Teams.of(view.spec.size // terms, terms, innermost in axes, WIDTH)
    if teams.tiles >= _BUSY_BLOCKS // 2 or teams.trips <= _TRIPS_WORTH_SPLITTING:
        return 1
    return min(_BUSY_BLOCKS // teams.tiles, teams.trips // _TRIPS)


def _power_of_two(at_least: int) -> int:
    return 1 << max(0, at_least - 1).bit_length()
