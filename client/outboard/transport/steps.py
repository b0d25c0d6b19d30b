"""The client's end of a Run stream."""

import itertools
import queue
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from outboard import errors, wire
from outboard.transport import transfers
from outboard.transport.retries import ConnectionLost, Marks
from outboard.v1.service_pb2 import Reason, RunRequest

# A step's outputs (only their specs, if the server holds them), or why it failed.
Answer = list[Any] | errors.Error


class StepStream:
    """Steps go in and their answers come out, in order. Sending never blocks."""

    def __init__(self, run: Any, workspace: str, metadata: Any, marks: Marks) -> None:
        self.workspace = workspace
        self._marks = marks
        self._unanswered: deque[bool] = deque()  # whether each step's outputs stay on the server
        self._outbox: queue.SimpleQueue[Iterable[RunRequest] | None] = queue.SimpleQueue()
        self._end_requests = weakref.finalize(self, self._outbox.put, None)
        requests = itertools.chain.from_iterable(iter(self._outbox.get, None))
        self._call = run(requests, metadata=metadata)

    @property
    def is_reusable(self) -> bool:
        return not self._unanswered and self._call.is_active()

    def send(self, handle: str, feeds: Sequence[np.ndarray], **fields: Any) -> None:
        """`fields` are RunRequest.Step's. The feeds must not change until the answer comes."""
        specs, seen = map(wire.encode_spec, feeds), self._marks.of(self.workspace)
        step = RunRequest.Step(handle=handle, feeds=specs, seen=seen, **fields)
        self._unanswered.append(step.HasField("hold_outputs"))
        self._outbox.put(_requests(step, feeds))

    def cancel(self) -> None:
        self._outbox.put([RunRequest(cancel=True)])

    def receive(self) -> Answer:
        """The answer to the oldest step that has had none. Raises if the stream itself broke."""
        header = next(self._call, None)
        if header is None:
            raise ConnectionLost("the server ended the stream without an answer")
        answer: Answer
        if header.HasField("failure"):
            is_known = header.failure.reason in Reason.values()
            reason = Reason.Name(header.failure.reason) if is_known else ""
            kind = errors.BY_REASON.get(reason.removeprefix("REASON_"), errors.Error)
            answer = kind(header.failure.message)
        elif self._unanswered[0]:
            answer = [wire.decode_spec(spec) for spec in header.outputs]
        else:
            answer = transfers.download("outputs", header.outputs, header, self._call)
        self._unanswered.popleft()
        self._marks.note(self.workspace, header.seen)
        if isinstance(answer, errors.RolledBackError):
            self._marks.forget(self.workspace)
        return answer

    def close(self) -> None:
        self._call.cancel()
        self._end_requests()


def _requests(step: RunRequest.Step, feeds: Sequence[np.ndarray]) -> Iterator[RunRequest]:
    chunks = transfers.upload("arguments", feeds)
    yield RunRequest(step=step, data=next(chunks))
    for chunk in chunks:
        yield RunRequest(data=chunk)
