"""One Run stream: reads steps ahead, so that a cancellation gets through, and answers in order."""

import asyncio
import contextlib
import functools
import math
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass

import numpy as np

from outboard_protocol import limits, wire
from outboard_protocol.errors import CancelledError, Error, InvalidArgumentError, LimitError
from outboard_protocol.framing import Frame
from outboard_protocol.v1.service_pb2 import RunRequest, RunResponse
from outboard_server.execution.outputs import Outputs, Tensor
from outboard_server.execution.quotas.budget import Charge, Shortage
from outboard_server.execution.residency import ManagedTensor
from outboard_server.execution.scheduling.callers import Caller, current_caller
from outboard_server.execution.scheduling.interrupt import Interrupt, Stopping, forget_frames
from outboard_server.execution.scheduling.time_slices import WouldDelay
from outboard_server.service.admission import Authenticator, Principal
from outboard_server.service.answers import Answers
from outboard_server.service.effects import effects_of
from outboard_server.service.failures import as_error, bounded_message, unless_applied
from outboard_server.service.profiling import profiled
from outboard_server.service.transfers import Uploads
from outboard_server.state.executor import Step
from outboard_server.state.receipts import CallId
from outboard_server.state.runtime import Runtime
from outboard_server.state.transaction import Options
from outboard_server.state.workspace import Workspace

# With this much unanswered we stop reading, and flow control holds the client back.
_MAX_STEPS_AHEAD = 128
_MAX_BYTES_AHEAD = 256 << 20

_Requests = AsyncIterator[Frame[RunRequest]]


@dataclass
class _Step:
    header: RunRequest.Step
    interrupt: Interrupt
    feeds: list[np.ndarray]
    charge: Charge
    is_bundled: bool


