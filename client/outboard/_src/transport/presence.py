"""Tells the server that this client lives, so that it can clean up when the client is gone."""

import contextlib
import math
import queue
import threading
import time
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import grpc

from outboard._src.transport import forking, interruptions
from outboard_protocol import wire
from outboard_protocol.errors import Error
from outboard_protocol.v1.clients_pb2 import Heartbeat, LeaveRequest
from outboard_protocol.v1.clients_pb2_grpc import ClientsStub

if TYPE_CHECKING:
    from outboard._src.transport.connection import Connection

_Signals = queue.SimpleQueue[Literal["leave", "stop"]]

_LEAVE_SECONDS = 5.0
_RETURN_SECONDS = 1.0  # between the attempts of an idle client to attend again
_REFUSED_SECONDS = 30.0  # the same, if the server has refused it
_LOST = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)


@dataclass
class _Reopening:
    """When a stream is to be replaced. gRPC holds this, and must not keep the client alive."""

    at: float


class Presence:
    """The Attend stream of clients.proto. It opens with the client's first changing call."""

    def __init__(self, connection: "Connection") -> None:
        self.private_workspaces: set[str] = set()
        self._connection = weakref.proxy(connection)  # so that a dropped client leaves at once
        self._client = connection.lanes.client
        self._call: Any = None
        self._reopening = _Reopening(at=0)
        self._leave_when_dropped: weakref.finalize | None = None
        self._keeper: threading.Thread | None = None
        self._has_ended = False

    def attend(self) -> None:
        """Open the stream unless it is open. This never waits for the server."""
        if self._should_open():
            # The lock keeps a fork from finding the channel in use by the keeper's thread.
            with forking.lock, interruptions.deferred():
                if self._should_open():
                    self._open()

    def note_closed_channel(self) -> None:
        """The stream has ended with it, which gRPC reports only later."""
        self._reopening = _Reopening(at=0)

    def keep(self, workspace: str) -> None:
        """The server deletes an absent client's private workspaces, so be back without a call."""
        with forking.lock:
            self.private_workspaces.add(workspace)
            if self._keeper is None:
                self._keeper = threading.Thread(
                    target=_keep, args=[weakref.ref(self)], name="outboard-presence", daemon=True
                )
                self._keeper.start()

    def leave(self) -> None:
        """Returns once the server has cleaned up. One that misses this sees the stream break."""
        with forking.lock:
            self.abandon()
            call, self._call = self._call, None
        if call is not None:
            with contextlib.suppress(Error), self._connection.stub(ClientsStub) as stub:
                request = LeaveRequest(client=self._client)
                stub.Leave(request, _LEAVE_SECONDS, self._connection.metadata())
            call.cancel()

    def abandon(self) -> None:
        """Say no more for this client. A forked child must not speak for its parent."""
        self._has_ended = True
        if self._leave_when_dropped:
            self._leave_when_dropped.detach()

    def _should_open(self) -> bool:
        return time.monotonic() >= self._reopening.at and not self._has_ended

    def _open(self) -> None:
        signals: _Signals = queue.SimpleQueue()
        reopening = _Reopening(at=math.inf)

        def on_end(call: Any) -> None:
            signals.put("stop")
            reopening.at = time.monotonic() + (0 if call.code() in _LOST else _REFUSED_SECONDS)

        first = Heartbeat(client=self._client, reconnect=self._connection.reconnect)
        with self._connection.stub(ClientsStub) as stub:
            metadata = self._connection.metadata()
            self._call = stub.Attend.future(_heartbeats(first, signals), metadata=metadata)
            # With a callback, gRPC also keeps the call alive after this object, until it has left.
            self._call.add_done_callback(on_end)
        self._reopening = reopening
        if self._leave_when_dropped:
            self._leave_when_dropped.detach()
        self._leave_when_dropped = weakref.finalize(self, signals.put, "leave")
        self._leave_when_dropped.atexit = False  # `leave` is called then, and waits for the answer


def _heartbeats(first: Heartbeat, signals: _Signals) -> Iterator[Heartbeat]:
    """Runs on a thread of gRPC's."""
    yield first
    while True:
        try:
            signal = signals.get(timeout=wire.HEARTBEAT_SECONDS)
        except queue.Empty:
            yield Heartbeat()
            continue
        if signal == "leave":
            yield Heartbeat(leave=True)
        return


def _keep(reference: weakref.ref[Presence]) -> None:
    while True:
        time.sleep(_RETURN_SECONDS)
        if (presence := reference()) is None or presence._has_ended:
            return
        with contextlib.suppress(Error, ReferenceError):  # the client is closed or dropped
            presence.attend()
        del presence
