"""Clients, of a server somewhere or of a private one."""

import os
from typing import Literal, NamedTuple, Self

from outboard import wire
from outboard.errors import DeadlineError, InvalidArgumentError, ProtocolError, UnavailableError
from outboard.transport.child_server import ChildServer
from outboard.transport.connection import Connection
from outboard.transport.credentials import Credentials
from outboard.transport.remote import PROMPT_SECONDS, RemoteWorkspace, check_timeout
from outboard.v1 import service_pb2 as pb
from outboard.v1 import workspaces_pb2
from outboard.v1.workspaces_pb2_grpc import WorkspacesStub
from outboard.workspace import Workspace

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
        """That one and, beside a GPU, "cpu": where a Caffe2 net may ask to run."""
        return list(self._info.devices)

    def workspace(self, name: str) -> Workspace:
        """Open a workspace, creating it if need be."""
        remote = RemoteWorkspace(self._connection, name, self._timeout)
        remote.open()
        return Workspace(remote)

    def workspaces(self) -> list[str]:
        """The names of the server's workspaces."""
        with self._connection.stub(WorkspacesStub) as stub:
            request, metadata = workspaces_pb2.ListWorkspacesRequest(), self._connection.metadata()
            return list(stub.ListWorkspaces(request, PROMPT_SECONDS, metadata).names)

    def delete_workspace(self, name: str) -> None:
        """Delete a workspace with all that it holds, and stop its runs."""
        RemoteWorkspace(self._connection, name, self._timeout).delete()

    def operators(self) -> list[OperatorInfo]:
        """The operators that the server's graphs may use."""
        with self._connection.stub() as stub:
            request, metadata = pb.ListOperatorsRequest(), self._connection.metadata()
            listed = stub.ListOperators(request, PROMPT_SECONDS, metadata).operators
        return [OperatorInfo(o.domain, o.name, o.signature, o.documentation) for o in listed]

    def close(self) -> None:
        """Disconnect, which cancels calls in progress. An embedded server ends."""
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Client of {self.address} ({self.device})>"

    def _greet(self) -> pb.ServerInfo:
        seconds = min(_CONNECT_SECONDS, self._timeout or _CONNECT_SECONDS)
        try:
            with self._connection.stub() as stub:
                request, metadata = pb.GetServerInfoRequest(), self._connection.metadata()
                info = stub.GetServerInfo(request, seconds, metadata)
        except DeadlineError:
            raise UnavailableError(f"{self.address} did not answer within {seconds:g} s") from None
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
    timeout: float | None = None,
    reconnect: float = 30.0,
) -> Client:
    """Connect to "HOST:PORT". The defaults are OUTBOARD_ADDRESS and OUTBOARD_TOKEN.

    `timeout` limits each run and each transfer, in seconds. A call that loses its connection goes
    on if the server is back within `reconnect` seconds.
    """
    address = address or os.environ.get("OUTBOARD_ADDRESS")
    if not isinstance(address, str) or not address:
        raise InvalidArgumentError(
            "give an address as 'HOST:PORT' or set OUTBOARD_ADDRESS; "
            "for a private server, use outboard.embedded()"
        )
    token = (token or os.environ.get("OUTBOARD_TOKEN", "")).strip()
    return Client(Connection(Credentials(*wire.split_address(address), token), reconnect), timeout)


def embedded(
    *, device: Literal["auto", "cpu", "cuda"] = "auto", timeout: float | None = None
) -> Client:
    """Start a private server in a child process. It ends with the client, and keeps nothing."""
    if device not in ("auto", "cpu", "cuda"):
        raise InvalidArgumentError(f"device must be 'auto', 'cpu' or 'cuda', not {device!r}")
    server = ChildServer(device)
    credentials = Credentials(*wire.split_address(server.address), server.token)
    return Client(Connection(credentials, server=server), timeout)
