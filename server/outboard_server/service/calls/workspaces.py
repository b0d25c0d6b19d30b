"""The calls of protos/outboard/v1/workspaces.proto."""

import hashlib
import secrets

from outboard_protocol import limits, wire
from outboard_protocol.errors import InvalidArgumentError, PermissionDeniedError, quoted
from outboard_protocol.v1 import workspaces_pb2 as pb
from outboard_protocol.v1.workspaces_pb2_grpc import add_WorkspacesServicer_to_server
from outboard_server.service.base import Context, Service, rpc
from outboard_server.service.departures import check_client_id
from outboard_server.state.changes import Change
from outboard_server.state.contents import Access, Contents, Image
from outboard_server.state.history import History
from outboard_server.state.streams import inherited_by_a_fork
from outboard_server.state.workspace import Workspace

_ACCESS: dict[int, Access | None] = {
    pb.ACCESS_NONE: None,
    pb.ACCESS_READ: "read",
    pb.ACCESS_WRITE: "write",
}


class Workspaces(Service):
    full_name = "outboard.v1.Workspaces"
    add_to_server = add_WorkspacesServicer_to_server

    @rpc
    async def GetUser(self, request: object, context: Context) -> pb.User:
        principal = self.principal(context)
        return pb.User(name=principal.account.user, is_admin=principal.is_admin)

    @rpc
    async def OpenWorkspace(
        self, request: pb.OpenWorkspaceRequest, context: Context
    ) -> pb.OpenWorkspaceResponse:
        principal = self.principal(context)
        if principal.is_owner:
            client = request.private_to and check_client_id(request.private_to)
            await self._create(*principal.path, Image(device=request.device, client=client))
        workspace = await self.peek(context, lambda loaded: loaded)
        if request.device not in ("", workspace.home.name):
            raise InvalidArgumentError(
                f"the workspace {quoted(workspace.name)} exists already on {workspace.home.name}, "
                f"not on {quoted(request.device)}"
            )
        return pb.OpenWorkspaceResponse(device=workspace.home.name)

    @rpc
    async def DescribeWorkspace(self, request: object, context: Context) -> pb.WorkspaceInfo:
        principal, workspace = (
            self.principal(context),
            await self.peek(context, lambda loaded: loaded),
        )
        grants = {
            user: pb.ACCESS_WRITE if access == "write" else pb.ACCESS_READ
            for user, access in workspace.grants.items()
            if principal.is_owner or user == principal.account.user
        }
        return pb.WorkspaceInfo(device=workspace.home.name, grants=grants)

    @rpc
    async def ListWorkspaces(self, request: object, context: Context) -> pb.ListWorkspacesResponse:
        user, listed = self.principal(context).account.user, self.runtime.workspaces.all()
        own = [workspace.name for workspace in listed if workspace.owner.user == user]
        shared = [workspace.path for workspace in listed if user in workspace.grants]
        return pb.ListWorkspacesResponse(names=[*sorted(own), *sorted(shared)])

    @rpc
    async def DeleteWorkspace(
        self, request: object, context: Context
    ) -> pb.DeleteWorkspaceResponse:
        principal = self.principal(context)
        principal.require_owner("delete")
        await self.runtime.workspaces.delete(principal.workspace("write"))
        return pb.DeleteWorkspaceResponse()

    @rpc
    async def Share(self, request: pb.ShareRequest, context: Context) -> pb.ShareResponse:
        self.principal(context).require_owner("share")
        workspace, user = self.unloaded(context), limits.check_user_name(request.user)
        if request.access not in _ACCESS:
            raise InvalidArgumentError(f"{request.access} is not the number of an Access")
        if user == workspace.owner.user:
            raise InvalidArgumentError(f"{quoted(user)} owns the workspace")
        if user not in workspace.grants and not self.authenticator.is_user(user):
            raise InvalidArgumentError(f"there is no user {quoted(user)}")
        before, access = workspace.grants.get(user), _ACCESS[request.access]
        change = Change(grants={user: access}, is_revision=False)

        try:  # A crash must not give back a right that was taken away.
            await self.change_durably(context, workspace, lambda: change)
        finally:
            if before and workspace.grants.get(user) not in (before, "write"):
                self._stop_runs(workspace, user)
        return pb.ShareResponse()

    @rpc
    async def Fork(self, request: pb.ForkRequest, context: Context) -> pb.ForkResponse:
        user, source = self.principal(context).account.user, self.workspace(context, "read")
        owner, name = limits.split_workspace_name(request.name)
        if owner not in ("", user):
            raise PermissionDeniedError(f"a fork is your own, so it cannot be {quoted(owner)}'s")
        # Named after the call, so that a retry knows its own fork, even after a restart.
        call = dict(context.invocation_metadata()).get(wire.CALL_KEY) or secrets.token_hex()
        identity = hashlib.sha256(call.encode()).hexdigest()[:12]
        contents = await self.glance(context, _contents_for_a_fork)
        self.workspace(context, "read")  # it may have been unshared or deleted meanwhile
        # Memory is shared only on one device.
        device = source.home.name if len(self.runtime.devices.homes) > 1 else source.named_device
        image = Image(contents, History(identity), device=device)
        fork = await self._create(user, name, image)
        if fork.history.identity != identity:
            raise InvalidArgumentError(f"there is a workspace {quoted(name)} already")
        return pb.ForkResponse(name=name)

    async def _create(self, owner: str, name: str, image: Image) -> Workspace:
        return await self.runtime.room.with_room(
            lambda: self.runtime.workspaces.create(owner, name, image)
        )

    def _stop_runs(self, workspace: Workspace, user: str) -> None:
        for activity in list(self.runtime.activities.current.values()):
            if (activity.user, activity.workspace) == (user, workspace.path):
                error = PermissionDeniedError(f"your access to {quoted(workspace.path)} has ended")
                activity.interrupt.cancel(error)


def _contents_for_a_fork(source: Workspace) -> Contents:
    with source.lock:
        contents = source.contents.copy()
    contents.streams = inherited_by_a_fork(contents.streams)
    return contents
