"""The calls of protos/outboard/v1/snapshots.proto."""

import contextlib

from outboard import limits
from outboard.errors import StorageError
from outboard.v1 import snapshots_pb2 as pb
from outboard.v1.snapshots_pb2_grpc import add_SnapshotsServicer_to_server
from outboard_server.service.base import Context, Service, rpc
from outboard_server.state.workspace import Workspace
from outboard_server.storage.keeper import Keeper


class Snapshots(Service):
    full_name = "outboard.v1.Snapshots"
    add_to_server = add_SnapshotsServicer_to_server

    @rpc
    async def SaveWorkspace(self, request: object, context: Context) -> pb.SaveWorkspaceResponse:
        workspace, keeper = self._kept(context)
        await self.box.workspaces.finish(keeper.save(workspace))
        return pb.SaveWorkspaceResponse()

    @rpc
    async def CreateCheckpoint(
        self, request: pb.CreateCheckpointRequest, context: Context
    ) -> pb.CreateCheckpointResponse:
        workspace, keeper = self._kept(context)
        name = limits.check_name(request.name, "checkpoint")
        making = keeper.checkpoint(workspace, name, request.id[:200], request.replace)
        await self.box.workspaces.finish(making)
        return pb.CreateCheckpointResponse()

    @rpc
    async def ListCheckpoints(
        self, request: object, context: Context
    ) -> pb.ListCheckpointsResponse:
        keeper = self._damaged(context) or self.box.workspaces.keeper_of(
            self.workspace(context, "read")
        )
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
        workspaces, path = self.box.workspaces, self.ticket(context).path
        if self._damaged(context) and await workspaces.recover(*path, request.name):
            self.acknowledge(context, workspaces.find(*path))
            return pb.RestoreCheckpointResponse()

        workspace, keeper = self._kept(context)
        nbytes = keeper.folder.find_checkpoint(request.name).nbytes
        what, growth = "the restored workspace", max(0, nbytes - workspace.nbytes)
        workspace.owner.disk.require(growth, what)
        with workspace.owner.memory.charge(growth, what):
            contents = await workspaces.finish(keeper.read_checkpoint(request.name))
            await self.change(context, workspace, lambda: workspace.replace_contents(contents))
        # The checkpoint may be deleted next. But the change is made, even if the disk is full.
        with contextlib.suppress(StorageError):
            await workspaces.save(workspace)
        return pb.RestoreCheckpointResponse()

    @rpc
    async def DeleteCheckpoint(
        self, request: pb.CheckpointName, context: Context
    ) -> pb.DeleteCheckpointResponse:
        _, keeper = self._kept(context)
        await self.box.workspaces.finish(keeper.delete_checkpoint(request.name))
        return pb.DeleteCheckpointResponse()

    def _kept(self, context: Context) -> tuple[Workspace, Keeper]:
        workspace = self.workspace(context)
        return workspace, self.box.workspaces.keeper_of(workspace)

    def _damaged(self, context: Context) -> Keeper | None:
        """The keeper of a workspace of the caller's own that could not be loaded."""
        ticket = self.ticket(context)
        keeper = self.box.workspaces.keeper(*ticket.path) if ticket.is_owner else None
        return keeper if keeper and keeper.problem else None
