"""Who is calling, and which workspaces they may use."""

import asyncio
import functools
import logging
import threading
import urllib.parse
from collections.abc import Mapping

from outboard import limits, wire
from outboard.errors import (
    AuthenticationError,
    InvalidArgumentError,
    PermissionDeniedError,
    ProtocolError,
    StorageError,
    WorkspaceNotFoundError,
    quoted,
)
from outboard_server.access.users import User, Users, token_hash
from outboard_server.box import Box
from outboard_server.state.contents import Access
from outboard_server.state.workspace import Workspace

logger = logging.getLogger("outboard")

_WATCH_SECONDS = 0.25


class Ticket:
    """One admitted call."""

    def __init__(self, box: Box, user: User, token_hash: bytes, workspace: str | None) -> None:
        self.token_hash = token_hash
        self.account = box.accounts.of(user.name)
        self.is_admin = user.is_admin  # which opens nobody's workspace
        self._box = box
        self._workspace = workspace

    @functools.cached_property
    def path(self) -> tuple[str, str]:
        """The owner and the name of the workspace that the call is for."""
        if self._workspace is None:
            raise InvalidArgumentError(f"the call's metadata must name its {wire.WORKSPACE_KEY}")
        owner, name = limits.split_workspace_name(urllib.parse.unquote(self._workspace))
        return owner or self.account.user, name

    @property
    def is_owner(self) -> bool:
        return self.path[0] == self.account.user

    async def load_workspace(self) -> None:
        if self._workspace is not None:
            self._require("read")
            await self._box.workspaces.load(*self.path)

    def workspace(self, needs: Access) -> Workspace:
        self._require(needs)
        return self._box.workspaces.find(*self.path)

    def may_write(self, workspace: Workspace) -> bool:
        user = self.account.user
        return user == workspace.owner.user or workspace.grants.get(user) == "write"

    def require_owner(self, action: str) -> None:
        if not self.is_owner:
            raise PermissionDeniedError(f"only its owner can {action} {self._quoted_path()}")

    def _require(self, needs: Access) -> None:
        if self.is_owner:
            return
        granted = (self._box.workspaces.grants_of(*self.path) or {}).get(self.account.user)
        if granted is None:  # the same answer whether or not it exists
            raise WorkspaceNotFoundError(f"no workspace {self._quoted_path()} is shared with you")
        if needs == "write" and granted != "write":
            raise PermissionDeniedError(
                f"{self._quoted_path()} is shared with you for reading only; fork it to change it"
            )

    def _quoted_path(self) -> str:
        return quoted("/".join(self.path))


class Gate:
    def __init__(self, box: Box, users: Users) -> None:
        self._box = box
        self._users = users
        self._lock = threading.Lock()
        self._version: int | None = None
        self._by_token_hash: dict[bytes, User] = {}
        self._refresh()

    def admit(self, metadata: Mapping[str, str]) -> Ticket:
        protocol = metadata.get(wire.PROTOCOL_KEY, str(wire.PROTOCOL))
        if protocol != str(wire.PROTOCOL):
            raise ProtocolError(
                f"the client speaks protocol {quoted(protocol)} and the server {wire.PROTOCOL}; "
                "install the same release of Outboard on both"
            )
        scheme, _, token = metadata.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not token:
            raise AuthenticationError(
                "this server needs a token: run `outboard login`, or set OUTBOARD_TOKEN"
            )
        hashed = token_hash(token)
        return Ticket(self._box, self._user_with(hashed), hashed, metadata.get(wire.WORKSPACE_KEY))

    def require_valid(self, ticket: Ticket) -> None:
        """Its token may have been revoked since."""
        self._user_with(ticket.token_hash)

    def is_user(self, name: str) -> bool:
        self._refresh()
        return any(user.name == name for user in self._by_token_hash.values())

    async def watch(self) -> None:
        """Notice a revocation even while no call arrives."""
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            try:
                self._refresh()
            except StorageError as error:
                logger.error("%s", error)

    def _user_with(self, hashed_token: bytes) -> User:
        self._refresh()
        if (user := self._by_token_hash.get(hashed_token)) is None:
            raise AuthenticationError("the token is wrong, or has been revoked")
        return user

    def _refresh(self) -> None:
        with self._lock:
            if (version := self._users.version()) == self._version:
                return
            before, now = self._by_token_hash, self._users.by_token_hash()
            self._version, self._by_token_hash = version, now
        accounts = self._box.accounts
        for user in now.values():
            account = accounts.of(user.name)
            account.memory.limit = user.memory_quota or accounts.memory_quota
            account.disk.limit = user.disk_quota or accounts.disk_quota
        revoked = {before[key].name for key in before.keys() - now.keys()}
        for activity in list(self._box.activities.current.values()):
            if activity.user in revoked:
                activity.interrupt.cancel(AuthenticationError("the token has been revoked"))
