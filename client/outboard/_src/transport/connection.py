"""One channel to a server, opened on demand; and the one place where gRPC's errors become ours."""

import contextlib
import urllib.parse
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeVar

import grpc

from outboard._src.transport import channels, forking, interruptions
from outboard._src.transport.changes import PendingChange
from outboard._src.transport.presence import Presence
from outboard._src.transport.retries import ConnectionLost, Lanes, Marks, Patience
from outboard._src.transport.steps import StepStream
from outboard._src.transport.transfers import FramedStub
from outboard_protocol import errors, wire
from outboard_protocol.credentials import Credentials
from outboard_protocol.v1.service_pb2_grpc import OutboardStub

Metadata = tuple[tuple[str, str], ...]

_Result = TypeVar("_Result")

_MAX_IDLE_STREAMS = 16
_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),  # share no other client's failed attempts
)
_BY_STATUS = {
    grpc.StatusCode.CANCELLED: errors.CancelledError,
    grpc.StatusCode.DEADLINE_EXCEEDED: errors.DeadlineError,
    grpc.StatusCode.RESOURCE_EXHAUSTED: errors.LimitError,
    grpc.StatusCode.UNAUTHENTICATED: errors.AuthenticationError,
}


class OwnedServer(Protocol):
    def stop(self) -> None: ...


class LongCall(Protocol):
    """A call that stays open while the channel is otherwise idle."""

    def pause(self) -> None: ...
    def resume(self) -> None: ...
    def end(self) -> None: ...
    def start_afresh(self) -> None: ...


