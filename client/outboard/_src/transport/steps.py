"""The client's end of the gRPC stream `Run`, and a pool of such streams."""

import contextlib
import math
import queue
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from outboard._src.transport import forking, interruptions, outcomes, transfers
from outboard._src.transport.channel import Channel
from outboard._src.transport.presence import Presence
from outboard._src.transport.retries import ConnectionLost
from outboard_protocol import errors, limits, wire
from outboard_protocol.framing import RUN_REQUESTS, Frame
from outboard_protocol.v1.service_pb2 import Reason, RunRequest, RunResponse

_MAX_IDLE_STREAMS = 16
_BUNDLE_BYTES = 2 << 20  # A server takes messages of twice this size.
# Counting each feed as this large keeps a bundle within the limit on the number of feeds.
_BYTES_PER_FEED = _BUNDLE_BYTES // limits.MAX_FEEDS


class StepFailure(Exception):
    """The server has answered that a step failed. The gRPC stream is intact."""

    def __init__(self, error: errors.Error) -> None:
        self.error = error


class Packed:
    """A copy of a step's feeds, ready to be sent any number of times."""

    def __init__(self, feeds: Sequence[np.ndarray]) -> None:
        chunks = wire.cut(feeds)
        self.nbytes = sum([feed.nbytes for feed in feeds])
        self.first_chunk = b"".join(next(chunks))
        self.later_messages = [RUN_REQUESTS.message(None, pieces) for pieces in chunks]


class _SmallStep(NamedTuple):
    """A step whose feeds are one chunk, so that it can share a message with others."""

    step: RunRequest.Step
    data: bytes


_Outbox = queue.SimpleQueue[_SmallStep | Iterable[bytes] | None]


class StepStream:
    """Steps go in and their answers come out, in order. Sending never blocks."""

    def __init__(self, run: Any, channel: Channel, workspace: str) -> None:
        self.workspace = workspace
        self.arrived: deque[Frame[RunResponse]] = deque()  # `receive` takes these without waiting.
        self._revisions = channel.revisions
        self._sent = self._answered = 0  # One thread may send while another receives.
        self._outbox: _Outbox = queue.SimpleQueue()
        self._end_requests = weakref.finalize(self, self._outbox.put, None)
        self._call = run(_requests(self._outbox), metadata=channel.metadata(workspace))

    @property
    def is_reusable(self) -> bool:
        return self._sent == self._answered and self._end_requests.alive and self._call.is_active()

    def send(self, step: RunRequest.Step, feeds: Sequence[np.ndarray] | Packed) -> None:
        """Queue a step. Arrays are read later, so they must not change before it is answered.

        Steps with packed feeds that queue up here go out together.
        """
        self._sent += 1
        step.seen = self._revisions.get(self.workspace, "")
        if isinstance(feeds, Packed) and not feeds.later_messages:
            self._outbox.put(_SmallStep(step, feeds.first_chunk))
            return
        header = RunRequest(step=step)
        if isinstance(feeds, Packed):
            first = RUN_REQUESTS.message(header, [feeds.first_chunk])
            self._outbox.put([first, *feeds.later_messages])
        elif sum([feed.nbytes for feed in feeds]) <= wire.CHUNK_BYTES:
            self._outbox.put([RUN_REQUESTS.message(header, *wire.cut(feeds))])
        else:
            messages = RUN_REQUESTS.write(header, feeds)
            self._outbox.put(transfers.upload("arguments", feeds, messages))

    def receive(self, held: int = 0) -> list[Any]:
        """Return the next step's outputs: specs for the first `held`, and arrays for the rest.

        A failed step raises StepFailure. After any other exception, the stream is of no more use.
        """
        if not self.arrived:
            if (first := next(self._call, None)) is None:
                raise ConnectionLost("the server ended the stream without an answer")
            self.arrived += [first, *[Frame(later, later.data) for later in first.header.more]]
        header, data = frame = self.arrived.popleft()
        if header.HasField("failure"):
            error = error_of(header.failure)
            if isinstance(error, errors.RolledBackError):
                self._revisions.pop(self.workspace, None)
            self._answered += 1
            raise StepFailure(error)
        if header.committed:
            outcomes.note_effect()
        self._revisions.note(self.workspace, header.seen)
        specs = [wire.decode_spec(spec) for spec in header.outputs]
        if (arrays := _arrays_in(data, specs[held:])) is None:
            arrays = transfers.download("outputs", header.outputs[held:], frame, self._call)
        self._answered += 1
        return specs[:held] + arrays

    def cancel_steps(self) -> None:
        """Cancel the steps that were sent. The stream ends once each has been answered."""
        self._outbox.put([RunRequest(cancel=True).SerializeToString()])
        self._end_requests()

    def close(self) -> None:
        self._call.cancel()
        self._end_requests()


