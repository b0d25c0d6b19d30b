"""The process's connection to a server, and the workspaces that it has open there."""

import contextlib
import functools
import hashlib
import os
import threading
import uuid
import weakref
from collections.abc import Callable, Sequence

from outboard._src.client import Client, connect, embedded
from outboard._src.transport import outcomes
from outboard._src.transport.remote import RemoteWorkspace
from outboard._src.transport.remote_graph import RemoteGraph, StepOptions
from outboard.caffe2._nodes import DOMAIN
from outboard.caffe2._translation import translate
from outboard.caffe2.caffe2_pb2 import NetDef
from outboard_protocol.errors import WorkspaceNotFoundError, quoted
from outboard_protocol.graph import EncodedGraph

DEFAULT = "default"
PRIVATE_PREFIX = "caffe2-private-"


class FrozenNet:
    """A net as it was at one moment, with the blobs that each run feeds and fetches."""

    def __init__(self, net: NetDef, fed: Sequence[str] = (), fetched: Sequence[str] = ()) -> None:
        self.serialized = net.SerializeToString()
        self.fed, self.fetched = tuple(fed), tuple(fetched)
        self.key = hashlib.sha256(self.serialized).digest(), self.fed, self.fetched
        self.options = StepOptions(owner=uuid.uuid4().hex)  # It has random streams of its own.


class OpenWorkspace:
    """A workspace on the server, and the nets that this process has created in it.

    One without a name is private: it is deleted after this object, or when the process ends.
    """

    def __init__(self, client: Client, name: str | None = None) -> None:
        self._delete: Callable[[], None] | None = None
        if name is None:
            workspace, self._delete = client._private_workspace(PRIVATE_PREFIX, self)
        else:
            workspace = client.workspace(name)
        self.name = workspace.name if name is None else name
        self.remote: RemoteWorkspace = workspace._remote
        self.nets: dict[str, FrozenNet] = {}
        self._devices = client.devices

    def close(self) -> None:
        if self._delete:
            self._delete()

    @outcomes.reporting
    def reset(self) -> None:
        with contextlib.suppress(WorkspaceNotFoundError):
            self.remote.delete()
        self.remote.open()
        self.nets.clear()

    def graph_of(self, net: FrozenNet) -> RemoteGraph:
        def encode() -> EncodedGraph:
            proto = NetDef.FromString(net.serialized)
            return translate([proto], self._devices, net.fed, net.fetched)

        return RemoteGraph(self.remote, encode, net.key)


class GlobalState:
    """Caffe2's global state: the workspaces by name, and which of them is current."""

    def __init__(self, client: Client) -> None:
        self.client = client
        self.current_name = DEFAULT
        self.opened = {DEFAULT: OpenWorkspace(client)}

    @property
    def workspace(self) -> OpenWorkspace:
        return self.opened[self.current_name]

    @functools.cached_property
    def operators(self) -> frozenset[str]:
        listed = (entry.name for entry in self.client.operators() if entry.domain == DOMAIN)
        return frozenset([*listed, "CreateScope", "Do"])

    def switch(self, name: str, create_if_missing: bool) -> None:
        if name not in self.opened:
            if not create_if_missing and name not in self.client.workspaces():
                raise WorkspaceNotFoundError(
                    f"there is no workspace {quoted(name)}; pass create_if_missing=True"
                )
            self.opened[name] = OpenWorkspace(self.client, name)
        self.current_name = name

    def close(self) -> None:
        for workspace in self.opened.values():
            workspace.close()


_lock = threading.Lock()
_current: GlobalState | None = None


def current() -> GlobalState:
    """Return the state. The first call connects to OUTBOARD_ADDRESS, or starts a private server."""
    global _current
    with _lock:
        if _current is None:
            client = connect() if os.environ.get("OUTBOARD_ADDRESS") else embedded()
            # This closes the client at exit, since gRPC complains of open streams.
            weakref.finalize(client, client.close)
            _current = GlobalState(client)
        return _current


def replace(state: GlobalState | None) -> GlobalState | None:
    """Make another state the current one, and return the previous."""
    global _current
    with _lock:
        previous, _current = _current, state
        return previous
