"""The RPCs of protos/outboard/v1/snapshots.proto."""

from outboard_protocol import limits
from outboard_protocol.errors import StorageError
from outboard_protocol.v1 import snapshots_pb2 as pb
from outboard_server.execution.quotas.budget import Kind
from outboard_server.execution.scheduling.callers import current_caller
from outboard_server.service.call import Call
from outboard_server.service.servicer import Servicer
from outboard_server.state.changes import Change
from outboard_server.state.snapshot_writer import SnapshotWriter


class Snapshots(Servicer):
    descriptor = pb.DESCRIPTOR.services_by_name["Snapshots"]

    async def SaveWorkspace(self, request: object, call: Call) -> pb.SaveWorkspaceResponse:
        workspace = call.require_seen(call.workspace())
        writer = self.runtime.workspaces.writer(workspace)
        if not (workspace.is_loaded or await writer.is_intact()):
            await call.peek(lambda _: None)  # Loading it raises an error that says what is wrong.
        await writer.save()
        return pb.SaveWorkspaceResponse()

    async def CreateCheckpoint(
        self, request: pb.CreateCheckpointRequest, call: Call
    ) -> pb.CreateCheckpointResponse:
        writer = self.runtime.workspaces.writer(call.workspace())
        name, call_id = limits.check_name(request.name, "checkpoint"), request.id[:200]
        # It adds nothing to memory, so it is made even if the owner's quota is full.
        await call.using(
            "read", lambda _: writer.checkpoint(name, call_id, request.replace), needs="write"
        )
        return pb.CreateCheckpointResponse()

    async def ListCheckpoints(self, request: object, call: Call) -> pb.ListCheckpointsResponse:
        writer = self.runtime.workspaces.writer(call.workspace("read"))
        await writer.find_checkpoints()
        response = pb.ListCheckpointsResponse()
        for each in sorted(writer.folder.checkpoints.values(), key=lambda each: each.created):
            if each.problem:
                response.problems.append(each.problem)
            else:
                response.checkpoints.add(name=each.name, created=each.created, bytes=each.nbytes)
        return response

    async def RestoreCheckpoint(
        self, request: pb.CheckpointName, call: Call
    ) -> pb.RestoreCheckpointResponse:
        workspace = call.workspace()
        writer = self.runtime.workspaces.writer(workspace)
        await writer.find_checkpoints()
        try:
            await call.using("change", lambda _: self._restore(call, writer, request.name))
        except StorageError:
            if not (writer.problem and call.principal.is_owner):
                raise
            await self.runtime.memory.reclaiming(
                lambda: self.runtime.workspaces.recover(workspace, request.name)
            )
        call.report_revision(workspace)
        return pb.RestoreCheckpointResponse()

    async def DeleteCheckpoint(
        self, request: pb.CheckpointName, call: Call
    ) -> pb.DeleteCheckpointResponse:
        await self.runtime.workspaces.writer(call.require_seen(call.workspace())).delete_checkpoint(
            request.name
        )
        return pb.DeleteCheckpointResponse()

    async def _restore(self, call: Call, writer: SnapshotWriter, name: str) -> None:
        workspace, what = call.workspace(), "the restored workspace"
        checkpoint, caller = writer.folder.find_checkpoint(name), current_caller.get()
        # The commit checks this exactly. Checking now spares the reading of what cannot fit.
        workspace.admit_contents(checkpoint.nbytes, checkpoint.serials, what)
        # The old contents stay until the new ones are on disk, and the server pays for that.
        with workspace.owner.host.charge(0, "", Kind.IN_TRANSIT, caller.holder) as charge:
            change = Change(contents=await writer.read_checkpoint(name, charge))
            async with self.runtime.workers.exclusive(workspace):
                charge.resize(min(charge.nbytes, workspace.nbytes))  # The commit checks the rest.
                await call.change_durably(workspace, lambda: change, what)
