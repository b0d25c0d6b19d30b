"""Runs graphs on workspaces, at the current caller's expense. Its methods block."""

import time
from collections.abc import Sequence

from outboard.errors import GraphNotFoundError, ResultLostError, quoted
from outboard_kernels.program import Spec
from outboard_server.execution.device import Device, Devices
from outboard_server.execution.outputs import Outputs, Tensor
from outboard_server.execution.run import Run, State, describe
from outboard_server.graph.model import Function
from outboard_server.quotas.budget import Kind
from outboard_server.scheduling.callers import current_caller
from outboard_server.scheduling.turns import BriefTurn, Turn
from outboard_server.state.changes import Change, NewReceipt
from outboard_server.state.receipts import SMALL_OUTPUT_BYTES
from outboard_server.state.transaction import Complete, Options, ReadOnlyTransaction, Transaction
from outboard_server.state.workspace import Workspace

_REPEAT_SECONDS = 0.5


class Executor:
    def __init__(self, devices: Devices) -> None:
        self._devices = devices

    def register(self, workspace: Workspace, function: Function) -> None:
        """It does not block."""
        workspace.require_existence()
        self._device_for(workspace, function)
        memory = current_caller.get().account.memory
        with memory.charge(function.nbytes, "the graph", Kind.CACHED) as charge:
            workspace.graphs.put(function.handle, function, charge)

    def describe(
        self, workspace: Workspace, function: Function, feeds: Sequence[Spec], turn: Turn
    ) -> list[Spec]:
        """Needs no order."""
        workspace.require_current(function)
        return describe(workspace.contents.blobs, function, feeds, turn)

    def turn(self, workspace: Workspace, device: Device | None = None, brief: bool = False) -> Turn:
        """The caller's turn on a device, by default the workspace's."""
        caller = current_caller.get()

        def check() -> None:
            workspace.require_existence()
            caller.interrupt.check()

        kind = BriefTurn if brief else Turn
        return kind((device or workspace.home).turns, caller.account.user, check)

    def run(
        self,
        workspace: Workspace,
        function: Function,
        inputs: Sequence[Tensor],
        options: Options,
        complete: Complete = lambda change, outputs: change,
    ) -> Outputs:
        """One run, all or nothing, in the workspace's order."""
        workspace.require_current(function)
        state = Transaction(workspace, function, options, complete)
        return self._execute(workspace, state, function, inputs, options)

    def run_as_reader(
        self, workspace: Workspace, function: Function, inputs: Sequence[Tensor], options: Options
    ) -> tuple[Outputs, str]:
        """Gives the outputs, and the mark of the state that they come from."""
        caller, state = current_caller.get(), ReadOnlyTransaction(workspace, function, options)
        try:
            for _ in range(options.repeats):
                caller.release(self._execute(workspace, state, function, inputs, options))
            return self._execute(workspace, state, function, inputs, options), state.mark
        finally:
            caller.release(state.lease)

    def _execute(
        self,
        workspace: Workspace,
        state: State,
        function: Function,
        inputs: Sequence[Tensor],
        options: Options,
    ) -> Outputs:
        device = self._device_for(workspace, function)
        with self.turn(workspace, device, options.brief) as turn:
            return Run(device, turn, state, function, inputs, options.hold).execute()

    def _device_for(self, workspace: Workspace, function: Function) -> Device:
        return self._devices.named(function.device) if function.device else workspace.home


class Step:
    """A client's request to run a registered graph. However often it comes, it is applied once."""

    def __init__(
        self,
        executor: Executor,
        workspace: Workspace,
        handle: str,
        options: Options,
    ) -> None:
        self._executor = executor
        self._workspace = workspace
        self._handle = handle
        self._options = options
        self._done = 0  # of its runs
        # Once found, the graph is kept, since making room for the step may empty the cache.
        self._function = workspace.graphs.get(handle)

    def advance(self, inputs: Sequence[Tensor], brief: bool = False) -> tuple[Outputs, str] | None:
        """In the workspace's order. Gives the last outputs and the workspace's mark, once done.

        Many repeats take several calls, so that other clients get their turn in between.
        """
        workspace, caller, options = self._workspace, current_caller.get(), self._options
        if outputs := self._earlier_outputs():
            return outputs, workspace.history.mark
        function, pause_at = self._require_function(), time.monotonic() + _REPEAT_SECONDS
        options = options._replace(brief=True) if brief else options
        while True:
            outputs = self._executor.run(workspace, function, inputs, options, self._complete)
            self._done += 1
            if self._done > options.repeats:
                return outputs, workspace.history.mark
            caller.release(outputs)
            if time.monotonic() > pause_at:
                return None

    def read(self, inputs: Sequence[Tensor]) -> tuple[Outputs, str]:
        """Take the step for a user who may only read."""
        function = self._require_function()
        return self._executor.run_as_reader(self._workspace, function, inputs, self._options)

    def _require_function(self) -> Function:
        if self._function is None:
            raise GraphNotFoundError(f"no graph is registered as {quoted(self._handle)}")
        return self._function

    def _earlier_outputs(self) -> Outputs | None:
        """If an earlier copy of this call has done it all. If it did some runs, note how many."""
        receipts, options = self._workspace.receipts, self._options
        runs, outputs = receipts.find(options.call) or (0, None)
        if outputs and (runs > options.repeats or not runs):
            if not options.hold:  # After a restart, they come from a snapshot.
                outputs.tensors = [tensor.read() for tensor in outputs.as_stored()]
            return current_caller.get().hold(outputs)
        if outputs:
            outputs.release()
        if runs > options.repeats:
            raise ResultLostError("the call took effect, but its result is no longer kept")
        if not runs and receipts.is_overtaken(options.call):
            raise ResultLostError("its result is gone, and later steps have changed what it read")
        self._done = max(self._done, runs)
        return None

    def _complete(self, change: Change, outputs: Outputs) -> Change:
        """Add the step's receipt."""
        options = self._options
        if options.call is None:
            return change
        if change.is_revision:
            is_last = self._done == options.repeats
            return change._replace(
                receipt=NewReceipt(options.call, self._done + 1, outputs if is_last else None)
            )
        # It changed nothing. But sent again, it might find what later steps have changed.
        if options.hold or options.dry or options.repeats or outputs.nbytes > SMALL_OUTPUT_BYTES:
            return change
        return change._replace(receipt=NewReceipt(options.call, 0, outputs))
