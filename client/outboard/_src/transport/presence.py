"""Tells the server that this client lives, so that it can clean up when the client is gone."""

import contextlib
import queue
import threading
import time
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import grpc

from outboard._src.transport import forking, interruptions
from outboard._src.transport.channel import Channel
from outboard_protocol import wire
from outboard_protocol.errors import Error
from outboard_protocol.v1.clients_pb2 import Heartbeat, LeaveRequest
from outboard_protocol.v1.clients_pb2_grpc import ClientsStub

_Signals = queue.SimpleQueue[Literal["leave", "stop"]]

_LEAVE_SECONDS = 5.0
_RETURN_SECONDS = 1.0  # between the attempts of an idle client to attend again
_REFUSED_SECONDS = 30.0  # between them, if the server has refused the last
_LOST = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)


@dataclass
class Attendance:
    """The state of one Attend stream. gRPC holds this, so it must not refer to the client."""

    is_open: bool = False
    reopen_at: float = 0


class Presence:
    """The Attend stream of clients.proto. It opens with the client's first changing call."""

    def __init__(self, channel: Channel, client_id: str) -> None:
        self.attendance = Attendance()
        self._channel = channel
        self._client_id = client_id
        self._call: Any = None
        self._leave_when_dropped: weakref.finalize | None = None
        self._thread: threading.Thread | None = None
        self._has_ended = False
        channel.attach(self)

    def attend(self) -> None:
        """Open the stream unless it is open. This never waits for the server."""
        if self._should_open():
            # The lock keeps a fork from finding the channel in use by the background thread.
            with forking.lock, interruptions.deferred():
                if self._should_open():
                    self._open()

    def pause(self) -> None:
        self.attendance = Attendance()  # gRPC reports the stream's end only later.

    def resume(self) -> None:
        if self._channel.private_workspaces:
            self.attend()

    def keep(self, workspace: str) -> None:
        """Keep a private workspace from being deleted, by attending again even while idle."""
        with forking.lock:
            self._channel.private_workspaces.add(workspace)
            if self._thread is None:
                name, args = "outboard-presence", [weakref.ref(self)]
                self._thread = threading.Thread(None, _keep_attending, name, args, daemon=True)
                self._thread.start()

    def leave(self) -> None:
        """Have the server clean up, and wait for that. If this fails, it sees the stream break."""
        with forking.lock:
            self.abandon()
            call, self._call = self._call, None
        if call is not None:
            with contextlib.suppress(Error), self._channel.stub(ClientsStub) as stub:
                request = LeaveRequest(client=self._client_id)
                stub.Leave(request, _LEAVE_SECONDS, self._channel.metadata())
            call.cancel()

    def abandon(self) -> None:
        """Send nothing more under this id. A forked child must not speak for its parent."""
        self._has_ended = True
        if self._leave_when_dropped:
            self._leave_when_dropped.detach()

    def _should_open(self) -> bool:
        last = self.attendance
        return not (last.is_open or self._has_ended) and time.monotonic() >= last.reopen_at

    def _open(self) -> None:
        signals: _Signals = queue.SimpleQueue()
        attendance = Attendance(is_open=True)

        def on_end(call: Any) -> None:
            signals.put("stop")
            delay = 0 if call.code() in _LOST else _REFUSED_SECONDS
            attendance.reopen_at, attendance.is_open = time.monotonic() + delay, False

        first = Heartbeat(client=self._client_id, reconnect=self._channel.reconnect)
        with self._channel.stub(ClientsStub) as stub:
            metadata = self._channel.metadata()
            self._call = stub.Attend.future(_heartbeats(first, signals), metadata=metadata)
            # With a callback, gRPC keeps the call alive after this object, until it has left.
            self._call.add_done_callback(on_end)
        self.attendance = attendance
        if self._leave_when_dropped:
            self._leave_when_dropped.detach()
        self._leave_when_dropped = weakref.finalize(self, signals.put, "leave")
        self._leave_when_dropped.atexit = False  # At exit, `leave` is called instead.


def _heartbeats(first: Heartbeat, signals: _Signals) -> Iterator[Heartbeat]:
    """Yield the stream's messages, on a thread of gRPC's."""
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


def _keep_attending(reference: weakref.ref[Presence]) -> None:
    while True:
        time.sleep(_RETURN_SECONDS)
        if (presence := reference()) is None or presence._has_ended:
            return
        with contextlib.suppress(Error):  # The client is closed, or the server is away.
            presence.attend()
        del presence
