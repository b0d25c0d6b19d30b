"""Reads a pipeline's answers on a thread of its own, where Ctrl-C cannot lose one.

The threads meet only in SimpleQueues: Ctrl-C can leave a Future or an executor in disorder.
"""

import queue
import sys
import threading
from collections import deque
from dataclasses import dataclass
from typing import Literal, Self

from outboard._src.transport.steps import Answer, StepStream
from outboard_protocol.errors import Error


@dataclass
class Tally:
    """An object of its own, so that a reader's thread does not keep an abandoned pipeline alive."""

    committed: int = 0


class Reader:
    def __init__(self, stream: StepStream, tally: Tally) -> None:
        self._stream = stream
        self._tally = tally
        self._has_failed = False  # what follows a failure is sent again, and counted then
        self._orders: queue.SimpleQueue[Literal["read", "drain", "stop"]] = queue.SimpleQueue()
        self._results: queue.SimpleQueue[list[Answer] | Exception] = queue.SimpleQueue()
        self._at_hand: deque[Answer] = deque()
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

    def next_answer(self) -> Answer:
        """Raises if the stream itself broke."""
        if not self._at_hand:
            self._orders.put("read")
            if isinstance(result := self._results.get(), Exception):
                raise result
            self._at_hand.extend(result)
        return self._at_hand.popleft()

    def wind_up(self) -> None:
        """Cancel the unanswered steps, and count those that had committed all the same."""
        self._stream.wind_up()
        self._orders.put("drain")
        if not sys.is_finalizing() and threading.current_thread() is not self._thread:
            self._thread.join()

    def _serve(self) -> None:
        try:
            while (order := self._orders.get()) == "read":
                self._results.put(self._read())
            while order == "drain":
                self._read()
        except Exception as error:  # which is how a drained stream ends, too
            self._results.put(error)

    def _read(self) -> list[Answer]:
        answers = self._stream.receive()
        for answer in answers:
            self._has_failed |= isinstance(answer, Error)
            self._tally.committed += not self._has_failed
        return answers
