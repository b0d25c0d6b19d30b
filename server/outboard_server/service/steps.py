"""One Run stream: reads steps ahead, so that a cancellation gets through, and answers in order."""

import asyncio
import functools
import math
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field

import numpy as np

from outboard import limits, wire
from outboard.errors import CancelledError, InvalidArgumentError
from outboard.v1.service_pb2 import RunRequest, RunResponse
from outboard_server.runtime.interrupt import Interrupt
from outboard_server.runtime.workspace import Workspace
from outboard_server.service.failures import as_error, bounded_message
from outboard_server.service.transfers import assembler_for
from outboard_server.service.workers import Workers

# With this much unanswered we stop reading, and flow control holds the client back.
_MAX_STEPS_AHEAD = 128
_MAX_BYTES_AHEAD = 256 << 20


@dataclass
class _Step:
    header: RunRequest.Step
    interrupt: Interrupt
    feeds: list[np.ndarray] = field(default_factory=list)
    nbytes: int = 0


class StepStream:
    def __init__(
        self,
        find_workspace: Callable[[], Workspace],
        workers: Workers,
        send: Callable[[RunResponse], Awaitable[None]],
    ) -> None:
        self._find_workspace = find_workspace  # for each step: a stream may outlive a workspace
        self._workers = workers
        self._send = send
        self._arrived: asyncio.Queue[_Step | None] = asyncio.Queue()
        self._unanswered: deque[_Step] = deque()
        self._answered = asyncio.Event()

    async def serve(self, requests: AsyncIterator[RunRequest]) -> None:
        reader = asyncio.create_task(self._read(requests))
        reader.add_done_callback(lambda _: self._arrived.put_nowait(None))
        try:
            succeeded = True
            while step := await self._arrived.get():
                if step.header.after_success and not succeeded:
                    step.interrupt.cancel(CancelledError("an earlier step failed"))
                succeeded = await self._answer(step)
                self._unanswered.popleft()
                self._answered.set()
                del step  # or an idle stream would keep its feeds
            await reader  # for the error, if the stream itself was malformed
        finally:
            reader.cancel()
            self._cancel_all()

    async def _read(self, requests: AsyncIterator[RunRequest]) -> None:
        async for request in requests:
            if request.cancel:
                self._cancel_all()
                continue
            if not request.HasField("step"):
                raise InvalidArgumentError("more bytes arrived than the declared shapes hold")
            self._unanswered.append(await self._receive(request, requests))
            self._arrived.put_nowait(self._unanswered[-1])
            while self._is_full():
                self._answered.clear()
                await self._answered.wait()

    async def _receive(self, first: RunRequest, rest: AsyncIterator[RunRequest]) -> _Step:
        if not first.step.timeout >= 0:
            raise InvalidArgumentError(f"a timeout cannot be {first.step.timeout}")
        if first.step.owner:
            limits.check_name(first.step.owner, "step owner")
        assembler = assembler_for(first.step.feeds)
        assembler.add(first.data)
        while assembler.missing and (request := await anext(rest, None)):
            if request.WhichOneof("header"):
                break
            assembler.add(request.data)
        interrupt = Interrupt(first.step.timeout or math.inf)
        return _Step(first.step, interrupt, assembler.arrays(), assembler.nbytes)

    async def _answer(self, step: _Step) -> bool:
        try:
            workspace = self._find_workspace()
            header = step.header
            run = functools.partial(
                workspace.run,
                header.handle,
                step.feeds,
                step.interrupt,
                header.owner,
                header.repeats,
            )
            outputs = await self._workers.in_order(workspace, run, step.interrupt)
        except Exception as exception:
            error = as_error(exception)
            failure = RunResponse.Failure(
                reason=f"REASON_{error.reason}", message=bounded_message(error)
            )
            await self._send(RunResponse(failure=failure))
            return False
        chunks = wire.chunks(outputs)
        await self._send(RunResponse(outputs=map(wire.encode_spec, outputs), data=next(chunks)))
        for chunk in chunks:
            await self._send(RunResponse(data=chunk))
        return True

    def _is_full(self) -> bool:
        nbytes = sum(step.nbytes for step in self._unanswered)
        count = len(self._unanswered)
        return count >= _MAX_STEPS_AHEAD or (count > 1 and nbytes > _MAX_BYTES_AHEAD)

    def _cancel_all(self) -> None:
        for step in self._unanswered:
            step.interrupt.cancel()
