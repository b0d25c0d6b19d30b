"""The process's connection to a server, and the workspaces that it has open there."""

import contextlib
import functools
import hashlib
import os
import threading
import uuid
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from outboard._src.client import Client, connect, embedded
from outboard._src.transport import outcomes
from outboard._src.transport.remote import RemoteWorkspace
from outboard.caffe2._nodes import DOMAIN
from outboard.caffe2._translation import translate
from outboard.caffe2.caffe2_pb2 import NetDef
from outboard_protocol.errors import Error, GraphNotFoundError, WorkspaceNotFoundError, quoted

DEFAULT = "default"
PRIVATE_PREFIX = "caffe2-private-"

_MAX_HANDLES = 1024


class FrozenNet:
    """A net as it was at one moment, with the blobs that each run feeds and fetches."""

    def __init__(self, net: NetDef, fed: Sequence[str] = (), fetched: Sequence[str] = ()) -> None:
        self.serialized = net.SerializeToString()
        self.fed, self.fetched = tuple(fed), tuple(fetched)
        self.key = hashlib.sha256(self.serialized).digest(), self.fed, self.fetched
        self.owner = uuid.uuid4().hex  # of its seeded random streams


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
        self._handles: OrderedDict[object, str] = OrderedDict()

    def close(self) -> None:
        if self._delete:
            self._delete()

    def reset(self) -> None:
        with outcomes.Reporting():
            with contextlib.suppress(WorkspaceNotFoundError):
                self.remote.delete()
            self.remote.open()
            self.nets.clear()

    def register(self, net: FrozenNet) -> str:
        """Upload the net, which the server checks as far as it can without its inputs."""
        graph = translate([NetDef.FromString(net.serialized)], self._devices, net.fed, net.fetched)
        self._handles[net.key] = handle = self.remote.register(graph)
        if len(self._handles) > _MAX_HANDLES:
            self._handles.popitem(last=False)
        return handle

    def run(
        self, net: FrozenNet, feeds: Sequence[np.ndarray] = (), **fields: Any
    ) -> list[np.ndarray]:
        """`fields` are RunRequest.Step's."""
        answer = self.remote.run(self._handles.get(net.key) or self.register(net), feeds, **fields)
        if isinstance(answer, GraphNotFoundError) and not outcomes.took_effect(answer):
            answer = self.remote.run(self.register(net), feeds, **fields)
        if isinstance(answer, Error):
            raise answer
        return answer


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
    """The first call connects to OUTBOARD_ADDRESS, or else starts a private server."""
    global _current
    with _lock:
        if _current is None:
            client = connect() if os.environ.get("OUTBOARD_ADDRESS") else embedded()
            # At exit, since gRPC complains of open streams.
            weakref.finalize(client, client.close)
            _current = GlobalState(client)
        return _current


def replace(state: GlobalState | None) -> GlobalState | None:
    """Gives the state that was current."""
    global _current
    with _lock:
        previous, _current = _current, state
        return previous
