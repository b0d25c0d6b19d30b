"""Writes the answers of one Run stream, several to a message where the client takes that."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

import numpy as np

from outboard_protocol import wire
from outboard_protocol.framing import RUN_RESPONSES
from outboard_protocol.v1.service_pb2 import RunResponse

_SMALL_BYTES = 64 << 10  # For more, the copies that bundling takes cost more than a message.


class Answers:
    def __init__(self, write: Callable[[bytes], Awaitable[None]]) -> None:
        self._write = write
        self._bundle: list[RunResponse] = []
        self._bundle_bytes = 0
        self._writer: asyncio.Task[None] | None = None

    async def send(
        self, answer: RunResponse, arrays: Sequence[np.ndarray], may_bundle: bool
    ) -> None:
        """Send an answer. A bundled one waits for others to join it, until the next await."""
        if not may_bundle or sum([array.nbytes for array in arrays]) > _SMALL_BYTES:
            await self.flush()
            for message in RUN_RESPONSES.write(answer, arrays):
                await self._write(message)
            return
        if self._bundle_bytes > wire.CHUNK_BYTES or (self._writer and self._writer.done()):
            await self.flush()
        answer.data = b"".join(wire.chunks(arrays))
        self._bundle.append(answer)
        self._bundle_bytes += answer.ByteSize()
        self._writer = self._writer or asyncio.create_task(self._write_bundles())

    async def flush(self) -> None:
        if self._writer:
            await self._writer
            self._writer = None

    def abandon(self) -> None:
        if self._writer and not self._writer.cancel() and not self._writer.cancelled():
            self._writer.exception()  # This silences asyncio: it only means that the client left.

    async def _write_bundles(self) -> None:
        while self._bundle:
            first, *more = self._bundle
            self._bundle, self._bundle_bytes = [], 0
            first.more.extend(more)
            await self._write(first.SerializeToString())
