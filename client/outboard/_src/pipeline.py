"""`Function.map`: many steps on one gRPC stream, without waiting for each answer."""

import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from outboard._src.trace_cache.cache import TraceCache, Traced
from outboard._src.trace_cache.calls import Call, TraceKey
from outboard._src.transport import forking
from outboard._src.transport.outcomes import PendingChange
from outboard._src.transport.reader import Reader, Tally
from outboard._src.transport.remote_graph import MAX_ATTEMPTS, StepOptions
from outboard._src.transport.retries import Backoff, ConnectionLost
from outboard._src.transport.session import Held
from outboard._src.transport.steps import Packed, StepFailure, StepStream
from outboard_protocol.errors import Error
from outboard_protocol.v1.service_pb2 import CallId
from outboard_protocol.wire import TensorSpec

_MAX_STEPS_IN_FLIGHT = 32
_STEPS_PER_REFILL = 8  # These are sent in a burst, so that they can share a message.
_MAX_BYTES_IN_FLIGHT = 64 << 20  # But two steps may always be in flight, however large their feeds.


class Source(Protocol):
    """Takes the steps of a `map`. Closing its results cancels those that are in flight."""

    @property
    def committed(self) -> int: ...

    def results(self) -> Iterator[Any]: ...


class Steps:
    """The results of `Function.map`, in order.

    Steps run ahead of the loop that takes their results. Leaving that loop, or `close`, cancels
    the rest, and `committed` then tells exactly how many took effect.
    """

    def __init__(self, source: Source) -> None:
        self._source = source
        self._results = _numbering_errors(source)

    @property
    def committed(self) -> int:
        """How many steps are known to have committed. They are always the first ones."""
        return self._source.committed

    def close(self) -> None:
        self._results.close()

    def __iter__(self) -> Iterator[Any]:
        yield from self._results  # A loop that drops this generator thereby closes the results.

    def __next__(self) -> Any:
        return next(self._results)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _numbering_errors(source: Source) -> Generator[Any, None, None]:
    try:
        yield from source.results()
    except Error as error:
        error.args = (f"step {source.committed}: {error}",)
        raise


class _Batch(NamedTuple):
    key: TraceKey
    inputs: list[TensorSpec | Held]  # A spec stands for each array, whose data is in `feeds`.
    feeds: Packed
    call: CallId  # It stays the same when the step is sent again.
    made_at: float


class Pipeline:
    def __init__(self, traces: TraceCache, batches: Iterable[Any], options: StepOptions) -> None:
        self._tally = Tally()
        self._change: PendingChange
        self._settled = 0  # The server says that these have committed, though answers may be lost.
        self._traces = traces
        self._batches: Iterator[Any] | None = iter(batches)
        self._options = options
        self._connection = traces.remote.connection
        self._backoff = Backoff(self._connection.channel.reconnect)
        self._waiting: deque[_Batch] = deque()
        self._in_flight: deque[tuple[_Batch, Traced]] = deque()
        self._bytes_in_flight = 0
        self._failures = 0  # since a step last succeeded
        self._refused: list[Traced] = []  # The server has found these stale since then.
        self._input_failure: Exception | None = None

    @property
    def committed(self) -> int:
        return max(self._tally.committed, self._settled)

    def results(self) -> Generator[Any, None, None]:
        yield from self._in_one_sequence()
        if self._input_failure:
            raise self._input_failure

    def _in_one_sequence(self) -> Iterator[Any]:
        self._change = change = PendingChange(self._connection.changes)
        numbers_before = change.sequence.last_number
        try:
            with change:
                self._take_batch()  # A data loader may fork here, so no gRPC call is open yet.
                while self._waiting:
                    try:
                        yield from self._over_one_stream()
                    except ConnectionLost as error:
                        self._backoff.wait(error)
        finally:
            if change.settlement is not None:
                self._settled = change.settlement.number - numbers_before

    def _over_one_stream(self) -> Iterator[Any]:
        try:
            lease = self._connection.step_streams.lease(self._traces.remote.name)
            with lease as stream, Reader(stream, self._tally) as reader:
                # Ctrl-C does not wait for the answers. Settling the change is quicker.
                try:
                    yield from self._exchange(stream, reader)
                except (Error, GeneratorExit):
                    self._cancel_rest(reader)
                    raise
                self._cancel_rest(reader)
        finally:  # The steps that this stream has not answered go again on the next.
            self._waiting.extendleft(batch for batch, _ in reversed(self._in_flight))
            self._in_flight.clear()
            self._bytes_in_flight = 0

    def _cancel_rest(self, reader: Reader) -> None:
        if self._in_flight and not forking.is_broken:
            reader.cancel_steps()

    def _exchange(self, stream: StepStream, reader: Reader) -> Iterator[Any]:
        """Yield results, but return early if a step has to go again, with those behind it."""
        while self._send_ahead(stream):
            batch, traced = self._in_flight[0]
            try:
                outputs = reader.receive()
            except StepFailure as failure:
                self._backoff.reset()
                self._failures += 1
                if self._failures < MAX_ATTEMPTS:
                    if traced.graph.recover(failure.error):
                        return
                    if self._traces.recover(batch.key, failure.error):
                        self._refused.append(traced)
                        return
                raise failure.error from None
            self._backoff.reset()
            self._in_flight.popleft()
            self._bytes_in_flight -= batch.feeds.nbytes
            self._failures = 0
            self._refused.clear()
            self._change.note_answered(batch.call.number, batch.made_at)
            yield traced.result([None] * self._options.carried + outputs)

    def _send_ahead(self, stream: StepStream) -> bool:
        """Fill the window, and return whether anything is in flight."""
        if len(self._in_flight) > _MAX_STEPS_IN_FLIGHT - _STEPS_PER_REFILL:
            return True
        while self._has_room() and (self._waiting or self._take_batch()):
            key, inputs, feeds, call, _ = self._waiting[0]
            if not (traced := self._traces.find(key, self._refused)) and self._in_flight:
                break  # A new trace must see the blobs as the earlier steps leave them.
            traced = traced or self._traces.get(key, self._refused)
            step = traced.graph.step(inputs + traced.captured, self._options)
            self._in_flight.append((self._waiting.popleft(), traced))
            self._bytes_in_flight += feeds.nbytes
            step.call.CopyFrom(call)
            step.call.acknowledged = oldest = self._in_flight[0][0].call.number
            step.after_success = call.number > oldest
            stream.send(step, feeds)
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
            args = batch if isinstance(batch, tuple | list) else (batch,)
            key, values = Call.of(self._traces.remote, args, {})
        except Exception as error:
            # The steps before it still run, as they would in a plain loop.
            self._input_failure = None if isinstance(error, StopIteration) else error
            self._batches = None
            return False
        # The feeds are copied at once, since the source of batches may fill its arrays again.
        feeds = Packed([x for x in values if isinstance(x, np.ndarray)])
        inputs = [x if isinstance(x, Held) else TensorSpec(x.dtype, x.shape) for x in values]
        call = self._change.sequence.next_call()
        self._waiting.append(_Batch(key, inputs, feeds, call, time.time()))
        return True
