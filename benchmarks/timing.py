"""The one way in which anything is timed."""

import statistics
import time
from collections.abc import Callable
from typing import TypeVar

Clock = Callable[[], float]
_Result = TypeVar("_Result")

_WARM_UP_BLOCKS = 2
_BLOCKS = 7


def timed(call: Callable[[], _Result]) -> tuple[float, _Result]:
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def median_seconds(
    call: Callable[[], object], budget: float, least: int = 1, clock: Clock = time.perf_counter
) -> float:
    return interleaved_seconds([call], budget, least, clock)[0]


def interleaved_seconds(
    calls: list[Callable[[], object]],
    budget: float,
    least: int = 1,
    clock: Clock = time.perf_counter,
) -> list[float]:
    """For each call, the median over several blocks of its mean time in a block.

    Blocks, because a pipeline's results come in bursts. Each has at least `least` calls, and a
    call's blocks together take about `budget` seconds.
    """
    count = _WARM_UP_BLOCKS + _BLOCKS
    rounds = [[_block(call, budget / count, least, clock) for call in calls] for _ in range(count)]
    return [statistics.median(times) for times in zip(*rounds[_WARM_UP_BLOCKS:], strict=True)]


def _block(call: Callable[[], object], seconds: float, least: int, clock: Clock) -> float:
    start, calls = clock(), 0
    while (elapsed := clock() - start) < seconds or calls < least:
        call()
        calls += 1
    return elapsed / calls
