"""The calls that are queued or running, for `outboard top` to show and for users to cancel."""

import contextlib
import itertools
import time
from collections.abc import Iterator
from typing import NamedTuple

from outboard_server.execution.scheduling.interrupt import Interrupt


class Activity(NamedTuple):
    number: int
    user: str
    workspace: str  # as "owner/name"
    started_at: float  # by time.monotonic
    interrupt: Interrupt


class Activities:
    def __init__(self) -> None:
        self.current: dict[int, Activity] = {}
        self._numbers = itertools.count(1)

    @contextlib.contextmanager
    def tracking(self, user: str, workspace: str, interrupt: Interrupt) -> Iterator[None]:
        number = next(self._numbers)
        self.current[number] = Activity(number, user, workspace, time.monotonic(), interrupt)
        try:
            yield
        finally:
            del self.current[number]
