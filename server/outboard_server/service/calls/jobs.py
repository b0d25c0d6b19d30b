"""The calls of protos/outboard/v1/jobs.proto."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Sequence

import numpy as np

from outboard_protocol import wire
from outboard_protocol.errors import CancelledError
from outboard_protocol.v1 import graph_pb2
from outboard_protocol.v1 import jobs_pb2 as pb
from outboard_protocol.v1.jobs_pb2_grpc import add_JobsServicer_to_server
from outboard_server.execution.residency import ManagedTensor
from outboard_server.execution.scheduling.callers import current_caller
from outboard_server.service.admission import Authenticator
from outboard_server.service.base import Context, Service, rpc
from outboard_server.service.jobs import records, starting
from outboard_server.service.jobs.runner import Runner, log_end
from outboard_server.service.transfers import header_of
from outboard_server.state.changes import Change
from outboard_server.state.contents import JobRecord
from outboard_server.state.runtime import Runtime
from outboard_server.state.workspace import Workspace

_MAX_WAIT_SECONDS = 20.0


class Jobs(Service):
    full_name = "outboard.v1.Jobs"
    add_to_server = add_JobsServicer_to_server

    def __init__(self, runtime: Runtime, authenticator: Authenticator) -> None:
        super().__init__(runtime, authenticator)
        self._runner = Runner(runtime, authenticator.is_removed)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with self._runner.running():
            yield

    @rpc
    async def StartJob(
        self, requests: AsyncIterator[pb.StartJobRequest], context: Context
    ) -> pb.Job:
        uploads = self.uploads(context)
        request = await header_of(requests)
        starting.check_request(request)
        graph = graph_pb2.TensorSpec(dtype=graph_pb2.DTYPE_UINT8, shape=[request.graph_bytes])
        data = await uploads.tensors([graph, *request.constants, *request.feeds], request, requests)

        async def start(workspace: Workspace) -> pb.Job:
            receipt = self.receipt(context)
            if not workspace.receipts.has(receipt and receipt.call):
                with self._runner.place_for(current_caller.get().account.user):
                    await self._start(context, workspace, request, data)
            return self._shown(workspace, request.id)

        return await self.using(context, "change", start)

    @rpc
    async def GetJob(self, request: pb.GetJobRequest, context: Context) -> pb.Job:
        workspace = await self._watched(context)
        if request.wait > 0:
            await self._runner.wait(workspace, request.id, min(request.wait, _MAX_WAIT_SECONDS))
        return self._shown(self.workspace(context, "read"), request.id)

    @rpc
    async def ListJobs(self, request: object, context: Context) -> pb.ListJobsResponse:
        workspace = await self._watched(context)
        jobs = [self._as_shown(workspace, record) for record in workspace.jobs.values()]
        return pb.ListJobsResponse(jobs=sorted(jobs, key=lambda job: job.started_at))

    @rpc
    async def FetchJobResults(self, request: pb.JobId, context: Context) -> None:
        workspace = self.workspace(context, "read")

        def lease() -> tuple[pb.StartJobRequest, Sequence[ManagedTensor]]:
            with workspace.lock:
                record = records.find(workspace, request.id)
                workspace.lease(pages := records.parts_of(record).pages)
            return records.request_of(record), pages

        started, pages = await self.runtime.room.using(
            workspace, "read", lambda: self.workers.in_share(lease)
        )
        chunks = wire.chunks(page.read() for page in pages)
        nbytes = sum(page.nbytes for page in pages)
        await context.write(
            pb.JobResults(results=started.results, nbytes=nbytes, data=next(chunks))
        )
        for chunk in chunks:
            await context.write(pb.JobResults(data=chunk))

    @rpc
    async def CancelJob(self, request: pb.JobId, context: Context) -> pb.Job:
        workspace = self.workspace(context)
        await self._runner.cancel(workspace, request.id, current_caller.get().account.user)
        return self._shown(workspace, request.id)

    @rpc
    async def DeleteJob(self, request: pb.JobId, context: Context) -> pb.DeleteJobResponse:
        workspace = self.workspace(context)

        def deleting() -> Change:
            records.find(workspace, request.id)
            return Change(jobs={request.id: None}, is_revision=False)

        def delete(workspace: Workspace) -> Awaitable[None]:
            return self.change_durably(context, workspace, deleting)

        async with self._runner.paused(workspace, request.id):
            record = workspace.jobs.get(request.id)
            await self.using(context, "read", delete, needs="write")
        if record and records.is_running(record):
            job = records.job_of(record)
            records.end(job, CancelledError(f"cancelled by {current_caller.get().account.user}"))
            log_end(workspace, job)
            return pb.DeleteJobResponse(job=job)
        return pb.DeleteJobResponse(job=records.job_of(record) if record else None)

    async def _start(
        self,
        context: Context,
        workspace: Workspace,
        request: pb.StartJobRequest,
        data: Sequence[np.ndarray],
    ) -> None:
        record = await self.workers.in_share(
            lambda: starting.new_record(self.runtime.executor, workspace, request, data)
        )
        try:
            adding = functools.partial(starting.adding, workspace, request.id, record)
            await self.change_durably(context, workspace, adding, "the job")
        finally:  # Even if the client has gone, a job that has been added must be launched.
            self._runner.launch(workspace)

    async def _watched(self, context: Context) -> Workspace:
        """With no check for a rollback, since a job makes up for the steps that it lost.

        An unloaded workspace knows how far its jobs have got, unless it may be damaged.
        """
        workspace = self.workspace(context, "read")
        if not workspace.nbytes:
            await self.runtime.room.using(workspace, "read", lambda: asyncio.sleep(0))
        return workspace

    def _shown(self, workspace: Workspace, job_id: str) -> pb.Job:
        return self._as_shown(workspace, records.find(workspace, job_id))

    def _as_shown(self, workspace: Workspace, record: JobRecord) -> pb.Job:
        job = records.job_of(record)
        if records.is_running(record):
            job.waiting = self._runner.waiting(workspace, job.id)
        return job
