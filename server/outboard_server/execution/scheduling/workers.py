"""Runs blocking work on threads, one call at a time for each workspace."""

import asyncio
import contextlib
import contextvars
import itertools
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from outboard_server.execution.profiling.recorder import QUEUE, phase
from outboard_server.execution.scheduling.callers import (
    CallInterrupt,
    current_caller,
    forget_frames,
)
from outboard_server.execution.scheduling.waiting import Waits

_Result = TypeVar("_Result")

# Threads are made on demand, and only each user's share limits them. With a limit on them all,
# one user's call could hold its workspace while it waits for a thread that others are using.
_MAX_THREADS = 1 << 20
_THREADS_PER_USER = 32
_LOOP_SECONDS = 0.001  # after which one pass of the event loop starts no more inline steps


class _Waiter(NamedTuple):
    user: str
    subject: Hashable
    admitted: asyncio.Future[None]


class Workers:
    """The thread pool, and a queue in front of each subject, such as a workspace.

    A call gets its subject and one of its user's threads together, and holds neither before.
    So a user who has no thread left blocks no workspace, and a call that waits for a busy
    workspace blocks none of its user's threads.
    """

    def __init__(self) -> None:
        self.waits = Waits()
        self._threads = ThreadPoolExecutor(_MAX_THREADS, "outboard-worker")
        self._running = 0
        self._busy_subjects: dict[Hashable, str] = {}  # with the user who has each
        self._busy_threads: Counter[str] = Counter()  # by user
        self._endings: dict[Hashable, asyncio.Future[None]] = {}  # for `after_own_work`
        # The ends of the calls that have a subject or wait for it, by user and subject.
        self._calls: dict[tuple[str, Hashable], set[asyncio.Future[None]]] = {}
        self._waiting: list[_Waiter] = []
        self._ticks = itertools.count(1)
        self._served_at: Counter[str] = Counter()  # by user, in ticks
        self._loop_due_at = math.inf  # finite while this pass of the loop runs inline steps

    async def run(self, work: Callable[[], _Result]) -> _Result:
        """Do work on a thread at once. The caller must bound how much of it there can be."""
        in_context = contextvars.copy_context().run  # This carries `current_caller` over.
        self._running += 1
        try:
            return await to_its_end(asyncio.wrap_future(self._threads.submit(in_context, work)))
        finally:
            self._running -= 1

    async def in_order(self, subject: Hashable, work: Callable[[], _Result]) -> _Result:
        """Do `work` after the caller's earlier work on a subject, such as a workspace."""
        async with self.exclusive(subject):
            return await self.run(work)

    async def in_share(self, work: Callable[[], _Result]) -> _Result:
        """Do work that needs no order, on one of the user's limited share of threads."""
        return await self.in_order(object(), work)

    @contextlib.asynccontextmanager
    async def exclusive(self, subject: Hashable) -> AsyncIterator[None]:
        """Keep others from a subject. Users who wait for the same one are served in rotation."""
        caller, loop = current_caller.get(), asyncio.get_running_loop()
        user, is_call = caller.account.user, isinstance(caller.holder, CallInterrupt)
        with self._counting_call(user, subject) if is_call else contextlib.nullcontext():
            if self._is_free(user, subject):
                self._take(user, subject)
            else:
                await self._wait(_Waiter(user, subject, loop.create_future()))
            try:
                yield
            finally:
                self._give_back(user, subject)

    async def after_own_calls(self, subject: Hashable) -> None:
        """Wait for the user's calls that now have a subject or wait for it, but not for a job."""
        for end in list(self._calls.get((current_caller.get().account.user, subject), ())):
            await self.waits.until(end)

    async def after_own_work(self, subject: Hashable) -> None:
        """Wait for the work that the caller's user has in progress on a subject, and no more."""
        caller = current_caller.get()
        if self._busy_subjects.get(subject) == caller.account.user:
            loop = asyncio.get_running_loop()
            await self.waits.until(self._endings.setdefault(subject, loop.create_future()))

    async def may_run_inline(self) -> bool:
        """Whether a step may run here on the event loop, which saves two handovers between threads.

        It may only while no thread is at work. Then it overtakes no other call, and no thread
        holds a lock that it needs.
        """
        if time.monotonic() > self._loop_due_at:
            await asyncio.sleep(0)
        if self._running or self._busy_subjects or (now := time.monotonic()) > self._loop_due_at:
            return False
        if self._loop_due_at == math.inf:
            self._loop_due_at = now + _LOOP_SECONDS
            asyncio.get_running_loop().call_soon(setattr, self, "_loop_due_at", math.inf)
        return True

    @contextlib.contextmanager
    def _counting_call(self, user: str, subject: Hashable) -> Iterator[None]:
        ends = self._calls.setdefault((user, subject), set())
        ends.add(end := asyncio.get_running_loop().create_future())
        try:
            yield
        finally:
            end.set_result(None)
            ends.remove(end)
            if not ends:
                del self._calls[user, subject]

    async def _wait(self, waiter: _Waiter) -> None:
        self._waiting.append(waiter)
        try:
            with phase(QUEUE):
                await self.waits.until(waiter.admitted)
        except BaseException:
            if waiter.admitted.done():  # It was admitted just as it gave up.
                self._give_back(waiter.user, waiter.subject)
            else:
                self._waiting.remove(waiter)
            raise

    def _is_free(self, user: str, subject: Hashable) -> bool:
        return subject not in self._busy_subjects and self._busy_threads[user] < _THREADS_PER_USER

    def _take(self, user: str, subject: Hashable) -> None:
        self._busy_subjects[subject] = user
        self._busy_threads[user] += 1
        self._served_at[user] = next(self._ticks)

    def _give_back(self, user: str, subject: Hashable) -> None:
        del self._busy_subjects[subject]
        if ended := self._endings.pop(subject, None):
            ended.set_result(None)
        self._busy_threads[user] -= 1
        while ready := [w for w in self._waiting if self._is_free(w.user, w.subject)]:
            waiter = min(ready, key=lambda waiter: self._served_at[waiter.user])
            self._waiting.remove(waiter)
            self._take(waiter.user, waiter.subject)
            waiter.admitted.set_result(None)


async def to_its_end(work: Awaitable[_Result]) -> _Result:
    """Await work that cannot be abandoned half way, such as a thread's.

    If the call is cancelled, this interrupts the work and still waits for it. So a call never ends
    while something is still using its memory, or could still commit in its name.
    """
    future = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        if caller := current_caller.get(None):
            caller.interrupt.cancel()
        while not future.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([future])
        if not future.cancelled():
            forget_frames(future.exception())
        raise
