"""Queues the calls that change nothing, and serves each queue in runs of one call or of several."""

import asyncio
import contextlib
import contextvars
import functools
import hashlib
import weakref
from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np

from outboard_protocol.errors import QuotaError, quoted
from outboard_server.compiler.graph.module import Module
from outboard_server.execution.device import Devices
from outboard_server.execution.quotas.accounts import Account
from outboard_server.execution.quotas.budget import Kind
from outboard_server.execution.scheduling.callers import Caller, current_caller
from outboard_server.execution.scheduling.time_slices import WouldDelay
from outboard_server.execution.scheduling.workers import Workers
from outboard_server.state.batching.batch import Batch
from outboard_server.state.batching.queues import Queue, Request
from outboard_server.state.batching.reading import Answer, HasEffects, Reading
from outboard_server.state.reclaim import MemoryManager
from outboard_server.state.transaction import ReadOnlyTransaction
from outboard_server.state.workspace import Workspace

MAX_WAITING = 1024  # of one user's calls in one workspace

_REMEMBERED_QUEUES = 4096
_POLL_SECONDS = 0.1  # A waiting call notices within this time that it was cancelled.


class Batcher:
    """Runs one user's read-only calls in a workspace one run at a time, beside its writers.

    So they take one thread and one place in the device's queue, however many they are.
    """

    def __init__(
        self, devices: Devices, workers: Workers, memory: MemoryManager, max_batch: int
    ) -> None:
        self.max_batch = max_batch
        self.runs: Counter[int] = Counter()  # of queued calls, by how many calls each served
        self.waiting: Counter[tuple[Workspace, str]] = Counter()  # by workspace and user
        self._devices, self._workers, self._memory = devices, workers, memory
        self._has_effects = weakref.WeakKeyDictionary[Module, bool]()
        self._queue: Callable[..., Queue] = functools.lru_cache(_REMEMBERED_QUEUES)(
            lambda *_: Queue()
        )

    async def call(self, workspace: Workspace, module: Module, feeds: list[np.ndarray]) -> Answer:
        """Run a module on one whole state of a workspace, for the current caller.

        The caller has been charged for the feeds, and may use the workspace. This loads it, and
        does not wait for its writers. It raises StaleGraphError if that state no longer has the
        versions of models and functions that the module assumes, and PermissionDeniedError if the
        module assigns a blob. Modules with one handle must be equal.
        """

        def read(inline: bool = False) -> Answer:
            transaction = ReadOnlyTransaction(workspace, module)
            return Answer.of(transaction, transaction.run(self._devices, feeds, inline))

        async def attempt() -> Answer:
            if await self._workers.may_run_inline():
                with contextlib.suppress(WouldDelay):
                    return read(inline=True)
            if answer := await self.call_in_batch(workspace, module, feeds):
                return answer
            with self._waiting_in(workspace) as subject:
                return await self._workers.in_order(subject, read)

        self.expect(module)
        return await self._memory.using(workspace, "read", attempt)

    def expect(self, module: Module) -> None:
        """Take a module to have no effects, until a run shows that it assigns or draws."""
        self._has_effects.setdefault(module, False)

    async def call_in_batch(
        self, workspace: Workspace, module: Module, feeds: list[np.ndarray]
    ) -> Answer | None:
        """Like `call`, in a loaded workspace. Return None unless the module has no effects."""
        if self.max_batch == 1 or self._has_effects.get(module, True):
            return None
        caller = current_caller.get()
        # A call may have thousands of feeds, so the key has only a digest of their specs.
        specs = hashlib.sha256(repr([(x.dtype.num, x.shape) for x in feeds]).encode()).digest()
        queue = self._queue(weakref.ref(workspace), caller.account.user, module.handle, specs)
        with self._waiting_in(workspace):
            queue.waiting.append(request := Request(module, tuple(feeds), self.max_batch))
            queue.server = queue.server or asyncio.create_task(
                self._serve(workspace, caller.account, queue), context=contextvars.Context()
            )
            try:
                while not request.outcome.done():
                    await asyncio.wait([request.outcome], timeout=_POLL_SECONDS)
                    caller.interrupt.check()
                if (answer := request.outcome.result()) is None:
                    return await self._call_alone(workspace, queue, request)
            finally:
                request.feeds = ()
                request.has_left.set()
        outputs, memory = caller.hold(answer.outputs), caller.account.memory
        outputs.charges.append(memory.charge(outputs.nbytes, "", Kind.IN_TRANSIT, caller.holder))
        return answer

    async def _call_alone(self, workspace: Workspace, queue: Queue, call: Request) -> Answer | None:
        reading = Reading(workspace, call.module)
        try:
            outputs = await self._workers.run(lambda: reading.run(self._devices, call.feeds))
        except HasEffects:
            self._has_effects[call.module] = True
            return None
        self.runs[1] += 1
        queue.seconds_per_call = reading.seconds
        return Answer.of(reading, outputs)

    async def _serve(self, workspace: Workspace, account: Account, queue: Queue) -> None:
        """Empty a queue. Each run takes the calls that have come by the time it can start."""
        try:
            with Caller(account):
                while queue.waiting:
                    async with self._workers.exclusive((workspace, account.user)):
                        await self._serve_next(workspace, queue)
        finally:
            queue.server = None

    async def _serve_next(self, workspace: Workspace, queue: Queue) -> None:
        calls, size = queue.take()
        if size == 1:  # It runs in its own scope, where it is cancelled and finds memory as usual.
            calls[0].outcome.set_result(None)
            await calls[0].has_left.wait()
        elif size and await Batch(workspace, queue, calls, size).answer(
            self._devices, self._workers
        ):
            self.runs[len(calls)] += 1

    @contextlib.contextmanager
    def _waiting_in(self, workspace: Workspace) -> Iterator[tuple[Workspace, str]]:
        user = current_caller.get().account.user
        if self.waiting[subject := (workspace, user)] >= MAX_WAITING:
            raise QuotaError(
                f"{user} has {MAX_WAITING:,} calls waiting in {quoted(workspace.path)} already; "
                "try again later"
            )
        self.waiting[subject] += 1
        try:
            yield subject
        finally:
            self.waiting -= Counter([subject])
