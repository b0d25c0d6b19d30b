"""Fair turns on a device: of the users who wait, the one who has had least time goes next."""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self, TypeVar

from outboard_server.execution.profiling.recorder import QUEUE, phase

_SLICE_SECONDS = 0.004  # after which a turn is offered to others, at its next yield point
_CREDIT_SECONDS = 0.05  # the most that a user gains by having been idle
_POLL_SECONDS = 0.05  # how soon a waiting run notices that it was cancelled
# Between two steps of a pipeline the user is briefly not waiting, and would lose each such turn.
_RETURN_SECONDS = 0.003
_COMPANY_SECONDS = 1.0  # for which a user who has left the device still counts as sharing it
_OVERRUN_SECONDS, _SHARE_OF_OVERRUNS = 0.02, 0.01
_WAIT_FOR_ROOM_SECONDS = 0.005

_Room = TypeVar("_Room")


class WouldDelay(Exception):
    """Work in a `InlineSlice` cannot be done at once. It has changed nothing."""


class _Waiter(NamedTuple):
    user: str
    wake: threading.Condition


class Scheduler:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}  # that each user has had in all
        self.no_brief_until = 0.0
        self._lock = threading.Lock()
        self._waiting: list[_Waiter] = []
        self._is_taken = False
        self._clocks: dict[str, float] = {}  # like `seconds`, but idleness does not pile up
        self._front = 0.0
        self._left_at: dict[str, float] = {}
        self._prompt: set[str] = set()  # who came straight back last time

    def waiting(self) -> Counter[str]:
        """How many runs each user has in the queue."""
        return Counter(waiter.user for waiter in list(self._waiting))

    def allow_brief(self, user: str) -> bool:
        """Whether the device is free, nobody else has wanted it lately, and no overrun bars it."""
        with self._lock:
            if (now := time.monotonic()) < self.no_brief_until:
                return False
            lately = now - _COMPANY_SECONDS
            others = [other for other, at in self._left_at.items() if at > lately and other != user]
            return not (self._is_taken or self._waiting or others)

    def acquire(self, user: str, check: Callable[[], None]) -> None:
        """Wait for the device. `check` raises to give up."""
        with self._lock:
            self._clocks[user] = max(self._clocks.get(user, 0), self._front - _CREDIT_SECONDS)
            away = time.monotonic() - self._left_at.pop(user, 0)
            if user in self._prompt and self._waiting and not self._is_taken:
                self._clocks[user] += min(away, _RETURN_SECONDS)  # the device was kept for them
            (self._prompt.add if away < _RETURN_SECONDS else self._prompt.discard)(user)
            if self._is_taken or self._waiting or self._delay_for(user):
                self._wait(_Waiter(user, threading.Condition(self._lock)), check)
            self._is_taken, self._front = True, max(self._front, self._clocks[user])

    def release(self, user: str, seconds: float) -> None:
        with self._lock:
            self._clocks[user] += seconds
            self.seconds[user] = self.seconds.get(user, 0) + seconds
            self._is_taken, self._left_at[user] = False, time.monotonic()
            self._wake_next()

    def _wait(self, me: _Waiter, check: Callable[[], None]) -> None:
        self._waiting.append(me)
        try:
            while True:
                is_next = not self._is_taken and self._next() is me
                if is_next and not (delay := self._delay_for(me.user)):
                    return
                with phase(QUEUE):
                    me.wake.wait(delay if is_next else _POLL_SECONDS)
                check()
        finally:
            self._waiting.remove(me)

    def _delay_for(self, user: str) -> float:
        """How long to leave the device free for a user who is owed time and about to return."""
        if not (others := self._prompt - {user}):
            return 0
        now, clock = time.monotonic(), self._clocks[user]
        owed = (other for other in others if self._clocks[other] < clock)
        return max((0, *(self._left_at.get(other, 0) + _RETURN_SECONDS - now for other in owed)))

    def _next(self) -> _Waiter:
        return min(self._waiting, key=lambda waiter: self._clocks[waiter.user])

    def _wake_next(self) -> None:
        if self._waiting:
            self._next().wake.notify()


class TimeSlice:
    """One piece of work's hold on a device, which it offers to others at each `yield_point`."""

    def __init__(self, scheduler: Scheduler, user: str, check: Callable[[], None]) -> None:
        self._scheduler = scheduler
        self.user = user
        self.check = check  # It raises if the work should stop.
        self._since: float | None = None

    def __enter__(self) -> Self:
        self.check()
        self._scheduler.acquire(self.user, self.check)
        self._since = time.monotonic()
        return self

    def __exit__(self, *_: object) -> None:
        if self._since is not None:
            self._scheduler.release(self.user, time.monotonic() - self._since)
            self._since = None

    def yield_point(self) -> None:
        self.check()
        if self._since is not None and time.monotonic() - self._since > _SLICE_SECONDS:
            self.expect_delay()
            self.__exit__()
            self.__enter__()

    def expect_delay(self) -> None:
        """Called before whatever may take long, or wait."""

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """For work, or a wait, that does not need the device."""
        self.expect_delay()
        self.__exit__()
        yield
        self.__enter__()

    def wait_for(self, take_room: Callable[[], _Room | None]) -> _Room:
        """Try until other runs have left the memory that `take_room` needs."""
        while (room := take_room()) is None:
            with self.set_aside(), phase(QUEUE):
                time.sleep(_WAIT_FOR_ROOM_SECONDS)
        return room


class InlineSlice(TimeSlice):
    """A turn on the event loop, which all clients wait for. It gives up rather than delay them."""

    def __enter__(self) -> Self:
        if not self._scheduler.allow_brief(self.user):
            raise WouldDelay
        return super().__enter__()

    def __exit__(self, *_: object) -> None:
        """A kernel cannot give up half way, so overruns are kept to a small share of all time."""
        if self._since is not None and (took := time.monotonic() - self._since) > _OVERRUN_SECONDS:
            self._scheduler.no_brief_until = self._since + took / _SHARE_OF_OVERRUNS
        super().__exit__()

    def expect_delay(self) -> None:
        raise WouldDelay
