"""Cuts a run of a plan into submissions, each of which can be launched as one CUDA graph.

Most plans are one submission, in which a loop's commands simply occur once for each trip. But the
host must read a condition, and a long loop must let others have the GPU. The run pauses for those.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from outboard_kernels.cuda.plan import Cursor, Plan, Pointer, Repeat


class Addresses(NamedTuple):
    """Where a run finds a plan's regions. A CUDA graph is valid only for one set of them."""

    arena: int
    loads: tuple[int, ...]
    stores: tuple[int, ...]
    constants: int  # The bodies of a plan's loops share this with it, and the other two.
    workspace: int  # of the libraries
    status: int = 0

    def of(self, plan: Plan, pointer: Pointer) -> int:
        (space, number), offset = pointer
        if space == "scratch":
            return self.arena + plan.layout.offsets[number] + offset
        if space in ("load", "store"):
            return (self.loads if space == "load" else self.stores)[number] + offset
        return (self.constants if space == "constants" else self.status) + offset

    def on_trip(self, plan: Plan, loop: Repeat, trip: int) -> "Addresses":
        """Return the addresses of the body of one of the plan's loops."""

        def moved(cursors: tuple[Cursor, ...]) -> tuple[int, ...]:
            return tuple([self.of(plan, start) + trip * step for start, step in cursors])

        arena = self.of(plan, loop.arena)
        return self._replace(arena=arena, loads=moved(loop.loads), stores=moved(loop.stores))


class Dispatch(NamedTuple):
    """One launch of a kernel or a library."""

    plan: Plan
    within: tuple[int, ...]  # the positions of the loops around it, from the outermost inwards
    number: int  # among the plan's commands
    at: Addresses


class Submission(NamedTuple):
    """Some of a plan's commands in a row. All but its `plan` tells it from the run's others."""

    plan: Plan
    within: tuple[int, ...]
    numbers: range
    at: Addresses
    trips: range | None = None  # if it is only these trips of one loop

    def dispatches(self) -> Iterator[Dispatch]:
        plan, within, numbers, at, trips = self
        for number in numbers:
            if not isinstance(loop := plan.commands[number], Repeat):
                yield Dispatch(plan, within, number, at)
                continue
            inside = (*within, *plan.labels[number].positions)
            for trip in trips or range(loop.trips or 0):
                yield from whole(loop.body, at.on_trip(plan, loop, trip), inside).dispatches()


def whole(plan: Plan, at: Addresses, within: tuple[int, ...] = ()) -> Submission:
    return Submission(plan, within, range(len(plan.commands)), at)


def with_pauses(
    submission: Submission, pause: Callable[[int | None], bool]
) -> Iterator[Submission]:
    """Cut a submission at its loops that pause.

    `pause` waits for the GPU, and returns the truth at an address there, or True if given None.
    """
    plan, within, numbers, at, _ = submission
    start = numbers.start
    for number in numbers:
        if not (isinstance(loop := plan.commands[number], Repeat) and loop.pauses):
            continue
        if start < number:
            yield submission._replace(numbers=range(start, number))
        start = number + 1
        if loop.trips and not loop.is_conditional and not loop.body.pauses:
            for first in range(0, loop.trips, loop.trips_at_once):
                pause(None)
                trips = range(first, min(first + loop.trips_at_once, loop.trips))
                yield submission._replace(numbers=range(number, start), trips=trips)
            continue
        inside = (*within, *plan.labels[number].positions)
        for trip in itertools.islice(itertools.count(), loop.trips):
            body = at.on_trip(plan, loop, trip)
            if not pause(body.loads[0] if loop.is_conditional else None):
                break
            yield from with_pauses(whole(loop.body, body, inside), pause)
    if start < numbers.stop:
        yield submission._replace(numbers=range(start, numbers.stop))
