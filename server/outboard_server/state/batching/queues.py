"""The calls that could share a run, and the choice of those that share the next."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from outboard_server.compiler.graph.module import Module
from outboard_server.state.batching.reading import Answer

_BATCH_SECONDS = 0.5  # A batch has no more calls than the last run's pace gets done in this time.
_PADDING = 1 / 8  # With more than this share of padding, a smaller batch is the better one.


@dataclass(eq=False)
class Request:
    module: Module
    feeds: Sequence[np.ndarray]
    largest: int  # the size of the largest batch that it may lead
    # It gets its answer, for which it has yet to pay, or None when it is to run alone.
    outcome: asyncio.Future[Answer | None] = field(default_factory=asyncio.Future)
    has_left: asyncio.Event = field(default_factory=asyncio.Event)


class Queue:
    """One user's calls of one module with equal specs in one workspace, and how its runs went."""

    def __init__(self) -> None:
        self.waiting: list[Request] = []
        self.server: asyncio.Task[None] | None = None  # while any wait
        self.late: set[asyncio.Task[Any]] = set()  # the batches that their calls have given up on
        self.is_refused = False  # whether vmap cannot make one pass of the module
        self.compiled = {1}  # the sizes that have run
        self.seconds_per_call = math.inf  # So calls go alone until one has succeeded.

    def take(self) -> tuple[list[Request], int]:
        """Remove the calls of the next run. Return them and its size, which includes padding."""
        if not (waiting := [each for each in self.waiting if not each.has_left.is_set()]):
            self.waiting = []
            return [], 0
        in_time = _BATCH_SECONDS / max(self.seconds_per_call, 1e-6)
        most = 1 if self.is_refused else min(len(waiting) / (1 - _PADDING), in_time)
        size = min(_power_of_two(most), waiting[0].largest)
        if self.late:  # One size is compiled at a time.
            size = max(each for each in self.compiled if each <= size)
        self.waiting = waiting[size:]
        return waiting[:size], size

    def put_back(self, requests: Sequence[Request], below: float = math.inf) -> None:
        """Let these go first, in batches that are smaller than `below`."""
        for request in requests:
            if request.largest >= below:
                request.largest = _power_of_two(below - 1)
        self.waiting[:0] = requests


def _power_of_two(at_most: float) -> int:
    return 1 << int(math.log2(max(1, at_most)))
