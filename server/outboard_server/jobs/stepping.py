"""Takes one job's steps."""

import dataclasses
import math
from typing import cast

import numpy as np

from outboard.errors import PermissionDeniedError
from outboard_server.graph.decoding import decode_function
from outboard_server.jobs import records
from outboard_server.jobs.results import ResultLog
from outboard_server.quotas.accounts import current_caller
from outboard_server.scheduling.interrupt import Interrupt
from outboard_server.state.transaction import Options
from outboard_server.state.workspace import Workspace

_RECOUNT_BYTES = 64 << 10  # of results, which may be missing from the quotas for that long


class Stepper:
    """Made and used in the workspace's order.

    So is a snapshot, which thus has weights, random streams, progress and results of one step.
    """

    def __init__(self, workspace: Workspace, job_id: str, interrupt: Interrupt) -> None:
        record = records.find(workspace, job_id)
        self._workspace = workspace
        self._interrupt = interrupt
        self._job = records.job_of(record)
        self._request = records.request_of(record)
        self._parts = parts = records.parts_of(record)
        self._results = ResultLog(parts.pages)
        self._last_result_bytes = self._uncounted_bytes = 0
        # Scalars stay on the host, where lowering can read them. The rest moves to the device once.
        self._inputs = [x if x.spec.shape else x.read() for x in parts.inputs]
        serialized, *constants = (tensor.read() for tensor in parts.graph)
        with workspace.turn(interrupt) as turn:
            function = decode_function(serialized.tobytes(), constants, turn.checkpoint)
        # A copy of a saved function is whole, unlike a model's, so the job goes on with it.
        self._function = dataclasses.replace(function, assumed_functions={})
        caller, nbytes = current_caller.get(), self._function.nbytes
        nodes = caller.account.memory.charge(nbytes - sum(c.nbytes for c in constants), "the graph")
        caller.held.enter_context(nodes)

    @property
    def is_done(self) -> bool:
        return self._job.steps_done >= self._job.steps

    def step(self) -> None:
        workspace, job, request = self._workspace, self._job, self._request
        if job.user != workspace.owner.user and workspace.grants.get(job.user) != "write":
            raise PermissionDeniedError(f"{job.user} may no longer write to the workspace")
        is_kept = (job.steps_done + 1) % request.every == 0 or job.steps_done + 1 == job.steps
        if is_kept:  # checked first: once the step has committed, its result has to be kept
            for budget in (workspace.owner.memory, workspace.owner.disk):
                budget.require(self._uncounted_bytes + self._last_result_bytes, "the job's result")

        interrupt = _StepInterrupt(self._interrupt, request.timeout or math.inf)
        outputs = workspace.run(self._function, self._inputs, interrupt, Options(request.owner))

        job.steps_done += 1
        try:
            if is_kept:
                self._last_result_bytes = self._results.append(cast(list[np.ndarray], outputs))
                self._uncounted_bytes += self._last_result_bytes
                self._parts = self._parts._replace(pages=tuple(self._results.pages))
        finally:  # even if the host had no room for the result, the step counts
            workspace.jobs[job.id] = records.pack(job, self._parts)
            workspace.note_change(recount=self._uncounted_bytes > _RECOUNT_BYTES)
            if self._uncounted_bytes > _RECOUNT_BYTES:
                self._uncounted_bytes = 0


class _StepInterrupt(Interrupt):
    """One step's deadline, on top of whatever stops the whole job."""

    def __init__(self, job: Interrupt, timeout: float) -> None:
        super().__init__(timeout)
        self._job = job

    def check(self) -> None:
        self._job.check()
        super().check()
