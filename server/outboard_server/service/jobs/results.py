"""A job's results, as the very bytes that JobResults sends."""

import itertools
from collections.abc import Sequence

import numpy as np

from outboard_protocol import wire
from outboard_protocol.v1.jobs_pb2 import StepOutputs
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

    def append(self, outputs: Sequence[np.ndarray]) -> int:
        """Append one step's outputs, and return the number of bytes that they take."""
        nbytes = 0
        for chunk in itertools.chain([_heading(outputs)], wire.chunks(outputs)):
            self._write(np.frombuffer(chunk, np.uint8))
            nbytes += len(chunk)
        return nbytes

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


def entry_bytes(outputs: Sequence[wire.TensorSpec]) -> int:
    """Return the number of bytes that one step's outputs would take in the log."""
    return len(_heading(outputs)) + sum(spec.nbytes for spec in outputs)


def _heading(outputs: Sequence[wire.HasSpec]) -> bytes:
    message = StepOutputs(outputs=map(wire.encode_spec, outputs)).SerializeToString()
    return len(message).to_bytes(4, "little") + message
