"""Takes all but brief work off the event loop, keeping each workspace's calls in order."""

import asyncio
import contextlib
import contextvars
import math
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from outboard_server.profiling.recorder import QUEUE, phase
from outboard_server.quotas.accounts import current_caller
from outboard_server.scheduling.interrupt import Interrupt
from outboard_server.state.workspace import Workspace

_Result = TypeVar("_Result")
_Lock = asyncio.Lock | asyncio.Semaphore

# Threads are made on demand, and a workspace runs on one at a time.
_MAX_THREADS = 1024
_THREADS_PER_USER = 32
_POLL_SECONDS = 0.05
_LOOP_SECONDS = 0.001  # after which one pass of the event loop starts no more brief work


class Workers:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_MAX_THREADS, "outboard-worker")
        self._shares: defaultdict[str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(_THREADS_PER_USER)
        )
        self._queues: weakref.WeakKeyDictionary[Hashable, asyncio.Lock] = (
            weakref.WeakKeyDictionary()
        )
        self._running: set[Future] = set()
        self._waiting = 0  # calls, for their queue or their share
        self._loop_due_at = math.inf  # while its present pass has brief work

    def start(self, work: Callable[[], _Result]) -> asyncio.Future[_Result]:
        in_context = contextvars.copy_context().run  # which says who is calling
        self._running.add(result := self._threads.submit(in_context, work))
        result.add_done_callback(self._running.discard)
        return asyncio.wrap_future(result)

    async def lend_loop(self) -> bool:
        """Whether brief work may be done here and now, which saves two handovers between threads.

        Only while there is no other work: then it overtakes nothing, and no thread holds a lock
        that it needs.
        """
        if time.monotonic() > self._loop_due_at:
            await asyncio.sleep(0)
        if self._running or self._waiting or (now := time.monotonic()) > self._loop_due_at:
            return False
        if self._loop_due_at == math.inf:
            self._loop_due_at = now + _LOOP_SECONDS
            asyncio.get_running_loop().call_soon(setattr, self, "_loop_due_at", math.inf)
        return True

    def is_idle(self, subject: Hashable) -> bool:
        """Then code on the event loop may touch it, until it next awaits."""
        return subject not in self._queues or not self._queues[subject].locked()

    async def in_order(
        self, subject: Hashable, work: Callable[[], _Result], interrupt: Interrupt | None = None
    ) -> _Result:
        """Do `work` after the earlier work on a subject, such as a workspace; or be interrupted."""
        queue = self._queues.get(subject) or self._queues.setdefault(subject, asyncio.Lock())
        return await self._holding([queue, self._callers_share()], work, interrupt)

    async def between_changes(self, workspace: Workspace, look: Callable[[], _Result]) -> _Result:
        """Look at a workspace in its order or, if that comes first, in a pause of a long run."""
        result: Future[_Result] = Future()

        def look_once() -> None:
            if not result.done() and result.set_running_or_notify_cancel():
                try:
                    result.set_result(look())
                except Exception as error:
                    result.set_exception(error)

        workspace.interludes.append(look_once)
        queued = asyncio.create_task(self.in_order(workspace, look_once))
        try:
            return await asyncio.wrap_future(result)
        finally:
            workspace.interludes.remove(look_once)
            queued.cancel()

    async def in_share(self, work: Callable[[], _Result]) -> _Result:
        """Do work that needs no order, but that a caller could ask for any amount of."""
        return await self._holding([self._callers_share()], work, None)

    def _callers_share(self) -> asyncio.Semaphore:
        """One user's many calls wait for this, not on threads that other users need."""
        caller = current_caller.get(None)
        return self._shares[caller.account.user if caller else ""]

    async def _holding(
        self, locks: Sequence[_Lock], work: Callable[[], _Result], interrupt: Interrupt | None
    ) -> _Result:
        self._waiting += 1
        try:
            with contextlib.ExitStack() as acquired:
                for lock in locks:
                    await _acquire(lock, interrupt)
                    acquired.callback(lock.release)
                result, held = self.start(work), acquired.pop_all()
        finally:
            self._waiting -= 1

        def release(_: object) -> None:
            held.close()
            result.exception()  # counts as seen, in case the caller has gone

        # A thread cannot be cancelled, so the next call waits for it even if this one is.
        result.add_done_callback(release)
        return await asyncio.shield(result)


async def _acquire(queue: _Lock, interrupt: Interrupt | None) -> None:
    if interrupt is None or not queue.locked():
        await queue.acquire()
        return
    turn = asyncio.create_task(queue.acquire())
    try:
        with phase(QUEUE):
            while not (await asyncio.wait([turn], timeout=_POLL_SECONDS))[0]:
                interrupt.check()
    except BaseException:
        if not turn.cancel():  # it came just too late
            queue.release()
        raise
