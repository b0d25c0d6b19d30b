"""The client's end of a Run stream."""

import queue
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from outboard._src.transport import outcomes, transfers
from outboard._src.transport.retries import ConnectionLost, Marks
from outboard_protocol import errors, limits, wire
from outboard_protocol.framing import RUN_REQUESTS, Frame
from outboard_protocol.v1.graph_pb2 import TensorSpec
from outboard_protocol.v1.service_pb2 import Reason, RunRequest, RunResponse

# A step's outputs (only their specs, if the server holds them), or why it failed.
Answer = list[Any] | errors.Error

_BUNDLE_BYTES = 2 << 20  # a server takes messages of twice that
_BYTES_PER_FEED = _BUNDLE_BYTES // limits.MAX_FEEDS  # which keeps a bundle within that limit


class Packed:
    """Feeds as they are now, ready to be sent any number of times."""

    def __init__(self, feeds: Sequence[np.ndarray]) -> None:
        chunks = wire.cut(feeds)
        self.specs = list(map(wire.encode_spec, feeds))
        self.nbytes = sum([feed.nbytes for feed in feeds])
        self.first_chunk = b"".join(next(chunks))
        self.later_messages = [RUN_REQUESTS.message(None, pieces) for pieces in chunks]


class _Whole(NamedTuple):
    """A step whose feeds are one chunk, so that it can share a message."""

    step: RunRequest.Step
    data: bytes


_Outbox = queue.SimpleQueue[_Whole | Iterable[bytes] | None]


class StepStream:
    """Steps go in and their answers come out, in order. Sending never blocks."""

    def __init__(self, run: Any, workspace: str, metadata: Any, marks: Marks) -> None:
        self.workspace = workspace
        self._marks = marks
        self._sent = self._answered = 0  # two counts, as two threads may keep them
        self._outbox: _Outbox = queue.SimpleQueue()
        self._end_requests = weakref.finalize(self, self._outbox.put, None)
        self._call = run(_requests(self._outbox), metadata=metadata)

    @property
    def is_reusable(self) -> bool:
        return self._sent == self._answered and self._end_requests.alive and self._call.is_active()

    def exchange(self, step: Mapping[str, Any], feeds: Sequence[np.ndarray]) -> Answer:
        """One step by itself. `step` has RunRequest.Step's fields."""
        header = RunRequest(step=self._begin(step, list(map(wire.encode_spec, feeds))))
        self._outbox.put(transfers.upload("arguments", feeds, RUN_REQUESTS.write(header, feeds)))
        return self.receive(is_held="hold_outputs" in step)[0]

    def send(self, step: Mapping[str, Any], feeds: Packed) -> None:
        """A step of a pipeline. Those that queue up here go out together."""
        header = RunRequest.Step(**self._begin(step, feeds.specs))
        if feeds.later_messages:
            first = RUN_REQUESTS.message(RunRequest(step=header), [feeds.first_chunk])
            self._outbox.put([first, *feeds.later_messages])
        else:
            self._outbox.put(_Whole(header, feeds.first_chunk))

    def receive(self, is_held: bool = False) -> list[Answer]:
        """The next answers: at least one. Raises if the stream itself broke, or has ended."""
        first: Frame[RunResponse] | None = next(self._call, None)
        if first is None:
            raise ConnectionLost("the server ended the stream without an answer")
        answers = [self._answer(first.header, first, is_held)]
        for later in first.header.more:
            answers.append(self._answer(later, later, is_held))
        self._answered += len(answers)
        return answers

    def wind_up(self) -> None:
        """Cancel the steps that were sent. The stream ends once each has been answered."""
        self._outbox.put([RunRequest(cancel=True).SerializeToString()])
        self._end_requests()

    def close(self) -> None:
        self._call.cancel()
        self._end_requests()

    def _begin(self, step: Mapping[str, Any], feeds: Sequence[TensorSpec]) -> dict[str, Any]:
        self._sent += 1
        return {**step, "feeds": feeds, "seen": self._marks.of(self.workspace)}

    def _answer(self, header: RunResponse, with_data: Any, is_held: bool) -> Answer:
        if header.HasField("failure"):
            error = _as_error(header.failure)
            if isinstance(error, errors.RolledBackError):
                self._marks.forget(self.workspace)
            return error
        if header.committed:
            outcomes.note_effect()
        self._marks.note(self.workspace, header.seen)
        if is_held:
            return [wire.decode_spec(spec) for spec in header.outputs]
        return transfers.download("outputs", header.outputs, with_data, self._call)


def _requests(outbox: _Outbox) -> Iterator[bytes]:
    """Runs on a thread of gRPC's. A bundle goes out when it is full, or nothing else waits."""
    bundle: list[_Whole] = []
    size = 0
    while (item := outbox.get()) is not None:
        if isinstance(item, _Whole):
            nbytes = item.step.ByteSize() + len(item.data) + _BYTES_PER_FEED * len(item.step.feeds)
            if bundle and size + nbytes > _BUNDLE_BYTES:
                yield _emptied(bundle)
            size = size + nbytes if bundle else nbytes
            bundle.append(item)
            if outbox.empty():
                yield _emptied(bundle)
        else:
            if bundle:
                yield _emptied(bundle)
            yield from item
        del item  # or an idle stream would keep its feeds


def _emptied(bundle: list[_Whole]) -> bytes:
    (first, *more), data = zip(*bundle, strict=True)
    bundle.clear()
    return RUN_REQUESTS.message(RunRequest(step=first, more=more), data)


def _as_error(failure: RunResponse.Failure) -> errors.Error:
    reason = Reason.Name(failure.reason) if failure.reason in Reason.values() else ""
    return errors.BY_REASON.get(reason.removeprefix("REASON_"), errors.Error)(failure.message)
