"""The calls of protos/outboard/v1/jobs.proto."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import numpy as np

from outboard import wire
from outboard.errors import Error
from outboard.v1 import graph_pb2
from outboard.v1 import jobs_pb2 as pb
from outboard.v1.jobs_pb2_grpc import add_JobsServicer_to_server
from outboard_server.box import Box
from outboard_server.jobs import records, starting
from outboard_server.jobs.runner import Runner
from outboard_server.quotas.accounts import current_caller
from outboard_server.service.admission import Gate
from outboard_server.service.base import Context, Service, rpc
from outboard_server.service.transfers import header_of, receive
from outboard_server.state.contents import JobRecord
from outboard_server.state.workspace import Workspace

_MAX_WAIT_SECONDS = 20.0


class Jobs(Service):
    full_name = "outboard.v1.Jobs"
    add_to_server = add_JobsServicer_to_server

    def __init__(self, box: Box, gate: Gate) -> None:
        super().__init__(box, gate)
        self._runner = Runner(box, gate.is_user)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with self._runner.running():
            yield

    @rpc
    async def StartJob(
        self, requests: AsyncIterator[pb.StartJobRequest], context: Context
    ) -> pb.Job:
        workspace = self.workspace(context)
        request = await header_of(requests)
        starting.check_request(request)
        graph = graph_pb2.TensorSpec(dtype=graph_pb2.DTYPE_UINT8, shape=[request.graph_bytes])
        data = await receive([graph, *request.constants, *request.feeds], request, requests)
        # Even if the client goes now, a job that has been added must be launched.
        return await asyncio.shield(self._start(context, workspace, request, data))

    @rpc
    async def GetJob(self, request: pb.GetJobRequest, context: Context) -> pb.Job:
        workspace = self._watched(context)
        if request.wait > 0:
            await self._runner.wait(workspace, request.id, min(request.wait, _MAX_WAIT_SECONDS))
        return self._shown(self._watched(context), request.id)

    @rpc
    async def ListJobs(self, request: object, context: Context) -> pb.ListJobsResponse:
        workspace = self._watched(context)
        jobs = [self._as_shown(workspace, record) for record in list(workspace.jobs.values())]
        return pb.ListJobsResponse(jobs=sorted(jobs, key=lambda job: job.started_at))

    @rpc
    async def FetchJobResults(self, request: pb.JobId, context: Context) -> None:
        record = records.find(self._watched(context), request.id)
        pages = records.parts_of(record).pages
        chunks = wire.chunks(page.read() for page in pages)
        header = pb.JobResults(
            results=records.request_of(record).results,
            nbytes=sum(page.spec.nbytes for page in pages),
            data=next(chunks),
        )
        await context.write(header)
        for chunk in chunks:
            await context.write(pb.JobResults(data=chunk))

    @rpc
    async def CancelJob(self, request: pb.JobId, context: Context) -> pb.Job:
        workspace = self.ticket(context).workspace("write")
        await self._runner.cancel(workspace, request.id, current_caller.get().account.user)
        await self.box.workspaces.save(workspace)  # to report it, if the job's own saving failed
        return self._shown(workspace, request.id)

    @rpc
    async def DeleteJob(self, request: pb.JobId, context: Context) -> pb.DeleteJobResponse:
        workspace = self.workspace(context)
        if request.id in workspace.jobs:
            await self._runner.cancel(workspace, request.id, current_caller.get().account.user)
        await self.change(context, workspace, lambda: _forget(workspace, request.id))
        return pb.DeleteJobResponse()

    async def _start(
        self,
        context: Context,
        workspace: Workspace,
        request: pb.StartJobRequest,
        data: list[np.ndarray],
    ) -> pb.Job:
        is_retry, user = request.id in workspace.jobs, current_caller.get().account.user
        with contextlib.nullcontext() if is_retry else self._runner.place_for(user):
            await self.change(
                context, workspace, lambda: starting.add_job(workspace, request, data)
            )
            try:
                await self.box.workspaces.save(workspace)
            except Error:
                if not (is_retry or self._runner.has(workspace, request.id)):
                    await self.workers.in_order(workspace, lambda: _forget(workspace, request.id))
                raise
        self._runner.launch(workspace, request.id)
        return self._shown(workspace, request.id)

    def _watched(self, context: Context) -> Workspace:
        """With no check for a rollback, since a job makes up for the steps that it lost."""
        return self.ticket(context).workspace("read")

    def _shown(self, workspace: Workspace, job_id: str) -> pb.Job:
        return self._as_shown(workspace, records.find(workspace, job_id))

    def _as_shown(self, workspace: Workspace, record: JobRecord) -> pb.Job:
        """A job counts as running until its end is on disk, so that no crash takes an end back."""
        job = records.job_of(record)
        if self._runner.has(workspace, job.id):
            job.status = pb.Job.STATUS_RUNNING
            job.ClearField("failure")
        return job


def _forget(workspace: Workspace, job_id: str) -> None:
    records.find(workspace, job_id)
    del workspace.jobs[job_id]
    workspace.note_change()
