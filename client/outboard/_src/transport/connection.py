"""A client's standing with one server: its id, and what becomes of that on fork, exit and close."""

import functools
import weakref

from outboard._src.transport import forking
from outboard._src.transport.channel import Channel
from outboard._src.transport.child_server import ChildServer
from outboard._src.transport.outcomes import Changes
from outboard._src.transport.presence import Presence
from outboard._src.transport.session import Session
from outboard._src.transport.steps import StepStreams
from outboard._src.transport.watchers import watchers
from outboard_protocol.credentials import Credentials
from outboard_protocol.v1.workspaces_pb2 import GetUserRequest
from outboard_protocol.v1.workspaces_pb2_grpc import WorkspacesStub


class Connection:
    def __init__(
        self, credentials: Credentials, reconnect: float = 0, server: ChildServer | None = None
    ) -> None:
        """`server` is a private one, which is stopped when the connection is closed."""
        self.channel = Channel(credentials, reconnect)
        self.address = credentials.address
        self._server = server
        self._sessions: weakref.WeakSet[Session] = weakref.WeakSet()
        self._take_new_id()
        forking.watch(self)

    @property
    def is_embedded(self) -> bool:
        return self._server is not None

    @functools.cached_property
    def user(self) -> str:
        return self.channel.call(WorkspacesStub, "GetUser", GetUserRequest()).name

    def new_session(self, workspace: str) -> Session:
        with forking.lock:
            self._sessions.add(session := Session(self.channel, workspace))
        return session

    def suspend(self) -> bool:
        return self.channel.suspend()

    def resume(self) -> None:
        self.channel.resume()

    def disown(self) -> None:
        self.presence.abandon()
        if not forking.is_broken:  # In a broken child, even dropping a call would reach into gRPC.
            self.changes.is_disowned = True
            self._take_new_id()
            for session in list(self._sessions):
                session.start_afresh()

    def leave(self) -> None:
        """Say goodbye at exit. A later exit handler may still make calls, under a new id.

        If a daemon thread has a call in progress, the process ends as a killed one does.
        """
        if not (forking.is_broken or self.changes.pending):
            presence = self.presence
            self._take_new_id()
            presence.leave()

    def close(self) -> None:
        try:
            for watcher in watchers:
                watcher.before_close(self)
        finally:
            self._close()

    def _close(self) -> None:
        self.channel.is_closing = True
        try:
            if not forking.is_broken:
                for change in list(self.changes.pending):  # The server can still be asked now.
                    change.settle()
                for session in list(self._sessions):
                    session.end()
                self.presence.leave()
        finally:
            self.channel.close()
            if self._server:
                self._server.stop()

    def _take_new_id(self) -> None:
        self.channel.private_workspaces.clear()
        self.changes = Changes(self.channel)
        self.presence = Presence(self.channel, self.changes.client_id)
        self.step_streams = StepStreams(self.channel, self.presence)
