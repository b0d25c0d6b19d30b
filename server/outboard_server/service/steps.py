"""One Run stream: reads steps ahead, so that a cancellation gets through, and answers in order."""

import asyncio
import functools
import math
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from outboard import limits, wire
from outboard.errors import CancelledError, InvalidArgumentError
from outboard.v1.service_pb2 import RunRequest, RunResponse
from outboard_kernels.backend import Buffer
from outboard_server.runtime.interrupt import Interrupt
from outboard_server.runtime.run import Options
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
            specs, arrays = await self._run(workspace, step)
        except Exception as exception:
            error = as_error(exception)
            failure = RunResponse.Failure(
                reason=f"REASON_{error.reason}", message=bounded_message(error)
            )
            await self._send(RunResponse(failure=failure))
            return False
        chunks = wire.chunks(arrays)
        await self._send(RunResponse(outputs=map(wire.encode_spec, specs), data=next(chunks)))
        for chunk in chunks:
            await self._send(RunResponse(data=chunk))
        return True

    async def _run(self, workspace: Workspace, step: _Step) -> tuple[list[Any], list[np.ndarray]]:
        """The outputs' specs, and those that are to be sent."""
        header, sessions = step.header, workspace.sessions
        inputs: list[np.ndarray | Buffer] = list(step.feeds)
        for position, held in sorted(header.held_inputs.items()):
            inputs.insert(position, sessions.find(held.session).get(held.number))
        holder = (
            sessions.find(header.hold_outputs.session) if header.HasField("hold_outputs") else None
        )
        if holder:
            holder.release(header.released)
        options = Options(header.owner, holder is not None, header.dry_run)
        run = functools.partial(
            workspace.run, header.handle, inputs, step.interrupt, options, header.repeats
        )
        outputs = await self._workers.in_order(workspace, run, step.interrupt)
        if holder is None:
            return outputs, outputs
        holder.hold(header.hold_outputs.number, outputs)
        return [buffer.spec for buffer in outputs], []

    def _is_full(self) -> bool:
        nbytes = sum(step.nbytes for step in self._unanswered)
        count = len(self._unanswered)
        return count >= _MAX_STEPS_AHEAD or (count > 1 and nbytes > _MAX_BYTES_AHEAD)

    def _cancel_all(self) -> None:
        for step in self._unanswered:
            step.interrupt.cancel()
