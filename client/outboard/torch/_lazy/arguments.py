"""Decides which of a record's numbers are arguments of its graph, and which are constants.

A float that the program has passed to an operator is an argument from the start, since a rate may
change at any step. Any other number becomes one when it is seen to change. Numbers that have always
been equal share an argument, so Adam's corrections are sent once and not for each parameter.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from outboard.torch._lazy.fragments import Length, Number, Unsigned

_CONSTANT = -1
_FORMATS: dict[type, str] = {float: "d", Unsigned: "Q"}  # Any other number is packed as an int64.


class Arguments:
    """One division of the numbers, which serves all records whose numbers `fit` it."""

    def __init__(self, numbers: Sequence[Number], groups: Sequence[Any]) -> None:
        """Numbers with equal `groups` and bits share an argument. The group None is constant."""
        self._packing = struct.Struct("".join(_FORMATS.get(type(n), "q") for n in numbers))
        self._bits = self._bits_of(numbers)
        leaders: dict[Any, int] = {}
        # For each number, this has the position of the first that shares its argument.
        self.leaders = [
            _CONSTANT if group is None else leaders.setdefault((group, type(n), bits), position)
            for position, (n, group, bits) in enumerate(
                zip(numbers, groups, self._bits.tolist(), strict=True)
            )
        ]
        self.positions = list(leaders.values())
        self._leaders = np.array(self.leaders, np.intp)

    def fit(self, numbers: Sequence[Number]) -> bool:
        bits = self._bits_of(numbers)
        expected = np.where(self._leaders == _CONSTANT, self._bits, bits[self._leaders])
        return np.array_equal(bits, expected)

    def widened(self, numbers: Sequence[Number]) -> Arguments:
        """Return the coarsest division that serves these numbers too."""
        before, now = self._bits.tolist(), self._bits_of(numbers).tolist()
        groups = [
            None if leader == _CONSTANT and old == new else (leader, old)
            for leader, old, new in zip(self.leaders, before, now, strict=True)
        ]
        return Arguments(numbers, groups)

    def feeds(self, numbers: Sequence[Number]) -> list[np.ndarray]:
        return [_feed(numbers[position]) for position in self.positions]

    def _bits_of(self, numbers: Sequence[Number]) -> np.ndarray:
        """Return the numbers' bits, by which NaN equals NaN, and 0.0 differs from -0.0."""
        return np.frombuffer(self._packing.pack(*numbers), np.int64)


def _feed(number: Number) -> np.ndarray:
    # The server's plans serve many lengths of an input's axis. So a length travels as the axis of
    # an array with no elements, whereas a scalar would have to be read, and planned for anew.
    return np.empty((number, 0), bool) if type(number) is Length else np.array(number)