class StepStreams:
    """Keeps step streams open between steps, since opening one costs more than a small step."""

    def __init__(self, channel: Channel, presence: Presence) -> None:
        self._channel = channel
        self._presence = presence
        self._idle: list[StepStream] = []
        channel.attach(self)

    @contextlib.contextmanager
    def lease(self, workspace: str) -> Iterator[StepStream]:
        """Yield a stream for the caller alone. It is kept if all its steps have been answered."""
        with self._channel.stub(transfers.FramedStub) as stub:
            if not self._presence.attendance.is_open:
                self._presence.attend()
            if (stream := self._take_idle(workspace)) is None:
                with interruptions.deferred():
                    stream = StepStream(stub.Run, self._channel, workspace)
            try:
                yield stream
            except BaseException as error:
                interruptions.release_leaked_lock(error)
                raise
            finally:
                self._put_back(stream)

    def pause(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def resume(self) -> None:
        """Do nothing, since the next step opens a stream for itself."""

    def _take_idle(self, workspace: str) -> StepStream | None:
        with forking.lock:
            for stream in reversed(self._idle):
                if stream.workspace == workspace and stream.is_reusable:
                    self._idle.remove(stream)
                    return stream
        return None

    def _put_back(self, stream: StepStream) -> None:
        with forking.lock:
            if forking.is_broken:
                return
            if not stream.is_reusable:
                stream.close()
                return
            self._idle.append(stream)
            if len(self._idle) > _MAX_IDLE_STREAMS:
                self._idle.pop(0).close()


def error_of(failure: RunResponse.Failure, prefix: str = "") -> errors.Error:
    reason = Reason.Name(failure.reason) if failure.reason in Reason.values() else ""
    kind = errors.BY_REASON.get(reason.removeprefix("REASON_"), errors.Error)
    return kind(prefix + failure.message)


def _arrays_in(data: bytes | memoryview, specs: Sequence[wire.TensorSpec]) -> list[Any] | None:
    """Copy the arrays out of one message's data, or return None unless it holds exactly them."""
    arrays, start = [], 0
    for dtype, shape in specs:
        count = math.prod(shape)
        if (end := start + count * dtype.itemsize) > len(data):
            return None
        arrays.append(np.frombuffer(data, dtype, count, start).reshape(shape).copy())
        start = end
    return arrays if start == len(data) else None


def _requests(outbox: _Outbox) -> Iterator[bytes]:
    """Yield the messages, on gRPC's thread. A bundle goes when it is full, or nothing waits."""
    bundle: list[_SmallStep] = []
    size = 0
    while (item := outbox.get()) is not None:
        if isinstance(item, _SmallStep):
            nbytes = item.step.ByteSize() + len(item.data) + _BYTES_PER_FEED * len(item.step.feeds)
            if bundle and size + nbytes > _BUNDLE_BYTES:
                yield _flush(bundle)
            size = size + nbytes if bundle else nbytes
            bundle.append(item)
            if outbox.empty():
                yield _flush(bundle)
        else:
            if bundle:
                yield _flush(bundle)
            yield from item
        del item  # Without this, an idle stream would keep the last step's feeds in memory.


def _flush(bundle: list[_SmallStep]) -> bytes:
    """Empty the bundle into one message."""
    (first, *more), data = zip(*bundle, strict=True)
    bundle.clear()
    return RUN_REQUESTS.message(RunRequest(step=first, more=more), data)