class StepStream:
    def __init__(
        self,
        runtime: Runtime,
        authenticator: Authenticator,
        principal: Principal,
        write: Callable[[bytes], Awaitable[None]],
    ) -> None:
        self._runtime = runtime
        self._authenticator = authenticator
        self._principal = principal
        self._effects = effects_of(principal.account)
        self._answers = Answers(write)
        self._caller = current_caller.get()  # It holds the feeds; each step has a scope of its own.
        self._uploads = Uploads(runtime.room, principal.workspace("read"))
        self._arrived: asyncio.Queue[_Step | None] = asyncio.Queue()
        self._unanswered: deque[_Step] = deque()
        self._bytes_ahead = 0  # of their feeds
        self._answered = asyncio.Event()

    async def serve(self, requests: _Requests) -> None:
        reader = asyncio.create_task(self._read(requests))
        reader.add_done_callback(lambda _: self._arrived.put_nowait(None))
        try:
            succeeded = True
            while step := await self._arrived.get():
                if step.header.after_success and not succeeded:
                    step.interrupt.cancel(CancelledError("an earlier step failed"))
                nbytes = step.charge.nbytes
                succeeded = await self._answer(step)
                self._unanswered.popleft()
                self._bytes_ahead -= nbytes
                self._answered.set()
                del step  # or an idle stream would keep its feeds
            await self._answers.flush()
            if error := await reader:  # The stream itself was malformed.
                raise error
        finally:
            reader.cancel()
            self._answers.abandon()
            self._unanswered.clear()
            while not self._arrived.empty():
                self._arrived.get_nowait()

    async def _read(self, requests: _Requests) -> Exception | None:
        """Gives its error, since a task that raised would keep the feeds in its traceback."""
        try:
            await self._read_steps(requests)
        except asyncio.CancelledError as cancellation:
            forget_frames(cancellation)
        except Exception as error:
            return error
        return None

    async def _read_steps(self, requests: _Requests) -> None:
        async for request, data in requests:
            if request.more:
                await self._receive_bundle(_bundled_steps(request), memoryview(data))
            elif request.cancel:
                self._cancel_all()
            elif request.HasField("step"):
                await self._receive(request.step, data, requests)
            else:
                raise InvalidArgumentError("more bytes arrived than the declared shapes hold")
            await asyncio.sleep(0)  # an answer need not wait for the next read to be set up
            await self._until(self._has_room)

    async def _receive(
        self, header: RunRequest.Step, data: bytes | memoryview, rest: _Requests
    ) -> None:
        assembler, charge = await self._make_room_for(header)
        assembler.add(data)
        while assembler.missing and (request := await anext(rest, None)):
            if request.header.WhichOneof("header") or request.header.more:
                break
            assembler.add(request.data)
        self._enqueue(header, assembler.arrays(), charge, is_bundled=False)

    async def _receive_bundle(self, headers: list[RunRequest.Step], data: memoryview) -> None:
        for header in headers:
            await self._until(self._has_room)
            assembler, charge = await self._make_room_for(header)
            size = len(data) if header is headers[-1] else assembler.nbytes
            assembler.add(data[:size])
            data = data[size:]
            self._enqueue(header, assembler.arrays(), charge, is_bundled=True)

    async def _make_room_for(self, header: RunRequest.Step) -> tuple[wire.Assembler, Charge]:
        """Check a step's header, and allocate its feeds."""
        if not header.timeout >= 0:
            raise InvalidArgumentError(f"a timeout cannot be {header.timeout}")
        for name in filter(None, (header.owner, header.call.lane)):
            limits.check_name(name, "step's owner or lane")
        limits.check_feed_count(len(header.feeds))
        specs = [wire.decode_spec(spec) for spec in header.feeds]
        if self._unanswered:
            # Steps that merely wait must not take the memory that the one before them needs to run.
            account = self._principal.account
            limit = min(account.memory.limit, account.host.limit)
            room = limit // 8 - sum([spec.nbytes for spec in specs])
            await self._until(lambda: not self._unanswered or self._bytes_ahead < room)
        empty = self._runtime.devices.default.backend.empty_feed
        with contextlib.suppress(Shortage):
            return self._uploads.assembler_now(specs, empty)
        await self._until(lambda: not self._unanswered)
        patience = Interrupt(header.timeout or math.inf)
        try:
            with Caller(self._principal.account, patience, self._caller.holder):
                return await self._uploads.assembler(specs, empty)
        except Error as error:
            raise self._unless_applied(error, header) from None

    def _call_of(self, header: RunRequest.Step) -> CallId | None:
        sequence, number, acknowledged = (
            header.call.lane,
            header.call.number,
            header.call.acknowledged,
        )
        return (
            CallId(f"{self._principal.account.user}/{sequence}", number, acknowledged)
            if sequence
            else None
        )

    def _unless_applied(self, exception: Exception, header: RunRequest.Step) -> Exception:
        if (workspace := self._principal.workspace_if_any()) is None:
            return exception
        return unless_applied(exception, workspace, self._call_of(header), 1 + header.repeats)

    def _enqueue(
        self, header: RunRequest.Step, feeds: list[np.ndarray], charge: Charge, is_bundled: bool
    ) -> None:
        step = _Step(header, Interrupt(header.timeout or math.inf), feeds, charge, is_bundled)
        self._unanswered.append(step)
        self._bytes_ahead += charge.nbytes
        self._arrived.put_nowait(step)

    async def _answer(self, step: _Step) -> bool:
        """The outputs are charged until they have been sent."""
        account = self._principal.account
        with Caller(account, step.interrupt, self._caller.holder) as caller:
            try:
                outputs, seen = await self._run(step)
            except Stopping:  # The stream ends, so that the client sends the step again.
                await self._answers.flush()
                raise
            except Exception as exception:
                error = as_error(self._unless_applied(exception, step.header), "Run", account.user)
                failure = RunResponse.Failure(
                    reason=f"REASON_{error.reason}", message=bounded_message(error)
                )
                answer, arrays = RunResponse(failure=failure), []
            else:
                specs = [
                    wire.encode_spec(x.spec if isinstance(x, ManagedTensor) else x) for x in outputs
                ]
                answer = RunResponse(outputs=specs, seen=seen, committed=caller.commits > 0)
                arrays = [x for x in outputs if not isinstance(x, ManagedTensor)]
            finally:
                step.feeds = []
                self._caller.release(step.charge)
            await self._answers.send(answer, arrays, step.is_bundled)
        return not answer.HasField("failure")

    async def _run(self, step: _Step) -> tuple[list[Tensor], str]:
        """The outputs, and the mark of the workspace's state after the step."""
        header, principal = step.header, self._principal
        self._authenticator.require_valid(
            principal
        )  # a stream may outlive a token, a grant or a workspace
        user, workspace = principal.account.user, principal.workspace("read")
        sequence, number = header.call.lane, header.call.number
        options = Options(
            owner=header.owner,
            hold=header.HasField("hold_outputs"),
            dry=header.dry_run,
            repeats=header.repeats,
            call=self._call_of(header),
        )
        recording = self._effects.recording(sequence, number, current_caller.get(), workspace.lock)
        with recording, self._runtime.activities.tracking(user, workspace.path, step.interrupt):
            if header.HasField("profile"):
                start = functools.partial(self._take, workspace, step)
                return await profiled(header.profile, start, options)
            outputs, seen = await self._take(workspace, step, options)
        if options.hold:
            session = workspace.sessions.find(user, header.hold_outputs.session)
            session.hold(header.hold_outputs.number, outputs)
        return outputs.tensors, seen

    async def _take(
        self, workspace: Workspace, request: _Step, options: Options
    ) -> tuple[Outputs, str]:
        runtime, header, user = self._runtime, request.header, self._principal.account.user
        step = Step(runtime.executor, workspace, header.handle, options)

        async def as_writer() -> tuple[Outputs, str]:
            inputs = self._inputs(workspace, request)
            if not options.repeats and await runtime.workers.lend_loop():
                with contextlib.suppress(WouldDelay):
                    if answer := step.advance(inputs, brief=True):
                        return answer
            advance = functools.partial(step.advance, inputs)
            while (answer := await runtime.workers.in_order(workspace, advance)) is None:
                pass
            return answer

        async def as_reader() -> tuple[Outputs, str]:
            read = functools.partial(step.read, self._inputs(workspace, request))
            return await runtime.workers.in_order(
                (workspace, user), read
            )  # for their random streams

        if workspace.may_write(user):
            return await runtime.room.using(workspace, "change", as_writer)
        return await runtime.room.using(workspace, "read", as_reader)

    def _inputs(self, workspace: Workspace, step: _Step) -> list[Tensor]:
        """If the client has seen nothing that the workspace has lost."""
        header, sessions, user = step.header, workspace.sessions, self._principal.account.user
        workspace.history.require_includes(header.seen)
        inputs: list[Tensor] = list(step.feeds)
        for position in sorted(header.held_inputs):
            held = header.held_inputs[position]
            inputs.insert(position, sessions.find(user, held.session).get(held.number))
        if header.HasField("hold_outputs"):
            sessions.find(user, header.hold_outputs.session).release(header.released)
        return inputs

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._answered.clear()
            await self._answered.wait()

    def _has_room(self) -> bool:
        count = len(self._unanswered)
        return count < 2 or (count < _MAX_STEPS_AHEAD and self._bytes_ahead <= _MAX_BYTES_AHEAD)

    def _cancel_all(self) -> None:
        for step in self._unanswered:
            step.interrupt.cancel()


def _bundled_steps(request: RunRequest) -> list[RunRequest.Step]:
    if not request.HasField("step"):
        raise InvalidArgumentError("a message with `more` must have a `step`")
    if len(request.more) >= limits.MAX_BUNDLED_STEPS:
        raise LimitError(f"a message may hold {limits.MAX_BUNDLED_STEPS:,} steps")
    steps = [request.step, *request.more]
    limits.check_feed_count(sum([len(step.feeds) for step in steps]))
    return steps
