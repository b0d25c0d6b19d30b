"""A step: a client's request to run a registered graph, applied once however often it is sent."""

import contextlib
import functools
import time
from collections import Counter

import numpy as np

from outboard_protocol.errors import (
    GraphNotFoundError,
    InvalidArgumentError,
    ResultLostError,
    quoted,
)
from outboard_protocol.v1.service_pb2 import RunRequest
from outboard_server.execution.outputs import Outputs
from outboard_server.execution.residency import Tensor
from outboard_server.execution.scheduling.callers import current_caller
from outboard_server.execution.scheduling.time_slices import WouldDelay
from outboard_server.state.changes import Change, NewReceipt
from outboard_server.state.receipts import SMALL_OUTPUT_BYTES
from outboard_server.state.runtime import Runtime
from outboard_server.state.sessions import Held
from outboard_server.state.transaction import Options, ReadOnlyTransaction, Transaction
from outboard_server.state.workspace import Workspace

_REPEAT_SECONDS = 0.5  # After this long, a step with repeats lets other calls use the workspace.

Result = tuple[Outputs, str]  # the last run's outputs, and the workspace's revision id after it


class Step:
    def __init__(
        self,
        runtime: Runtime,
        workspace: Workspace,
        header: RunRequest.Step,
        feeds: list[np.ndarray],
        options: Options,
    ) -> None:
        self._runtime = runtime
        self._workspace = workspace
        self._header = header
        self._feeds = feeds
        self._options = options
        self._caller = current_caller.get()
        self._runs = 0  # how many of its runs have committed
        # The module is looked up now, since finding memory for the step may empty the cache.
        self._module = workspace.graphs.get(header.handle)
        if header.carried and self._module:
            self._module = self._module.carrying(header.carried)
            self._options = options._replace(carried=self._carried())

    async def take(self) -> Result:
        workspace, memory = self._workspace, self._runtime.memory
        if workspace.may_write(self._caller.account.user):
            return await memory.using(workspace, "change", self._take_as_writer)
        return await memory.using(workspace, "read", self._take_as_reader)

    async def _take_as_writer(self) -> Result:
        workers, inputs = self._runtime.workers, self._inputs()
        if not self._options.repeats and await workers.may_run_inline():
            with contextlib.suppress(WouldDelay):
                if result := self._advance(inputs, inline=True):
                    return result
        advance = functools.partial(self._advance, inputs)
        while (result := await workers.in_order(self._workspace, advance)) is None:
            pass
        return result

    def _advance(self, inputs: list[Tensor], inline: bool = False) -> Result | None:
        """Do the runs that are left, or return None after doing as many as it has time for."""
        workspace, options = self._workspace, self._options
        if outputs := self._resume():
            return outputs, workspace.history.revision_id
        if self._module is None:
            raise self._not_registered()
        pause_at = time.monotonic() + _REPEAT_SECONDS
        while True:
            transaction = Transaction(workspace, self._module, options, self._add_receipt)
            outputs = transaction.run(self._runtime.devices, inputs, inline)
            self._runs += 1
            if self._runs > options.repeats:
                return outputs, workspace.history.revision_id
            self._caller.release(outputs)
            if time.monotonic() > pause_at:
                return None

    def _resume(self) -> Outputs | None:
        """Carry on from any earlier copy of the call. Return its outputs if it had finished."""
        receipts, options = self._workspace.receipts, self._options
        runs, outputs = receipts.find(options.call) or (0, None)
        if outputs and (runs > options.repeats or not runs):
            if not options.hold:  # After a restart they come from a snapshot, as managed tensors.
                outputs.tensors = [tensor.read() for tensor in outputs.as_managed()]
            return self._caller.hold(outputs)
        if outputs:
            outputs.release()
        if runs > options.repeats:
            raise ResultLostError("the call took effect, but its result is no longer kept")
        if not runs and receipts.is_overtaken(options.call):
            raise ResultLostError("its result is gone, and later steps have changed what it read")
        self._runs = max(self._runs, runs)
        return None

    def _add_receipt(self, change: Change, outputs: Outputs) -> Change:
        options = self._options
        if options.call is None:
            return change
        if change.is_revision:
            kept = outputs if self._runs == options.repeats else None
            return change._replace(receipt=NewReceipt(options.call, self._runs + 1, kept))
        # The step changed nothing. But if it were run again, it might read what later steps have
        # written, so a small result is kept for it all the same.
        if options.hold or options.dry or options.repeats or outputs.nbytes > SMALL_OUTPUT_BYTES:
            return change
        return change._replace(receipt=NewReceipt(options.call, 0, outputs))

    async def _take_as_reader(self) -> Result:
        devices, inputs = self._runtime.devices, self._inputs()

        def read() -> Result:
            if self._module is None:
                raise self._not_registered()
            transaction = ReadOnlyTransaction(self._workspace, self._module, self._options)
            try:
                for _ in range(self._options.repeats):
                    self._caller.release(transaction.run(devices, inputs))
                return transaction.run(devices, inputs), transaction.revision_id
            finally:
                self._caller.release(transaction.lease)

        # One reader's steps go one at a time, since they advance the same random streams.
        subject = self._workspace, self._caller.account.user
        return await self._runtime.workers.in_order(subject, read)

    def _inputs(self) -> list[Tensor]:
        """Return the feeds and held tensors, or raise if a crash undid what the client has seen."""
        header, sessions, user = self._header, self._workspace.sessions, self._caller.account.user
        self._workspace.history.require_includes(header.seen)
        inputs: list[Tensor] = list(self._feeds)
        for position in sorted(header.held_inputs):
            inputs.insert(position, self._held(position).tensor)
        if header.HasField("hold_outputs"):
            sessions.find(user, header.hold_outputs.session).release(header.released)
        return inputs

    def _held(self, position: int) -> Held:
        name = self._header.held_inputs[position]
        session = self._workspace.sessions.find(self._caller.account.user, name.session)
        return session.get(name.number)

    def _carried(self) -> list[Held]:
        count, options = self._header.carried, self._options
        if options.hold or options.dry or options.repeats:
            raise InvalidArgumentError(
                "a step that carries can have no repeats, dry_run, hold_outputs or profile"
            )
        held = {position: self._held(position) for position in self._header.held_inputs}
        uses = Counter(each.tensor for each in held.values())
        for position in range(count):
            if position not in held or uses[held[position].tensor] > 1:
                raise InvalidArgumentError(
                    f"the carried input {position} must be a held tensor that is no other input"
                )
        return [held[position] for position in range(count)]

    def _not_registered(self) -> GraphNotFoundError:
        return GraphNotFoundError(f"no graph is registered as {quoted(self._header.handle)}")
