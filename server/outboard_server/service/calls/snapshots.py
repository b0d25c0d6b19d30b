"""The calls of protos/outboard/v1/snapshots.proto."""

from outboard_protocol import limits
from outboard_protocol.errors import StorageError
from outboard_protocol.v1 import snapshots_pb2 as pb
from outboard_protocol.v1.snapshots_pb2_grpc import add_SnapshotsServicer_to_server
from outboard_server.execution.quotas.budget import Kind
from outboard_server.execution.scheduling.callers import current_caller
from outboard_server.service.base import Context, Service, rpc
from outboard_server.state.changes import Change
from outboard_server.state.snapshot_writer import SnapshotWriter


class Snapshots(Service):
    full_name = "outboard.v1.Snapshots"
    add_to_server = add_SnapshotsServicer_to_server

    @rpc
    async def SaveWorkspace(self, request: object, context: Context) -> pb.SaveWorkspaceResponse:
        workspace = self.unloaded(context)
        writer = self.runtime.workspaces.writer(workspace)
        if not (workspace.is_loaded or await writer.is_intact()):
            await self.peek(context, lambda _: None)  # Loading it says what is wrong.
        await writer.save()
        return pb.SaveWorkspaceResponse()

    @rpc
    async def CreateCheckpoint(
        self, request: pb.CreateCheckpointRequest, context: Context
    ) -> pb.CreateCheckpointResponse:
        writer = self.runtime.workspaces.writer(self.workspace(context))
        name, call = limits.check_name(request.name, "checkpoint"), request.id[:200]
        # It adds nothing to memory, so it is made even if the owner's quota is full.
        await self.using(
            context, "read", lambda _: writer.checkpoint(name, call, request.replace), needs="write"
        )
        return pb.CreateCheckpointResponse()

    @rpc
    async def ListCheckpoints(
        self, request: object, context: Context
    ) -> pb.ListCheckpointsResponse:
        writer = self.runtime.workspaces.writer(self.workspace(context, "read"))
        await writer.find_checkpoints()
        response = pb.ListCheckpointsResponse()
        for each in sorted(writer.folder.checkpoints.values(), key=lambda each: each.created):
            if each.problem:
                response.problems.append(each.problem)
            else:
                response.checkpoints.add(name=each.name, created=each.created, bytes=each.nbytes)
        return response

    @rpc
    async def RestoreCheckpoint(
        self, request: pb.CheckpointName, context: Context
    ) -> pb.RestoreCheckpointResponse:
        workspace = self.workspace(context)
        writer = self.runtime.workspaces.writer(workspace)
        await writer.find_checkpoints()
        try:
            await self.using(
                context, "change", lambda _: self._restore(context, writer, request.name)
            )
        except StorageError:
            if not (writer.problem and self.principal(context).is_owner):
                raise
            await self.runtime.room.with_room(
                lambda: self.runtime.workspaces.recover(workspace, request.name)
            )
        self.acknowledge(context, workspace)
        return pb.RestoreCheckpointResponse()

    @rpc
    async def DeleteCheckpoint(
        self, request: pb.CheckpointName, context: Context
    ) -> pb.DeleteCheckpointResponse:
        await self.runtime.workspaces.writer(self.unloaded(context)).delete_checkpoint(request.name)
        return pb.DeleteCheckpointResponse()

    async def _restore(self, context: Context, writer: SnapshotWriter, name: str) -> None:
        workspace, what = self.workspace(context), "the restored workspace"
        nbytes, caller = writer.folder.find_checkpoint(name).nbytes, current_caller.get()
        workspace.admit(nbytes - workspace.nbytes, what)
        # The old contents stay until the new ones are on disk, and the server pays for that.
        with workspace.owner.host.charge(nbytes, what, Kind.IN_TRANSIT, caller.holder) as charge:
            change = Change(contents=await writer.read_checkpoint(name))
            async with self.workers.exclusive(workspace):
                charge.resize(min(nbytes, workspace.nbytes))  # The commit checks for the rest.
                await self.change_durably(context, workspace, lambda: change, what)
