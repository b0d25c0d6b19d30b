"""Runs graphs on workspaces, at the current caller's expense. Its methods block."""

import time
from collections.abc import Sequence

from outboard_kernels.program import Spec
from outboard_protocol.errors import GraphNotFoundError, ResultLostError, quoted
from outboard_server.compiler.graph.model import Module
from outboard_server.execution.device import Device, Devices
from outboard_server.execution.outputs import Outputs, Tensor
from outboard_server.execution.quotas.budget import Kind
from outboard_server.execution.run import Run, State, describe
from outboard_server.execution.scheduling.callers import current_caller
from outboard_server.execution.scheduling.time_slices import InlineSlice, TimeSlice
from outboard_server.state.changes import Change, NewReceipt
from outboard_server.state.receipts import SMALL_OUTPUT_BYTES
from outboard_server.state.transaction import Complete, Options, ReadOnlyTransaction, Transaction
from outboard_server.state.workspace import Workspace

_REPEAT_SECONDS = 0.5


class Executor:
    def __init__(self, devices: Devices) -> None:
        self._devices = devices

    def register(self, workspace: Workspace, module: Module) -> None:
        """It does not block."""
        workspace.require_existence()
        self._device_for(workspace, module)
        memory = current_caller.get().account.memory
        with memory.charge(module.nbytes, "the graph", Kind.CACHED) as charge:
            workspace.graphs.put(module.handle, module, charge)

    def describe(
        self, workspace: Workspace, module: Module, feeds: Sequence[Spec], time_slice: TimeSlice
    ) -> list[Spec]:
        """Needs no order."""
        workspace.require_current(module)
        return describe(workspace.contents.blobs, module, feeds, time_slice)

    def time_slice(
        self, workspace: Workspace, device: Device | None = None, brief: bool = False
    ) -> TimeSlice:
        """The caller's turn on a device, by default the workspace's."""
        caller = current_caller.get()

        def check() -> None:
            workspace.require_existence()
            caller.interrupt.check()

        kind = InlineSlice if brief else TimeSlice
        return kind((device or workspace.home).scheduler, caller.account.user, check)

    def run(
        self,
        workspace: Workspace,
        module: Module,
        inputs: Sequence[Tensor],
        options: Options,
        complete: Complete = lambda change, outputs: change,
    ) -> Outputs:
        """One run, all or nothing, in the workspace's order."""
        workspace.require_current(module)
        state = Transaction(workspace, module, options, complete)
        return self._execute(workspace, state, module, inputs, options)

    def run_as_reader(
        self, workspace: Workspace, module: Module, inputs: Sequence[Tensor], options: Options
    ) -> tuple[Outputs, str]:
        """Gives the outputs, and the mark of the state that they come from."""
        caller, state = current_caller.get(), ReadOnlyTransaction(workspace, module, options)
        try:
            for _ in range(options.repeats):
                caller.release(self._execute(workspace, state, module, inputs, options))
            return self._execute(workspace, state, module, inputs, options), state.revision_id
        finally:
            caller.release(state.lease)

    def _execute(
        self,
        workspace: Workspace,
        state: State,
        module: Module,
        inputs: Sequence[Tensor],
        options: Options,
    ) -> Outputs:
        device = self._device_for(workspace, module)
        with self.time_slice(workspace, device, options.brief) as time_slice:
            return Run(device, time_slice, state, module, inputs, options.hold).execute()

    def _device_for(self, workspace: Workspace, module: Module) -> Device:
        return self._devices.named(module.device) if module.device else workspace.home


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
        self._module = workspace.graphs.get(handle)

    def advance(self, inputs: Sequence[Tensor], brief: bool = False) -> tuple[Outputs, str] | None:
        """In the workspace's order. Gives the last outputs and the workspace's mark, once done.

        Many repeats take several calls, so that other clients get their turn in between.
        """
        workspace, caller, options = self._workspace, current_caller.get(), self._options
        if outputs := self._earlier_outputs():
            return outputs, workspace.history.revision_id
        module, pause_at = self._require_module(), time.monotonic() + _REPEAT_SECONDS
        options = options._replace(brief=True) if brief else options
        while True:
            outputs = self._executor.run(workspace, module, inputs, options, self._complete)
            self._done += 1
            if self._done > options.repeats:
                return outputs, workspace.history.revision_id
            caller.release(outputs)
            if time.monotonic() > pause_at:
                return None

    def read(self, inputs: Sequence[Tensor]) -> tuple[Outputs, str]:
        """Take the step for a user who may only read."""
        module = self._require_module()
        return self._executor.run_as_reader(self._workspace, module, inputs, self._options)

    def _require_module(self) -> Module:
        if self._module is None:
            raise GraphNotFoundError(f"no graph is registered as {quoted(self._handle)}")
        return self._module

    def _earlier_outputs(self) -> Outputs | None:
        """If an earlier copy of this call has done it all. If it did some runs, note how many."""
        receipts, options = self._workspace.receipts, self._options
        runs, outputs = receipts.find(options.call) or (0, None)
        if outputs and (runs > options.repeats or not runs):
            if not options.hold:  # After a restart, they come from a snapshot.
                outputs.tensors = [tensor.read() for tensor in outputs.as_managed()]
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
