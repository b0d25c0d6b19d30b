"""Takes one job's steps."""

import dataclasses
import math
from typing import cast

import numpy as np

from outboard_protocol.errors import OutOfMemoryError, PermissionDeniedError
from outboard_server.execution.device import Devices
from outboard_server.execution.outputs import Outputs
from outboard_server.execution.scheduling.callers import Caller, Interrupt, current_caller
from outboard_server.service.jobs import records
from outboard_server.service.jobs.results import ResultLog
from outboard_server.state import graphs
from outboard_server.state.changes import Change
from outboard_server.state.transaction import Options, Transaction
from outboard_server.state.workspace import Workspace


class Stepper:
    """Takes a job's steps. It is made and used in the workspace's order, while that stays loaded.

    A step's progress and result are part of its commit. So a snapshot has the weights, random
    streams, progress and results of one and the same step.
    """

    def __init__(self, devices: Devices, workspace: Workspace, job_id: str) -> None:
        record = records.find(workspace, job_id)
        self._devices = devices
        self._workspace = workspace
        self._job = records.job_of(record)
        self._request = records.request_of(record)
        self._parts = parts = records.parts_of(record)
        self._results = ResultLog(parts.pages)
        self._last_result_bytes = 0
        self._has_lost_a_result = False
        # Scalars stay on the host, where lowering can read them. The rest moves to the device once.
        self._inputs = [x if x.spec.shape else x.read() for x in parts.inputs]
        graph = [tensor.read() for tensor in parts.graph]
        module = graphs.decode(workspace, graph)
        # A copy of a saved function is whole, unlike a model's, so the job goes on with it.
        self._module = dataclasses.replace(module, assumed_functions={})
        nodes = module.nbytes - sum(constant.nbytes for constant in graph[1:])
        current_caller.get().charge(nodes, "the graph")

    @property
    def is_done(self) -> bool:
        return self._job.steps_done >= self._job.steps

    def step(self) -> None:
        workspace, job, request = self._workspace, self._job, self._request
        if not workspace.may_write(job.user):
            raise PermissionDeniedError(f"{job.user} may no longer write to the workspace")
        if self._is_kept():  # After the commit, it would be too late to refuse the result.
            workspace.admit(self._last_result_bytes, "the job's result")
        whole_job = current_caller.get()
        interrupt = _StepInterrupt(whole_job.interrupt, request.timeout or math.inf)
        with Caller(whole_job.account, interrupt, whole_job.holder):
            options = Options(request.owner)
            transaction = Transaction(workspace, self._module, options, self._complete)
            transaction.run(self._devices, self._inputs)
        if self._has_lost_a_result:
            raise OutOfMemoryError("the step committed, but the host had no room for its result")

    def _is_kept(self) -> bool:
        """Whether the next step's result is to be kept."""
        number = self._job.steps_done + 1
        return number % self._request.every == 0 or number == self._job.steps

    def _complete(self, change: Change, outputs: Outputs) -> Change:
        is_kept = self._is_kept()
        self._job.steps_done += 1
        if is_kept:
            try:
                arrays = cast(list[np.ndarray], outputs.tensors)
                self._last_result_bytes = self._results.append(self._job, arrays)
                self._parts = self._parts._replace(pages=tuple(self._results.pages))
            except MemoryError:  # The blobs have their new values, so the step has to count.
                self._has_lost_a_result = True
        record = records.pack(self._job, self._parts)
        return change._replace(jobs={self._job.id: record}, is_revision=True)


class _StepInterrupt(Interrupt):
    """One step's deadline, on top of whatever stops the whole job."""

    def __init__(self, job: Interrupt, timeout: float) -> None:
        super().__init__(timeout)
        self._job = job

    def check(self) -> None:
        self._job.check()
        super().check()
