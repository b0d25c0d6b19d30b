"""The calls of protos/outboard/v1/workspaces.proto."""

from outboard.v1 import workspaces_pb2 as pb
from outboard.v1.workspaces_pb2_grpc import add_WorkspacesServicer_to_server
from outboard_server.runtime.contents import Image
from outboard_server.service.base import Context, Service, rpc


class Workspaces(Service):
    full_name = "outboard.v1.Workspaces"
    add_to_server = add_WorkspacesServicer_to_server

    @rpc
    async def OpenWorkspace(
        self, request: pb.OpenWorkspaceRequest, context: Context
    ) -> pb.OpenWorkspaceResponse:
        await self.box.workspaces.create(*self.ticket(context).path, Image(device=request.device))
        workspace = self.workspace(context, "read")
        self.acknowledge(context, workspace)
        return pb.OpenWorkspaceResponse(device=workspace.home.name)

    @rpc
    async def ListWorkspaces(self, request: object, context: Context) -> pb.ListWorkspacesResponse:
        return pb.ListWorkspacesResponse(
            names=sorted(name for _, name in self.box.workspaces.grants())
        )

    @rpc
    async def DeleteWorkspace(
        self, request: object, context: Context
    ) -> pb.DeleteWorkspaceResponse:
        await self.box.workspaces.delete(*self.ticket(context).path)
        return pb.DeleteWorkspaceResponse()
