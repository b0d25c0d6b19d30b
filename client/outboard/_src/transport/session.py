"""Keeps eager tensors on the server for exactly as long as this process refers to them."""

import contextlib
import functools
import queue
import secrets
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import grpc

from outboard._src.transport.channel import Channel
from outboard_protocol import wire
from outboard_protocol.errors import Error, InvalidArgumentError
from outboard_protocol.v1.service_pb2 import HoldRequest, RunRequest
from outboard_protocol.v1.service_pb2_grpc import OutboardStub

_RELEASES_PER_MESSAGE = 100_000
_BATCH_SECONDS = 0.05  # Releases go this often. In a busy loop, the steps carry most of them.


class Held:
    """A tensor on the server. Dropping this object frees it."""

    __slots__ = ("__del__", "_releases", "_session", "name", "number", "spec")
    spec: wire.TensorSpec

    def __init__(self, session: "Session", releases: "_Releases", number: int) -> None:
        self._session = session  # The session ends when nothing refers to it.
        self.number = number
        self.name = releases.session_name, number
        self._releases = releases
        # Python would swallow a Ctrl-C that came during a method, so this runs no Python at all.
        self.__del__ = functools.partial(releases.add, number)

    @property
    def workspace(self) -> str:
        return self._session.workspace


class _Releases:
    """The numbers of dropped tensors. Adding one takes no lock, since `__del__` runs anywhere."""

    def __init__(self) -> None:
        self.session_name = secrets.token_hex(16)
        self.signals: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._numbers: deque[int] = deque()
        self.add = self._numbers.append
        self._last_batch: list[int] = []  # that went on the stream `Hold`
        self._taking = threading.Lock()

    def take_for_step(self) -> list[int]:
        """Return what a step frees first. That includes the last batch, which it may overtake."""
        with self._taking:
            batch, self._last_batch = self._last_batch, []
            return batch + self._take()

    def _take_batch(self) -> list[int]:
        with self._taking:
            if batch := self._take():
                self._last_batch = batch
            return batch

    def _take(self) -> list[int]:
        count = min(len(self._numbers), _RELEASES_PER_MESSAGE)
        return [self._numbers.popleft() for _ in range(count)]

    def requests(self, signals: queue.SimpleQueue[str]) -> Iterator[HoldRequest]:
        yield HoldRequest(session=self.session_name)
        signal = None
        while not signal:
            try:
                signal = signals.get(timeout=_BATCH_SECONDS)
            except queue.Empty:
                while released := self._take_batch():
                    yield HoldRequest(released=released)
        if signal == "end":
            yield HoldRequest(end=True)

    def signal(self, what: str) -> None:
        self.signals.put(what)


class Session:
    """The tensors that are held in one workspace. They last as long as its gRPC stream `Hold`."""

    _call: Any
    _ended_call: Any
    _next_number: int

    def __init__(self, channel: Channel, workspace: str) -> None:
        self._channel = channel
        self.workspace = workspace
        self.start_afresh()
        channel.attach(self)

    def new_tensors(self, count: int) -> list[Held]:
        """Return handles with consecutive numbers, for a step to hold its outputs under."""
        with self._lock:
            first, self._next_number = self._next_number, self._next_number + count
        return [Held(self, self._releases, number) for number in range(first, first + count)]

    @contextlib.contextmanager
    def holding(self, step: RunRequest.Step, handles: Sequence[Held]) -> Iterator[None]:
        """Have a step that the block sends hold its outputs, and free the dropped tensors first."""
        releases = self._releases
        first = handles[0].number if handles else self._next_number
        if any(h._releases is not releases or h.number != n for n, h in enumerate(handles, first)):
            raise InvalidArgumentError("the handles must be consecutive, and of this session")
        if self._call is None or self._call is self._ended_call:
            self.reopen()
        step.hold_outputs.session, step.hold_outputs.number = releases.session_name, first
        try:
            step.released.extend(releases.take_for_step())
            yield
        except BaseException:  # The step may not have arrived, and releasing twice does no harm.
            for number in step.released:
                releases.add(number)
            raise

    def reopen(self) -> None:
        self._channel.retrying(self._open)

    def pause(self) -> None:
        """End the stream but not the session, since the channel is about to close."""
        if (call := self._call) is not None:
            self._call, self._is_paused = None, True
            call.cancel()
            self._releases.signal("pause")

    def resume(self) -> None:
        if self._is_paused:
            self._open()

    def end(self) -> None:
        call, self._call = self._call, None
        if call is not None:
            self._releases.signal("end")
            with contextlib.suppress(grpc.FutureTimeoutError, grpc.FutureCancelledError):
                call.exception(timeout=1)

    def start_afresh(self) -> None:
        """Take a new name. So a forked child can read its parent's tensors, but not free them."""
        self._lock = threading.Lock()
        self._releases = _Releases()
        self._next_number = 0
        self._call = self._ended_call = None
        self._is_paused = False
        weakref.finalize(self, self._releases.signal, "end")

    def _open(self) -> None:
        with self._channel.stub(OutboardStub) as stub, self._lock:
            self._releases.signal("pause")  # This ends the previous stream's thread.
            self._releases.signals = queue.SimpleQueue()
            requests = self._releases.requests(self._releases.signals)
            call = stub.Hold(requests, metadata=self._channel.metadata(self.workspace))
            next(call)
            self._call, self._is_paused = call, False
        call.add_done_callback(functools.partial(_on_end, weakref.ref(self)))


def _on_end(reference: weakref.ref[Session], call: Any) -> None:
    """Reopen a lost stream at once, since the server keeps its tensors only for a short time."""

    def reconnect() -> None:
        if session := reference():
            with contextlib.suppress(Error):
                session.reopen()

    if (session := reference()) and session._call is call:
        session._ended_call = call
        if call.code() == grpc.StatusCode.UNAVAILABLE:
            threading.Thread(target=reconnect, daemon=True).start()
