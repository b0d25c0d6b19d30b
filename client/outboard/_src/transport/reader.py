"""Reads a pipeline's answers on a thread of its own, where Ctrl-C cannot lose one.

The threads meet only in SimpleQueues: Ctrl-C can leave a Future or an executor in disorder.
"""

import queue
import sys
import threading
from collections import deque
from dataclasses import dataclass
from typing import Any, Literal, Self

from outboard._src.transport.steps import StepFailure, StepStream
from outboard_protocol.errors import Error

_Answer = list[Any] | Error


@dataclass
class Tally:
    """Counts committed steps. The thread holds this and not the pipeline, which can be dropped."""

    committed: int = 0


class Reader:
    def __init__(self, stream: StepStream, tally: Tally) -> None:
        self._stream = stream
        self._tally = tally
        self._has_failed = False  # The steps after a failure are sent again, and counted then.
        self._orders: queue.SimpleQueue[Literal["read", "drain", "stop"]] = queue.SimpleQueue()
        self._results: queue.SimpleQueue[list[_Answer] | Exception] = queue.SimpleQueue()
        self._at_hand: deque[_Answer] = deque()
        self._thread = threading.Thread(target=self._serve, name="outboard-map", daemon=True)

    def __enter__(self) -> Self:
        try:
            self._thread.start()
        except BaseException:
            self._orders.put("stop")
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._orders.put("stop")

    def receive(self) -> list[Any]:
        """Return the next step's outputs, or raise as `StepStream.receive` does."""
        if not self._at_hand:
            self._orders.put("read")
            if isinstance(result := self._results.get(), Exception):
                raise result
            self._at_hand.extend(result)
        if isinstance(answer := self._at_hand.popleft(), Error):
            raise StepFailure(answer)
        return answer

    def cancel_steps(self) -> None:
        """Cancel the unanswered steps, and count those that had committed all the same."""
        self._stream.cancel_steps()
        self._orders.put("drain")
        if not sys.is_finalizing() and threading.current_thread() is not self._thread:
            self._thread.join()

    def _serve(self) -> None:
        try:
            while (order := self._orders.get()) == "read":
                self._results.put(self._read())
            while order == "drain":
                self._read()
        except Exception as error:  # A drained stream also ends with one.
            self._results.put(error)

    def _read(self) -> list[_Answer]:
        """Wait for an answer, and take along those that came in the same message."""
        answers: list[_Answer] = []
        while not answers or self._stream.arrived:
            try:
                answers.append(self._stream.receive())
            except StepFailure as failure:
                answers.append(failure.error)
                self._has_failed = True
            self._tally.committed += not self._has_failed
        return answers
