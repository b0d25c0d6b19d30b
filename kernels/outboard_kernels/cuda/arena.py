"""Memory planning: from the sizes and lifetimes of temporaries to their offsets in one arena."""

import bisect
from collections import defaultdict
from collections.abc import Iterable

from outboard_kernels.cuda.plan import Command, Layout, Lifetimes, Plan, Pointer, aligned
from outboard_kernels.extents import leaves, opaque
from outboard_kernels.templates import Blank, Sizes

_LEAST_HEADROOM, _MOST_HEADROOM = 32 << 10, 1 << 20


def lifetimes(
    commands: list[Command], fed: Iterable[Pointer], fetched: Iterable[Pointer]
) -> Lifetimes:
    uses = [fed, *(command.pointers for command in commands), fetched]
    first: dict[int, int] = {}
    last: dict[int, int] = {}
    for time, pointers in enumerate(uses):
        for region, _ in pointers:
            if region.space == "scratch":
                first.setdefault(region.number, time)
                last[region.number] = time
    born, dying = defaultdict(list), defaultdict(list)
    for number in first:
        born[first[number]].append(number)
        dying[last[number]].append(number)
    return tuple((tuple(born[time]), tuple(dying[time])) for time in range(len(uses)))


@opaque
def lay_out(lifetimes: Lifetimes, *sizes: int) -> Layout:
    """Assign each scratch region an offset, reusing memory after a region's last use."""
    arena, rounded = Arena(), {nbytes: aligned(nbytes) for nbytes in set(sizes)}
    offsets, live = [0] * len(sizes), []
    for born, dying in lifetimes:
        for number in born:
            if nbytes := rounded[sizes[number]]:
                offsets[number] = arena.take(nbytes)
        live.append(arena.taken)
        for number in dying:
            if nbytes := rounded[sizes[number]]:
                arena.give_back(offsets[number], nbytes)
    return Layout(tuple(offsets), arena.size, tuple(live[1:-1]))


class Layouts:
    """Lays out a plan template's temporaries, with room for those that vary to grow.

    One layout then serves many lengths in a row, and so do the CUDA graphs that depend on it.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._slots = {blank.slot for blank in leaves(plan.temporaries.sizes, Blank)}
        self._latest: tuple[dict[int, int], Layout] | None = None  # with each blank's room

    def for_sizes(self, sizes: Sizes) -> Layout:
        if not self._slots:
            return self._plan.layout
        if self._latest:
            rooms, layout = self._latest
            if all(0 <= room - sizes[s] <= 2 * _headroom(sizes[s]) for s, room in rooms.items()):
                return layout
        rooms = {slot: sizes[slot] + _headroom(sizes[slot]) for slot in self._slots}
        needs, lifetimes = self._plan.temporaries
        layout = lay_out(lifetimes, *(rooms[n.slot] if isinstance(n, Blank) else n for n in needs))
        self._latest = rooms, layout
        return layout


def _headroom(nbytes: int) -> int:
    return min(max(nbytes // 8, _LEAST_HEADROOM), _MOST_HEADROOM)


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
