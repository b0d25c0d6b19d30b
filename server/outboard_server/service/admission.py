"""Who is calling, and which workspaces they may use."""

import hmac
import urllib.parse
from collections.abc import Mapping

from outboard import limits, wire
from outboard.errors import AuthenticationError, InvalidArgumentError, ProtocolError, quoted
from outboard_server.runtime.accounts import Account
from outboard_server.runtime.box import Box
from outboard_server.runtime.contents import Access
from outboard_server.runtime.workspace import Workspace


class Ticket:
    """One admitted call."""

    def __init__(self, box: Box, account: Account, workspace: str | None) -> None:
        self.account = account
        self._box = box
        self._workspace = workspace

    @property
    def path(self) -> tuple[str, str]:
        """The owner and the name of the workspace that the call is for."""
        if self._workspace is None:
            raise InvalidArgumentError(f"the call's metadata must name its {wire.WORKSPACE_KEY}")
        return self.account.user, limits.check_workspace_name(urllib.parse.unquote(self._workspace))

    async def load_workspace(self) -> None:
        if self._workspace is not None:
            await self._box.workspaces.load(*self.path)

    def workspace(self, needs: Access) -> Workspace:
        return self._box.workspaces.find(*self.path)

    def may_write(self, workspace: Workspace) -> bool:
        user = self.account.user
        return user == workspace.owner.user or workspace.grants.get(user) == "write"


class Gate:
    def __init__(self, box: Box, token: str | None) -> None:
        self._box = box
        self._token = token

    def admit(self, metadata: Mapping[str, str]) -> Ticket:
        protocol = metadata.get(wire.PROTOCOL_KEY, str(wire.PROTOCOL))
        if protocol != str(wire.PROTOCOL):
            raise ProtocolError(
                f"the client speaks protocol {quoted(protocol)} and the server {wire.PROTOCOL}; "
                "install the same release of Outboard on both"
            )
        offered = metadata.get("authorization", "").encode()
        if self._token and not hmac.compare_digest(offered, f"Bearer {self._token}".encode()):
            raise AuthenticationError("this server is private, and the token is missing or wrong")
        return Ticket(self._box, self._box.accounts.of("me"), metadata.get(wire.WORKSPACE_KEY))
