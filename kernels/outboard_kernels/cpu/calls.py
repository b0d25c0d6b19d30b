"""Calls, which are a program's instructions as the CPU runs them."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from outboard_kernels.cpu.kernels import Kernel

Picker = Callable[[list[Any]], Sequence[Any]]

# A yield point takes as long as a short call does, so such calls have one only this often.
_SHORT_CALLS_PER_YIELD_POINT = 32


class Call(NamedTuple):
    result: int  # like those that are released, a position in the program
    kernel: Kernel
    pick: Picker  # It takes the program's values, and returns the kernel's operands.
    released: list[int]  # the values that can be freed after it
    is_short: bool


def make(calls: Sequence[Call], values: list[Any], yield_point: Callable[[], None]) -> None:
    """Make the calls in order, each of which adds its result to the values."""
    for number, (result, kernel, pick, released, is_short) in enumerate(calls):
        if not (is_short and number % _SHORT_CALLS_PER_YIELD_POINT):
            yield_point()
        values[result] = kernel(*pick(values))
        for position in released:
            values[position] = None


def picker(positions: Sequence[int]) -> Picker:
    """Return a function that picks these values. `itemgetter` gives a tuple only for several."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return operator.itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))