class Connection:
    def __init__(
        self, credentials: Credentials, reconnect: float = 0, server: OwnedServer | None = None
    ) -> None:
        """After a lost connection, calls try again for `reconnect` seconds."""
        self.credentials = credentials
        self.address = credentials.address
        self.reconnect = reconnect
        self.lanes = Lanes()
        self.presence = Presence(self)
        self.changes: set[PendingChange] = set()  # that are in progress
        self.marks = Marks()
        self.is_closing = False
        self._server = server
        self._metadata = ((wire.PROTOCOL_KEY, str(wire.PROTOCOL)), *credentials.metadata())
        self._channel: grpc.Channel | None = None
        self._stubs: dict[type, Any] = {}
        self._idle: list[StepStream] = []
        self._long_calls: weakref.WeakSet[LongCall] = weakref.WeakSet()
        self._calls = 0
        self._is_closed = False
        forking.watch(self)

    def metadata(self, workspace: str | None = None) -> Metadata:
        if workspace is None:
            return self._metadata
        named = (wire.WORKSPACE_KEY, urllib.parse.quote(workspace, safe=""))
        return (*self._metadata, named, (wire.SEEN_KEY, self.marks.of(workspace)))

    def retrying(self, attempt: Callable[[], _Result]) -> _Result:
        """For what is safe to repeat: make it again for as long as the connection is lost."""
        patience = None
        while True:
            try:
                result = attempt()
            except ConnectionLost as error:
                patience = patience or Patience(self.reconnect)
                patience.wait(error)
                continue
            if patience:
                self.resume()
            return result

    def begin(self, change: PendingChange) -> None:
        """Either `close` finds the change and settles it, or the change is refused."""
        forking.require_usable()
        self.changes.add(change)
        if self.is_closing:
            self.changes.discard(change)
            raise errors.UnavailableError("the client has been closed")

    @contextlib.contextmanager
    def stub(self, kind: type = OutboardStub) -> Iterator[Any]:
        """Every use of gRPC happens inside this block."""
        with forking.lock:
            forking.require_usable()
            if self._is_closed:
                raise errors.UnavailableError("the client has been closed")
            if self._channel is None:
                self._channel = channels.open_channel(
                    self.credentials, [*wire.CHANNEL_OPTIONS, *_OPTIONS]
                )
            if kind not in self._stubs:
                self._stubs[kind] = kind(self._channel)
            stub = self._stubs[kind]
            self._calls += 1
        is_lost = False
        try:
            yield stub
        except grpc.RpcError as failure:
            error = self._translate(failure)
            is_lost = isinstance(error, ConnectionLost)
            raise error from None
        except ValueError:
            if not self._is_closed:
                raise
            raise errors.UnavailableError("the client has been closed") from None
        except BaseException as other:
            interruptions.release_leaked_lock(other)
            if interruption := interruptions.hidden_by(other):
                raise interruption from None
            raise
        finally:
            with forking.lock:
                self._calls -= 1
                if is_lost:  # so that the next call dials at once, instead of backing off
                    self.suspend()

    @contextlib.contextmanager
    def steps(self, workspace: str) -> Iterator[StepStream]:
        """A Run stream for the caller alone. It is kept for the next if all has been answered."""
        with self.stub(FramedStub) as stub:
            self.presence.attend()
            if (stream := self._take_idle(workspace)) is None:
                with interruptions.deferred():
                    stream = StepStream(stub.Run, workspace, self.metadata(workspace), self.marks)
            try:
                yield stream
            except BaseException as error:
                interruptions.release_leaked_lock(error)
                raise
            finally:
                self._put_back(stream)

    def suspend(self) -> bool:
        if self._calls == 0:
            self._close_channel()
        return self._calls == 0

    def resume(self) -> None:
        if self.presence.private_workspaces:  # They are deleted if the client stays away.
            with contextlib.suppress(errors.Error):
                self.presence.attend()
        for call in list(self._long_calls):
            with contextlib.suppress(errors.Error):  # its next use will try again, and say why not
                call.resume()

    def disown(self) -> None:
        self.presence.abandon()
        if not forking.is_broken():  # or even dropping a call would reach into gRPC
            self._become_another_client()
            for call in list(self._long_calls):
                call.start_afresh()

    def leave(self) -> None:
        """A later exit handler may still make calls, and does so as a new client.

        With a daemon thread's call in progress, the process ends as a killed one does.
        """
        if not (forking.is_broken() or self.changes):
            presence = self.presence
            self._become_another_client()
            presence.leave()

    def attach(self, call: LongCall) -> None:
        with forking.lock:
            self._long_calls.add(call)

    def close(self) -> None:
        self.is_closing = True
        try:
            if not forking.is_broken():
                for change in list(self.changes):  # while the server can still be asked
                    change.settle()
                for call in list(self._long_calls):
                    call.end()
                self.presence.leave()
        finally:
            with forking.lock:
                self._is_closed = True
                self._close_channel()
            if self._server:
                self._server.stop()

    def _become_another_client(self) -> None:
        self.lanes, self.changes = Lanes(), set()
        self.presence = Presence(self)

    def _take_idle(self, workspace: str) -> StepStream | None:
        with forking.lock:
            for stream in reversed(self._idle):
                if stream.workspace == workspace and stream.is_reusable:
                    self._idle.remove(stream)
                    return stream
        return None

    def _put_back(self, stream: StepStream) -> None:
        with forking.lock:
            if forking.is_broken():
                return
            if not stream.is_reusable:
                stream.close()
                return
            self._idle.append(stream)
            if len(self._idle) > _MAX_IDLE_STREAMS:
                self._idle.pop(0).close()

    def _close_channel(self) -> None:
        if self._channel is not None and not forking.is_broken():
            for call in list(self._long_calls):
                call.pause()
            while self._idle:
                self._idle.pop().close()
            self._channel.close()
            self.presence.note_closed_channel()
            self._channel, self._stubs = None, {}
            forking.note_closed_channel()

    def _translate(self, failure: Any) -> errors.Error:
        code, details = failure.code(), failure.details() or ""
        trailers = dict(failure.trailing_metadata() or ())
        reason = trailers.get(wire.REASON_KEY)
        if reason == errors.RolledBackError.reason:
            self.marks.forget(urllib.parse.unquote(trailers.get(wire.WORKSPACE_KEY, "")))
        if reason == errors.WorkspaceNotFoundError.reason and any(
            name in details for name in list(self.presence.private_workspaces)
        ):
            details = (
                "this client's private workspace is gone with all that it held: the server deletes "
                "it when the client has been out of touch for too long, or stops without a data "
                f"folder ({details})"
            )
        if reason is not None:
            return errors.BY_REASON.get(reason, errors.Error)(details)
        is_cut_off = code == grpc.StatusCode.CANCELLED and not self._is_closed
        if code == grpc.StatusCode.UNAVAILABLE or is_cut_off:
            return ConnectionLost(f"cannot reach the server at {self.address}: {details}")
        if code == grpc.StatusCode.UNIMPLEMENTED:
            return errors.ProtocolError(
                f"the server at {self.address} does not speak Outboard's protocol {wire.PROTOCOL}"
            )
        return _BY_STATUS.get(code, errors.InternalError)(f"{self.address}: {details}")
