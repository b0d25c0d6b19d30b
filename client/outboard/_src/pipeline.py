"""`Function.map`: many steps on one stream, without waiting for each answer."""

import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from outboard._src.trace_cache.cache import TraceCache, Traced
from outboard._src.trace_cache.calls import Call
from outboard._src.transport import forking
from outboard._src.transport.changes import PendingChange
from outboard._src.transport.reader import Reader, Tally
from outboard._src.transport.remote import split_held
from outboard._src.transport.retries import ConnectionLost, Patience
from outboard._src.transport.steps import Packed, StepStream
from outboard_protocol.errors import Error

_MAX_STEPS_IN_FLIGHT = 32
_STEPS_PER_REFILL = 8  # sent in a burst, so that they can share a message
_MAX_BYTES_IN_FLIGHT = 64 << 20  # of arguments; two steps are let through whatever their size
_PACKED = np.empty(0)  # keeps an array's position among the inputs


class Steps:
    """The results of `Function.map`, in order.

    Steps run ahead of the loop that takes their results. Leaving that loop, or `close`, cancels
    the rest, and `committed` then tells exactly how many took effect.
    """

    def __init__(
        self, traces: TraceCache, batches: Iterable[Any], step_fields: Mapping[str, Any]
    ) -> None:
        self._pipeline = _Pipeline(traces, batches, step_fields)
        self._results = self._pipeline.results()

    @property
    def committed(self) -> int:
        """How many steps are known to have committed. They are always the first ones."""
        return self._pipeline.committed

    def close(self) -> None:
        self._results.close()

    def __iter__(self) -> Iterator[Any]:
        yield from self._results  # which closes the results when a loop drops this generator

    def __next__(self) -> Any:
        return next(self._results)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Numbered(NamedTuple):
    call: Call  # with only its held inputs: the others are in `feeds`
    feeds: Packed
    number: int  # in the lane; it stays the same when the step is sent again
    made_at: float


class _Pipeline:
    def __init__(
        self, traces: TraceCache, batches: Iterable[Any], step_fields: Mapping[str, Any]
    ) -> None:
        self._tally = Tally()
        self._change: PendingChange
        self._settled = 0  # steps that the server says have committed, whose answers may be lost
        self._traces = traces
        self._batches: Iterator[Any] | None = iter(batches)
        self._step_fields = dict(step_fields)
        self._patience = Patience(traces.remote.connection.reconnect)
        self._waiting: deque[_Numbered] = deque()
        self._in_flight: deque[tuple[_Numbered, Traced]] = deque()
        self._bytes_in_flight = 0
        self._recoveries = 0  # since a step last succeeded
        self._input_failure: Exception | None = None

    @property
    def committed(self) -> int:
        return max(self._tally.committed, self._settled)

    def results(self) -> Generator[Any, None, None]:
        try:
            yield from self._in_one_lane()
        except Error as error:
            error.args = (f"step {self.committed}: {error}",)
            raise
        if isinstance(self._input_failure, Error):
            failure = self._input_failure
            raise type(failure)(f"step {self.committed}: {failure}")
        if self._input_failure:
            raise self._input_failure

    def _in_one_lane(self) -> Iterator[Any]:
        self._change = change = PendingChange(self._traces.remote.connection)
        numbers_before = change.lane.last_number
        try:
            with change:
                self._take_batch()  # before a stream opens: a data loader may fork for its first
                while self._waiting:
                    try:
                        yield from self._over_one_stream()
                    except ConnectionLost as error:
                        self._patience.wait(error)
        finally:
            if change.settlement is not None:
                self._settled = change.settlement.number - numbers_before

    def _over_one_stream(self) -> Iterator[Any]:
        try:
            with self._traces.remote.steps() as stream, Reader(stream, self._tally) as reader:
                # Ctrl-C does not wait for the answers. It has the change settled, which is quicker.
                try:
                    yield from self._exchange(stream, reader)
                except (Error, GeneratorExit):
                    self._wind_up(reader)
                    raise
                self._wind_up(reader)
        finally:  # if the stream broke, what it did not answer goes again on the next
            self._waiting.extendleft(step for step, _ in reversed(self._in_flight))
            self._in_flight.clear()
            self._bytes_in_flight = 0

    def _wind_up(self, reader: Reader) -> None:
        if self._in_flight and not forking.is_broken():
            reader.wind_up()

    def _exchange(self, stream: StepStream, reader: Reader) -> Iterator[Any]:
        """Ends early if a step has to go again, and those behind it with it."""
        while self._send_ahead(stream):
            (step, traced), answer = self._in_flight[0], reader.next_answer()
            self._patience.reset()
            if isinstance(answer, Error):
                self._recoveries += 1
                if not self._traces.recover(step.call, traced, answer, self._recoveries):
                    raise answer
                return
            self._in_flight.popleft()
            self._bytes_in_flight -= step.feeds.nbytes
            self._recoveries = 0
            self._change.note_answered(step.number, step.made_at)
            yield traced.result(answer)

    def _send_ahead(self, stream: StepStream) -> bool:
        """Fill the window, and say whether anything is in flight."""
        if len(self._in_flight) > _MAX_STEPS_IN_FLIGHT - _STEPS_PER_REFILL:
            return True
        while self._has_room() and (self._waiting or self._take_batch()):
            call, feeds, number, _ = self._waiting[0]
            traced = self._traces.find(call) if self._in_flight else self._traces.get(call)
            if traced is None:
                break  # a trace must see the blobs as the earlier steps leave them
            self._in_flight.append((self._waiting.popleft(), traced))
            self._bytes_in_flight += feeds.nbytes
            oldest = self._in_flight[0][0].number
            call_id = {"lane": self._change.lane.name, "number": number, "acknowledged": oldest}
            step = {"handle": traced.handle, "call": call_id, "after_success": number > oldest}
            _, fields = split_held([*call.feeds, *traced.captured], self._step_fields | step)
            stream.send(fields, feeds)
        return bool(self._in_flight)

    def _has_room(self) -> bool:
        count = len(self._in_flight)
        is_light = self._bytes_in_flight < _MAX_BYTES_IN_FLIGHT
        return count < 2 or (count < _MAX_STEPS_IN_FLIGHT and is_light)

    def _take_batch(self) -> bool:
        if self._batches is None:
            return False
        try:
            batch = next(self._batches)
            call = Call.of(
                self._traces.remote, batch if isinstance(batch, tuple | list) else (batch,), {}
            )
        except Exception as error:
            # The steps before it still run, as they would in a plain loop.
            self._input_failure = None if isinstance(error, StopIteration) else error
            self._batches = None
            return False
        # Packed at once, since the source of batches may fill the same arrays again.
        feeds = Packed([x for x in call.feeds if isinstance(x, np.ndarray)])
        call.feeds[:] = [_PACKED if isinstance(x, np.ndarray) else x for x in call.feeds]
        self._waiting.append(_Numbered(call, feeds, self._change.lane.next_number(), time.time()))
        return True
