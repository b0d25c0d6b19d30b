"""The client's end of a Run stream."""

import itertools
import queue
import weakref
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from outboard import errors, wire
from outboard.framing import RUN_REQUESTS
from outboard.transport import transfers
from outboard.transport.retries import ConnectionLost, Marks
from outboard.v1.graph_pb2 import TensorSpec
from outboard.v1.service_pb2 import Reason, RunRequest

# A step's outputs (only their specs, if the server holds them), or why it failed.
Answer = list[Any] | errors.Error


class Packed:
    """Feeds as they are now, ready to be sent any number of times."""

    def __init__(self, feeds: Sequence[np.ndarray]) -> None:
        self.specs = list(map(wire.encode_spec, feeds))
        self.messages = list(RUN_REQUESTS.write(None, feeds))
        self.nbytes = sum(map(len, self.messages))


class StepStream:
    """Steps go in and their answers come out, in order. Sending never blocks."""

    def __init__(self, run: Any, workspace: str, metadata: Any, marks: Marks) -> None:
        self.workspace = workspace
        self._marks = marks
        self._unanswered: deque[bool] = deque()  # whether each step's outputs stay on the server
        self._outbox: queue.SimpleQueue[Iterable[bytes] | None] = queue.SimpleQueue()
        self._end_requests = weakref.finalize(self, self._outbox.put, None)
        requests = itertools.chain.from_iterable(iter(self._outbox.get, None))
        self._call = run(requests, metadata=metadata)

    @property
    def is_reusable(self) -> bool:
        return not self._unanswered and self._call.is_active()

    def send(self, step: Mapping[str, Any], feeds: Sequence[np.ndarray]) -> None:
        """`step` has RunRequest.Step's fields. The feeds must not change until the answer comes."""
        header = self._begin(step, list(map(wire.encode_spec, feeds)))
        self._outbox.put(transfers.upload("arguments", feeds, RUN_REQUESTS.write(header, feeds)))

    def send_packed(self, step: Mapping[str, Any], feeds: Packed) -> None:
        header, (first, *rest) = self._begin(step, feeds.specs), feeds.messages
        self._outbox.put([first + header.SerializeToString(), *rest])

    def cancel(self) -> None:
        self._outbox.put([RunRequest(cancel=True).SerializeToString()])

    def receive(self) -> Answer:
        """The answer to the oldest step that has had none. Raises if the stream itself broke."""
        first = next(self._call, None)
        if first is None:
            raise ConnectionLost("the server ended the stream without an answer")
        header = first.header
        answer: Answer
        if header.HasField("failure"):
            is_known = header.failure.reason in Reason.values()
            reason = Reason.Name(header.failure.reason) if is_known else ""
            kind = errors.BY_REASON.get(reason.removeprefix("REASON_"), errors.Error)
            answer = kind(header.failure.message)
        elif self._unanswered[0]:
            answer = [wire.decode_spec(spec) for spec in header.outputs]
        else:
            answer = transfers.download("outputs", header.outputs, first, self._call)
        self._unanswered.popleft()
        self._marks.note(self.workspace, header.seen)
        if isinstance(answer, errors.RolledBackError):
            self._marks.forget(self.workspace)
        return answer

    def close(self) -> None:
        self._call.cancel()
        self._end_requests()

    def _begin(self, step: Mapping[str, Any], feeds: Sequence[TensorSpec]) -> RunRequest:
        header = RunRequest(step={**step, "feeds": feeds, "seen": self._marks.of(self.workspace)})
        self._unanswered.append("hold_outputs" in step)
        return header
