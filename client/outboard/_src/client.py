"""Clients, of a server somewhere or of a private one."""

import os
import secrets
from collections.abc import Callable
from typing import Literal, NamedTuple, Self

from outboard._src.transport import dialing, settings
from outboard._src.transport.child_server import ChildServer
from outboard._src.transport.connection import Connection
from outboard._src.transport.remote import RemoteWorkspace, check_timeout
from outboard._src.transport.retries import ConnectionLost
from outboard._src.transport.temporary import TemporaryWorkspaces
from outboard._src.workspace import Workspace
from outboard_protocol import limits, wire
from outboard_protocol.credentials import Credentials
from outboard_protocol.errors import (
    DeadlineError,
    InvalidArgumentError,
    ProtocolError,
    UnavailableError,
)
from outboard_protocol.v1 import service_pb2 as pb
from outboard_protocol.v1 import workspaces_pb2
from outboard_protocol.v1.service_pb2_grpc import OutboardStub
from outboard_protocol.v1.workspaces_pb2_grpc import WorkspacesStub

_CONNECT_SECONDS = 10.0


class OperatorInfo(NamedTuple):
    domain: str
    name: str
    signature: str
    documentation: str


class Client:
    """A connection to one server, from `connect` or `embedded`. Threads may share it."""

    def __init__(self, connection: Connection, timeout: float | None) -> None:
        self._connection = connection
        self._channel = connection.channel
        self._temporary = TemporaryWorkspaces()
        try:
            self._timeout = check_timeout(timeout)
            self._info = self._greet()
        except BaseException:
            self.close()
            raise

    @property
    def address(self) -> str:
        return self._connection.address

    @property
    def device(self) -> str:
        """Where the server computes: "cpu" or "cuda:0"."""
        return self._info.device

    @property
    def device_description(self) -> str:
        return self._info.device_description

    @property
    def devices(self) -> list[str]:
        """The devices that a Caffe2 net may ask for: `device` and, beside a GPU, "cpu"."""
        return list(self._info.devices)

    @property
    def user(self) -> str:
        """The name of the user whose token this client has."""
        return self._connection.user

    def workspace(self, name: str, device: str | None = None) -> Workspace:
        """Open your own "name", creating it if need be, or an "owner/name" that is shared with you.

        A new one lives on `device`, by default the emptiest GPU.
        """
        if not isinstance(device, str | None):
            raise InvalidArgumentError(f"a device is a name such as 'cuda:0', not {device!r}")
        self._temporary.sweep()
        remote = self._remote(name)
        remote.open(device or "")
        return Workspace(remote)

    def workspaces(self) -> list[str]:
        """List your own workspaces by name, then those shared with you as "owner/name"."""
        request = workspaces_pb2.ListWorkspacesRequest()
        return list(self._channel.call(WorkspacesStub, "ListWorkspaces", request).names)

    def delete_workspace(self, name: str) -> None:
        """Delete a workspace of your own with all that it holds, and stop its runs."""
        self._remote(name).delete()

    def operators(self) -> list[OperatorInfo]:
        """Return the operators that the server's graphs may use."""
        listed = self._channel.call(
            OutboardStub, "ListOperators", pb.ListOperatorsRequest()
        ).operators
        return [OperatorInfo(o.domain, o.name, o.signature, o.documentation) for o in listed]

    def close(self) -> None:
        """Cancel the calls in progress, have the server clean up, and disconnect.

        An embedded server ends.
        """
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Client of {self.address} ({self.device})>"

    def _remote(self, path: str) -> RemoteWorkspace:
        """Return the named workspace. Your own has no "owner/", however it was typed."""
        owner, name = limits.split_workspace_name(path)
        is_own = not owner or owner == self.user
        return RemoteWorkspace(self._connection, name if is_own else path, self._timeout)

    def _private_workspace(
        self, prefix: str, owner: object
    ) -> tuple[Workspace, Callable[[], None]]:
        """Return a workspace that ends with `owner` or this client, and a function to end it."""
        self._temporary.sweep()
        remote = self._remote(prefix + secrets.token_hex(16))
        remote.make_private()
        delete = self._temporary.tie(remote, owner)
        remote.open()
        return Workspace(remote), delete

    def _greet(self) -> pb.ServerInfo:
        seconds = min(_CONNECT_SECONDS, self._timeout or _CONNECT_SECONDS)
        try:
            with self._channel.stub(OutboardStub) as stub:
                request, metadata = pb.GetServerInfoRequest(), self._channel.metadata()
                info = stub.GetServerInfo(request, seconds, metadata)
        except DeadlineError:
            raise UnavailableError(f"{self.address} did not answer within {seconds:g} s") from None
        except ConnectionLost as error:
            raise dialing.explain(self._channel.credentials, str(error)) from None
        if info.protocol != wire.PROTOCOL:
            raise ProtocolError(
                f"the server at {self.address} speaks protocol {info.protocol} and this client "
                f"{wire.PROTOCOL}; install the same release of Outboard on both"
            )
        return info


def connect(
    address: str | None = None,
    token: str | None = None,
    *,
    trust: str | os.PathLike[str] | None = None,
    insecure: bool | None = None,
    timeout: float | None = None,
    reconnect: float = 30.0,
) -> Client:
    """Connect to "HOST:PORT", with TLS unless that is a loopback address.

    `trust` is a file with the server's certificate or its authority's, and asks for TLS on
    loopback too. `insecure` sends plain text, token included, to any address. These four default
    to OUTBOARD_ADDRESS, OUTBOARD_TOKEN, OUTBOARD_TRUST and OUTBOARD_INSECURE, and then to the
    current login or, given an address, to the login for that.

    `timeout` limits each run and each transfer, in seconds. A call that loses its connection goes
    on if the server is back within `reconnect` seconds.
    """
    return Client(Connection(settings.resolve(address, token, trust, insecure), reconnect), timeout)


def embedded(
    *,
    data: str | os.PathLike[str] | None = None,
    device: Literal["auto", "cpu", "cuda"] = "auto",
    timeout: float | None = None,
) -> Client:
    """Start a private server in a child process, which ends with the client.

    It keeps its workspaces in the folder `data`, and without one keeps nothing.
    """
    if device not in ("auto", "cpu", "cuda"):
        raise InvalidArgumentError(f"device must be 'auto', 'cpu' or 'cuda', not {device!r}")
    server = ChildServer(device, data)
    credentials = Credentials(*wire.split_address(server.address), server.token)
    return Client(Connection(credentials, server=server), timeout)
