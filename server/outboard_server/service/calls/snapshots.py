"""The calls of protos/outboard/v1/snapshots.proto."""

from outboard import limits
from outboard.errors import StorageError
from outboard.v1 import snapshots_pb2 as pb
from outboard.v1.snapshots_pb2_grpc import add_SnapshotsServicer_to_server
from outboard_server.quotas.budget import Kind
from outboard_server.scheduling.callers import current_caller
from outboard_server.service.base import Context, Service, rpc
from outboard_server.state.changes import Change
from outboard_server.storage.keeper import Keeper


class Snapshots(Service):
    full_name = "outboard.v1.Snapshots"
    add_to_server = add_SnapshotsServicer_to_server

    @rpc
    async def SaveWorkspace(self, request: object, context: Context) -> pb.SaveWorkspaceResponse:
        workspace = self.unloaded(context)
        keeper = self.box.workspaces.keeper(workspace)
        if not (workspace.is_loaded or await keeper.is_intact()):
            await self.peek(context, lambda _: None)  # Loading it says what is wrong.
        await keeper.save()
        return pb.SaveWorkspaceResponse()

    @rpc
    async def CreateCheckpoint(
        self, request: pb.CreateCheckpointRequest, context: Context
    ) -> pb.CreateCheckpointResponse:
        keeper = self.box.workspaces.keeper(self.workspace(context))
        name, call = limits.check_name(request.name, "checkpoint"), request.id[:200]
        # It adds nothing to memory, so it is made even if the owner's quota is full.
        await self.using(
            context, "read", lambda _: keeper.checkpoint(name, call, request.replace), needs="write"
        )
        return pb.CreateCheckpointResponse()

    @rpc
    async def ListCheckpoints(
        self, request: object, context: Context
    ) -> pb.ListCheckpointsResponse:
        keeper = self.box.workspaces.keeper(self.workspace(context, "read"))
        await keeper.find_checkpoints()
        response = pb.ListCheckpointsResponse()
        for each in sorted(keeper.folder.checkpoints.values(), key=lambda each: each.created):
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
        keeper = self.box.workspaces.keeper(workspace)
        await keeper.find_checkpoints()
        try:
            await self.using(
                context, "change", lambda _: self._restore(context, keeper, request.name)
            )
        except StorageError:
            if not (keeper.problem and self.ticket(context).is_owner):
                raise
            await self.box.room.with_room(
                lambda: self.box.workspaces.recover(workspace, request.name)
            )
        self.acknowledge(context, workspace)
        return pb.RestoreCheckpointResponse()

    @rpc
    async def DeleteCheckpoint(
        self, request: pb.CheckpointName, context: Context
    ) -> pb.DeleteCheckpointResponse:
        await self.box.workspaces.keeper(self.unloaded(context)).delete_checkpoint(request.name)
        return pb.DeleteCheckpointResponse()

    async def _restore(self, context: Context, keeper: Keeper, name: str) -> None:
        workspace, what = self.workspace(context), "the restored workspace"
        nbytes, caller = keeper.folder.find_checkpoint(name).nbytes, current_caller.get()
        workspace.admit(nbytes - workspace.nbytes, what)
        # The old contents stay until the new ones are on disk, and the server pays for that.
        with workspace.owner.host.charge(nbytes, what, Kind.IN_TRANSIT, caller.holder) as charge:
            change = Change(contents=await keeper.read_checkpoint(name))
            async with self.workers.exclusive(workspace):
                charge.resize(min(nbytes, workspace.nbytes))  # The commit checks for the rest.
                await self.change_durably(context, workspace, lambda: change, what)
