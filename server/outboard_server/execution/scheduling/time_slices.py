"""Shares a device fairly: of the users who wait for it, the one who has had least time goes next.

Scheduling is cooperative. Work holds the device in a `TimeSlice`, and offers it to others at its
yield points.
"""

import contextlib
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

from outboard_server.execution.profiling.recorder import QUEUE, phase

_SLICE_SECONDS = 0.004  # After this long, work offers the device to others at a yield point.
_CREDIT_SECONDS = 0.05  # This is the most that a user gains by having been idle.
_POLL_SECONDS = 0.05  # A waiting run notices within this time that it was cancelled.
_MEMORY_POLL_SECONDS = 0.005
_RECENT_SECONDS = 10.0  # the time constant of a device's utilisation
# Between two steps of a pipeline its user is not waiting, and would lose the device each time. So
# the device is kept free this long for a user who is owed time and has been coming straight back.
_RETURN_SECONDS = 0.003

# An inline step runs on the event loop, where it delays every client. It may take longer if its
# user is alone, which means that nobody else has had the device for `_ALONE_AFTER_SECONDS`.
_INLINE_SECONDS_ALONE, _INLINE_SECONDS_SHARED, _ALONE_AFTER_SECONDS = 0.003, 0.0003, 1.0
# A kernel cannot stop half way. After an inline step of this length, none runs inline for so long
# that such overruns take only this share of all time.
_OVERRUN_SECONDS, _SHARE_OF_OVERRUNS = 0.02, 0.01


class WouldDelay(Exception):
    """An inline step would keep the event loop too long. It has changed nothing."""


class _Waiter(NamedTuple):
    user: str
    wake: threading.Condition


class Scheduler:
    """The queue in front of one device."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}  # the device time that each user has had in all
        self._lock = threading.Lock()
        self._waiting: list[_Waiter] = []
        self._is_taken = False
        self._no_inline_until = 0.0
        # Each user's virtual time. It grows with their device time, and jumps forward after a
        # pause, so that it is never far behind the latest virtual time of anyone.
        self._clocks: dict[str, float] = {}
        self._latest_clock = 0.0
        self._left_at: dict[str, float] = {}
        self._prompt: set[str] = set()  # the users who came straight back last time
        self._utilisation = self._released_at = 0.0

    def utilisation(self) -> float:
        """Return a moving average of the share of time for which the device was taken."""
        since = time.monotonic() - self._released_at
        return self._utilisation * math.exp(-since / _RECENT_SECONDS)

    def waiting(self) -> Counter[str]:
        """Count the runs that each user has in the queue."""
        return Counter(waiter.user for waiter in list(self._waiting))

    def inline_seconds(self, user: str) -> float:
        """Return how long a step of this user may now run inline, or raise if it may not."""
        with self._lock:
            now = time.monotonic()
            if self._is_taken or self._waiting or now < self._no_inline_until:
                raise WouldDelay
            lately = now - _ALONE_AFTER_SECONDS
            if not [other for other, at in self._left_at.items() if at > lately and other != user]:
                return _INLINE_SECONDS_ALONE
            if self._delay_for(user, lead=_SLICE_SECONDS):  # The queue must restore fairness.
                raise WouldDelay
            return _INLINE_SECONDS_SHARED

    def acquire(self, user: str, check: Callable[[], None], inline: bool = False) -> None:
        """Wait for the device. `check` raises to give up."""
        with self._lock:
            clock = max(self._clocks.get(user, 0), self._latest_clock - _CREDIT_SECONDS)
            away = time.monotonic() - self._left_at.pop(user, 0)
            if user in self._prompt and self._waiting and not self._is_taken:
                clock += min(away, _RETURN_SECONDS)  # They pay for the time that it was kept free.
            self._clocks[user] = clock
            (self._prompt.add if away < _RETURN_SECONDS else self._prompt.discard)(user)
            if self._is_taken or self._waiting or (not inline and self._delay_for(user)):
                self._wait(_Waiter(user, threading.Condition(self._lock)), check)
            self._is_taken = True
            self._latest_clock = max(self._latest_clock, self._clocks[user])

    def release(self, user: str, seconds: float, inline: bool = False) -> None:
        with self._lock:
            now = time.monotonic()
            self._clocks[user] += seconds
            self.seconds[user] = self.seconds.get(user, 0) + seconds
            self._utilisation = self.utilisation() + seconds / _RECENT_SECONDS
            self._is_taken, self._left_at[user], self._released_at = False, now, now
            if inline and seconds > _OVERRUN_SECONDS:
                self._no_inline_until = now + seconds / _SHARE_OF_OVERRUNS
            if self._waiting:
                self._next().wake.notify()

    def _wait(self, me: _Waiter, check: Callable[[], None]) -> None:
        self._waiting.append(me)
        if not self._is_taken:  # The next in line may have been waiting for this user to return.
            self._next().wake.notify()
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

    def _delay_for(self, user: str, lead: float = 0) -> float:
        """Return how long to keep the device free for users who are over `lead` behind this one."""
        now, clock = time.monotonic(), self._clocks.get(user, 0) - lead
        owed = [other for other in self._prompt if other != user and self._clocks[other] < clock]
        return max([0, *(self._left_at.get(other, 0) + _RETURN_SECONDS - now for other in owed)])

    def _next(self) -> _Waiter:
        return min(self._waiting, key=lambda waiter: self._clocks[waiter.user])


class TimeSlice:
    """One piece of work's hold on a device, for the length of a `with` block.

    An `inline` slice is on the event loop. It raises `WouldDelay` wherever another would wait.
    """

    def __init__(
        self, scheduler: Scheduler, user: str, check: Callable[[], None], inline: bool = False
    ) -> None:
        self.user = user
        self._scheduler = scheduler
        self._check = check  # It raises if the work should stop.
        self._inline = inline
        self._max_seconds = scheduler.inline_seconds(user) if inline else math.inf
        self._since: float | None = None
        self._earlier_seconds = 0.0

    @property
    def seconds(self) -> float:
        """The time for which it has held the device so far. Another thread may read it."""
        earlier, since = self._earlier_seconds, self._since
        return earlier if since is None else earlier + time.monotonic() - since

    def __enter__(self) -> Self:
        self._check()
        self._scheduler.acquire(self.user, self._check, self._inline)
        self._since = time.monotonic()
        return self

    def __exit__(self, *_: object) -> None:
        if self._since is not None:
            seconds, self._since = time.monotonic() - self._since, None
            self._earlier_seconds += seconds
            self._scheduler.release(self.user, seconds, self._inline)

    def yield_point(self) -> None:
        """Raise if the work should stop, and let others go first if its time is up."""
        self._check()
        if self._since is not None and time.monotonic() - self._since > _SLICE_SECONDS:
            with self.set_aside():
                pass

    def expect_delay(self, seconds: float = math.inf) -> None:
        """Announce work that will take so long, or by default any time."""
        if seconds > self._max_seconds:
            raise WouldDelay

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """Leave the device to others during work, or a wait, that does not need it."""
        self.expect_delay()
        self.__exit__()
        yield
        self.__enter__()

    def wait_for_memory(self) -> None:
        """Pause for a moment, in which other runs may end and free their memory."""
        with self.set_aside(), phase(QUEUE):
            time.sleep(_MEMORY_POLL_SECONDS)
