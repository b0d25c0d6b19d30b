"""What the calls of every service share: admission, error reports and finding the workspace."""

import functools
import hmac
import urllib.parse
from collections.abc import Awaitable, Callable
from typing import Any, ClassVar, TypeAlias

import grpc

from outboard import limits, wire
from outboard.errors import AuthenticationError, InvalidArgumentError, ProtocolError, quoted
from outboard_server.runtime.workspace import Workspace, Workspaces
from outboard_server.service.failures import reported_to
from outboard_server.service.workers import Workers

Context: TypeAlias = grpc.aio.ServicerContext
Handler = Callable[[Any, Any, Context], Awaitable[Any]]


class Service:
    full_name: ClassVar[str]
    add_to_server: ClassVar[Callable[[Any, grpc.aio.Server], None]]  # from the generated stubs

    def __init__(self, workspaces: Workspaces, workers: Workers, token: str | None) -> None:
        self.workspaces = workspaces
        self.workers = workers
        self._token = token

    def admit(self, metadata: dict[str, str]) -> None:
        protocol = metadata.get(wire.PROTOCOL_KEY, str(wire.PROTOCOL))
        if protocol != str(wire.PROTOCOL):
            raise ProtocolError(
                f"the client speaks protocol {quoted(protocol)} and the server {wire.PROTOCOL}; "
                "install the same release of Outboard on both"
            )
        offered = metadata.get("authorization", "").encode()
        if self._token and not hmac.compare_digest(offered, f"Bearer {self._token}".encode()):
            raise AuthenticationError("this server is private, and the token is missing or wrong")

    def workspace(self, context: Context) -> Workspace:
        return self.workspaces.find(workspace_name(context))


def rpc(handler: Handler) -> Handler:
    """Every call admits the caller first, and reports errors by our catalogue."""

    @functools.wraps(handler)
    async def guarded(self: Service, request: Any, context: Context) -> Any:
        async with reported_to(context):
            self.admit(dict(context.invocation_metadata()))
            return await handler(self, request, context)

    return guarded


def workspace_name(context: Context) -> str:
    encoded = dict(context.invocation_metadata()).get(wire.WORKSPACE_KEY)
    if encoded is None:
        raise InvalidArgumentError(f"the call's metadata must name its {wire.WORKSPACE_KEY}")
    return limits.check_workspace_name(urllib.parse.unquote(encoded))
