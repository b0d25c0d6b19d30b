"""A job's results, as the very bytes that JobResults sends."""

import itertools
import time
from collections.abc import Sequence

import numpy as np

from outboard_protocol import wire
from outboard_protocol.v1.jobs_pb2 import Job, StepOutputs
from outboard_server.execution.residency import ManagedTensor
from outboard_server.service.jobs.records import frozen

_PAGE_BYTES = 2 << 20


class ResultLog:
    """An append-only log in pages: a step copies no earlier result, and a save skips full pages.

    The last page is a view of the filled part of a buffer, which later bytes leave alone.
    """

    def __init__(self, pages: Sequence[ManagedTensor]) -> None:
        self.pages = list(pages)
        self._buffer = np.empty(0, np.uint8)
        self._filled = 0
        if self.pages and self.pages[-1].spec.nbytes < _PAGE_BYTES:
            self._write(self.pages.pop().read())

    def append(self, job: Job, outputs: Sequence[np.ndarray], is_evaluation: bool = False) -> int:
        """Append an entry for the job's latest step, note it in the job, and return its size."""
        start = length_of(self.pages)
        heading = _heading(outputs, job.steps_done, job.last_entry_at, is_evaluation)
        for chunk in itertools.chain([heading], wire.chunks(outputs)):
            self._write(np.frombuffer(chunk, np.uint8))
        job.last_entry_at = start
        return length_of(self.pages) - start

    def _write(self, data: np.ndarray) -> None:
        while data.size:
            if self._filled == self._buffer.size:
                self._buffer, self._filled = np.empty(_PAGE_BYTES, np.uint8), 0
            else:
                self.pages.pop()
            count = min(data.size, self._buffer.size - self._filled)
            self._buffer[self._filled : self._filled + count], data = data[:count], data[count:]
            self._filled += count
            self.pages.append(frozen(self._buffer[: self._filled]))


def length_of(pages: Sequence[ManagedTensor]) -> int:
    return (len(pages) - 1) * _PAGE_BYTES + pages[-1].spec.nbytes if pages else 0


def entries_after(step: int, job: Job, pages: Sequence[ManagedTensor]) -> list[np.ndarray]:
    """Return the end of the log that has all entries after a step. Only those are looked at."""
    start, at = length_of(pages), job.last_entry_at
    while step and at:
        length = int.from_bytes(_bytes_at(pages, at, 4), "little")
        heading = StepOutputs.FromString(_bytes_at(pages, at + 4, length))
        if heading.step <= step:
            return _between(pages, start, length_of(pages))
        start, at = at, heading.previous_at
    return [page.read() for page in pages]


def entry_bytes(outputs: Sequence[wire.TensorSpec], steps: int) -> int:
    """Return about the number of bytes that an entry with such outputs takes in the log."""
    return len(_heading(outputs, steps, 2**32, True)) + sum(spec.nbytes for spec in outputs)


def _between(pages: Sequence[ManagedTensor], start: int, stop: int) -> list[np.ndarray]:
    offsets = range(start - start % _PAGE_BYTES, stop, _PAGE_BYTES)
    return [pages[at // _PAGE_BYTES].read()[max(0, start - at) : stop - at] for at in offsets]


def _bytes_at(pages: Sequence[ManagedTensor], start: int, count: int) -> bytes:
    return b"".join([part.data for part in _between(pages, start, start + count)])


def _heading(
    outputs: Sequence[wire.HasSpec], step: int, previous_at: int, is_evaluation: bool
) -> bytes:
    message = StepOutputs(
        outputs=map(wire.encode_spec, outputs),
        step=step,
        time=time.time(),
        is_evaluation=is_evaluation,
        previous_at=previous_at,
    ).SerializeToString()
    return len(message).to_bytes(4, "little") + message
