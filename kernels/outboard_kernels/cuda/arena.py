"""Memory planning: from the sizes and lifetimes of temporaries to their offsets in one arena."""

import bisect
from collections import defaultdict
from collections.abc import Iterable

from outboard_kernels.cuda.plan import Command, Layout, Pointer, aligned


def lay_out(
    sizes: list[int], commands: list[Command], fed: Iterable[Pointer], fetched: Iterable[Pointer]
) -> Layout:
    """Assign each scratch region an offset, reusing memory after a region's last use."""
    first: dict[int, int] = {}
    last: dict[int, int] = {}
    for time, pointers in enumerate([fed, *(command.pointers for command in commands), fetched]):
        for region, _ in pointers:
            if region.space == "scratch" and sizes[region.number]:
                first.setdefault(region.number, time)
                last[region.number] = time
    born, dying = defaultdict(list), defaultdict(list)
    for number in first:
        born[first[number]].append(number)
        dying[last[number]].append(number)

    arena = Arena()
    offsets, live = [0] * len(sizes), []
    for time in range(len(commands) + 2):
        for number in born[time]:
            offsets[number] = arena.take(aligned(sizes[number]))
        live.append(arena.taken)
        for number in dying[time]:
            arena.give_back(offsets[number], aligned(sizes[number]))
    return Layout(tuple(offsets), arena.size, tuple(live[1:-1]))


class Arena:
    """A best-fit allocator of offsets, which merges neighbouring gaps and grows as needed."""

    def __init__(self) -> None:
        self.size = 0
        self.taken = 0
        self._gaps: list[tuple[int, int]] = []  # (size, start), sorted
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}

    def take(self, nbytes: int) -> int:
        fitting = bisect.bisect_left(self._gaps, (nbytes, 0))
        if fitting < len(self._gaps):
            start = self._gaps[fitting][1]
        else:  # The arena grows, starting from the gap at its end if there is one.
            start = self._start_of.get(self.size, self.size)
        end = self._close_gap(start) if start in self._end_of else start
        if start + nbytes < end:
            self._open_gap(start + nbytes, end)
        self.size = max(self.size, start + nbytes)
        self.taken += nbytes
        return start

    def give_back(self, start: int, nbytes: int) -> None:
        end = start + nbytes
        self.taken -= nbytes
        if start in self._start_of:
            start = self._start_of[start]
            self._close_gap(start)
        if end in self._end_of:
            end = self._close_gap(end)
        self._open_gap(start, end)

    def _open_gap(self, start: int, end: int) -> None:
        bisect.insort(self._gaps, (end - start, start))
        self._end_of[start], self._start_of[end] = end, start

    def _close_gap(self, start: int) -> int:
        end = self._end_of.pop(start)
        del self._start_of[end]
        del self._gaps[bisect.bisect_left(self._gaps, (end - start, start))]
        return end
