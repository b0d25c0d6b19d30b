"""One run for several calls. It answers those that it can, and puts the others back."""

import asyncio
import logging

import numpy as np

from outboard_protocol import errors
from outboard_server.execution.device import Devices
from outboard_server.execution.outputs import Outputs
from outboard_server.execution.scheduling.callers import (
    Caller,
    Interrupt,
    current_caller,
    forget_frames,
)
from outboard_server.execution.scheduling.workers import Workers
from outboard_server.state.batching.mapping import mapped
from outboard_server.state.batching.queues import Queue, Request
from outboard_server.state.batching.reading import Answer, HasEffects, Reading
from outboard_server.state.foreign import NotLoaded
from outboard_server.state.workspace import Workspace

logger = logging.getLogger("outboard")

# Calls wait this long for their batch to be compiled, and then this long for it to compute.
_COMPILING_SECONDS, _COMPUTING_SECONDS = 0.1, 2.0
_TIMEOUT = 1200.0  # for a batch that is compiled while nobody waits
_POLL_SECONDS = 0.025

# These say nothing of whether the module can be batched.
_PASSING_ERRORS = (
    *(errors.OutOfMemoryError, MemoryError, errors.CancelledError, errors.PermissionDeniedError),
    *(errors.StaleGraphError, errors.NotFoundError, NotLoaded, HasEffects),
)


class Batch:
    """It has a scope of its own, so that it outlives any call that is cancelled."""

    def __init__(self, workspace: Workspace, queue: Queue, calls: list[Request], size: int) -> None:
        self._queue, self._calls, self._size = queue, calls, size
        self._feeds = [call.feeds for call in calls] + [calls[0].feeds] * (size - len(calls))
        self._reading = Reading(workspace, mapped(calls[0].module, size))
        self._caller = Caller(current_caller.get().account, Interrupt(_TIMEOUT))

    async def answer(self, devices: Devices, workers: Workers) -> bool:
        """Return whether the run gave its results."""
        queue, calls, reading = self._queue, self._calls, self._reading
        run = asyncio.create_task(self._run(devices, workers))
        while not (await asyncio.wait([run], timeout=_POLL_SECONDS))[0]:
            if reading.seconds > _COMPUTING_SECONDS:  # One of its calls may never end.
                self._caller.interrupt.cancel()
                queue.put_back(calls, below=self._size)
            elif reading.seconds_compiling > _COMPILING_SECONDS:
                reading.only_compiles = True
                queue.compiled.discard(self._size)
                queue.put_back(calls)
            else:
                continue
            queue.late.add(run)
            run.add_done_callback(queue.late.remove)
            return False
        if (answers := run.result()) is None:
            queue.put_back(calls, below=self._size)
            return False
        queue.compiled.add(self._size)
        queue.seconds_per_call = reading.seconds / self._size
        for call, answer in zip(calls, answers, strict=True):
            if answer:
                call.outcome.set_result(answer)
        # A call that has failed a guard runs alone, and so gets exactly its own error.
        queue.put_back([call for call in calls if not call.outcome.done()], below=2)
        return True

    async def _run(self, devices: Devices, workers: Workers) -> list[Answer | None] | None:
        try:
            with self._caller:
                return await workers.run(lambda: self._compute(devices))
        except Exception as error:
            if not (self._reading.is_compiled or isinstance(error, _PASSING_ERRORS)):
                self._queue.is_refused = True
            if not isinstance(error, (errors.Error, *_PASSING_ERRORS)):
                logger.error("a batch failed unexpectedly", exc_info=error)
            forget_frames(error)
            return None

    def _compute(self, devices: Devices) -> list[Answer | None]:
        self._caller.charge(self._size * sum(x.nbytes for x in self._feeds[0]), "the batch")
        empty = devices.default.backend.empty_feed
        stacks = [
            np.stack(column, out=empty((self._size, *column[0].shape), column[0].dtype))
            for column in zip(*self._feeds, strict=True)
        ]
        self._feeds = []
        outputs = self._reading.run(devices, stacks)
        self._caller.charge(outputs.nbytes)  # Rows are copied, so that none keeps the others alive.
        *results, is_valid = map(np.asarray, outputs.tensors)
        return [
            Answer.of(self._reading, Outputs([np.array(y[k]) for y in results], []))
            if valid
            else None
            for k, valid in enumerate(is_valid[: len(self._calls)])
        ]
