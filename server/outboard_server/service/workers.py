"""Takes work off the event loop, keeping each workspace's calls in order."""

import asyncio
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from outboard_server.runtime.interrupt import Interrupt
from outboard_server.runtime.workspace import Workspace

_Result = TypeVar("_Result")

# Threads are made on demand, and a workspace runs on one at a time.
_MAX_THREADS = 256
_POLL_SECONDS = 0.05


class Workers:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_MAX_THREADS, "outboard-worker")
        self._queues: weakref.WeakKeyDictionary[Workspace, asyncio.Lock] = (
            weakref.WeakKeyDictionary()
        )

    def start(self, work: Callable[[], _Result]) -> asyncio.Future[_Result]:
        return asyncio.get_running_loop().run_in_executor(self._threads, work)

    async def in_order(
        self, workspace: Workspace, work: Callable[[], _Result], interrupt: Interrupt | None = None
    ) -> _Result:
        """Do `work` after the workspace's earlier calls, unless interrupted while waiting."""
        queue = self._queues.get(workspace) or self._queues.setdefault(workspace, asyncio.Lock())
        if interrupt and queue.locked():
            await _acquire(queue, interrupt)
        else:
            await queue.acquire()
        result = self.start(work)

        def release(_: object) -> None:
            queue.release()
            result.exception()  # counts as seen, in case the caller has gone

        # A thread cannot be cancelled, so the next call waits for it even if this one is.
        result.add_done_callback(release)
        return await asyncio.shield(result)


async def _acquire(queue: asyncio.Lock, interrupt: Interrupt) -> None:
    turn = asyncio.create_task(queue.acquire())
    try:
        while not (await asyncio.wait([turn], timeout=_POLL_SECONDS))[0]:
            interrupt.check()
    except BaseException:
        if not turn.cancel():  # it came just too late
            queue.release()
        raise
