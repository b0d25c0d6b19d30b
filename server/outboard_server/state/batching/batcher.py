"""Runs calls that change nothing."""

from typing import NamedTuple

import numpy as np

from outboard_server.compiler.graph.module import Module
from outboard_server.execution.device import Devices
from outboard_server.execution.outputs import Outputs
from outboard_server.execution.scheduling.callers import current_caller
from outboard_server.execution.scheduling.workers import Workers
from outboard_server.state.reclaim import MemoryManager
from outboard_server.state.transaction import Options, ReadOnlyTransaction
from outboard_server.state.workspace import Workspace


class Answer(NamedTuple):
    outputs: Outputs  # Its tensors are arrays, which the caller holds until its scope ends.
    revision_id: str  # of the state that the run read; it ends with the revision's number
    serials: list[int]  # of the values that the run read, in the order of the module's blobs


class Batcher:
    def __init__(self, devices: Devices, workers: Workers, memory: MemoryManager) -> None:
        self._devices = devices
        self._workers = workers
        self._memory = memory

    async def call(self, workspace: Workspace, module: Module, feeds: list[np.ndarray]) -> Answer:
        """Run a module on one whole state of a workspace, for the current caller.

        The caller has been charged for the feeds, and may use the workspace. This loads it, and
        does not wait for its writers. It raises StaleGraphError if that state no longer has the
        versions of models and functions that the module assumes, and PermissionDeniedError if the
        module assigns a blob. Modules with one handle must be equal.
        """
        caller = current_caller.get()

        def read() -> Answer:
            transaction = ReadOnlyTransaction(workspace, module, Options(), lambda same, _: same)
            outputs = transaction.run(self._devices, feeds)
            return Answer(outputs, transaction.revision_id, transaction.serials)

        subject = workspace, caller.account.user
        return await self._memory.using(
            workspace, "read", lambda: self._workers.in_order(subject, read)
        )
