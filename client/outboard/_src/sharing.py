"""The methods of a workspace that share and fork it."""

from collections.abc import Callable
from typing import Literal, Self

from outboard._src.transport.remote import RemoteWorkspace
from outboard_protocol import limits
from outboard_protocol.errors import InvalidArgumentError
from outboard_protocol.v1 import workspaces_pb2 as pb
from outboard_protocol.v1.workspaces_pb2_grpc import WorkspacesStub


class SharingMethods:
    _remote: RemoteWorkspace

    @property
    def device(self) -> str:
        """Where it lives: "cpu", or a GPU such as "cuda:0"."""
        return self._describe().device

    def share(self, user: str, access: Literal["read", "write"] = "read") -> None:
        """Let another user open it as "owner/name". This replaces what they had before."""
        if access not in ("read", "write"):
            raise InvalidArgumentError(f"access must be 'read' or 'write', not {access!r}")
        self._grant(user, access)

    def unshare(self, user: str) -> None:
        """End a user's access, and stop their runs here. Their forks stay theirs."""
        self._grant(user, "none")

    def grants(self) -> dict[str, str]:
        """Who may "read" or "write" it. Only its owner sees others' grants."""
        grants = sorted(self._describe().grants.items())
        return {user: "write" if access == pb.ACCESS_WRITE else "read" for user, access in grants}

    def fork(self, name: str) -> Self:
        """A new workspace of your own, which shares each blob's memory until one side writes it."""
        request, remote = pb.ForkRequest(name=limits.check_workspace_name(name)), self._remote
        forked = remote.call(WorkspacesStub, "Fork", request, waits=True)
        opened: Callable[..., Self] = type(self)
        return opened(RemoteWorkspace(remote.connection, forked.name, remote.timeout))

    def _grant(self, user: str, access: str) -> None:
        request = pb.ShareRequest(
            user=limits.check_user_name(user), access=f"ACCESS_{access.upper()}"
        )
        self._remote.call(WorkspacesStub, "Share", request, waits=True)

    def _describe(self) -> pb.WorkspaceInfo:
        return self._remote.call(WorkspacesStub, "DescribeWorkspace", pb.DescribeWorkspaceRequest())
