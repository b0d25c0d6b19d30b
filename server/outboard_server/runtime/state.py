"""What runs read and commit to: a workspace's blobs and random streams, on its home device."""

import secrets
from collections.abc import Mapping

import numpy as np

from outboard_kernels.backend import Backend, Buffer
from outboard_server.primitives import Key, Stream


class State:
    def __init__(self, home: Backend) -> None:
        self.home = home
        self.blobs: dict[str, Buffer] = {}
        self._streams: dict[tuple[str, Stream], Buffer] = {}

    def get(self, key: str | Stream, owner: str) -> Buffer | None:
        """A blob, if it exists, or a stream. Each `owner` has seeded streams of its own."""
        if isinstance(key, str):
            return self.blobs.get(key)
        stream = self._streams.get(_stream_key(key, owner)) or self.home.upload(_start_of(key))
        self.commit({key: stream}, owner)
        return stream

    def commit(self, changes: Mapping[Key, Buffer], owner: str) -> None:
        """Keep the changes to blobs and streams. Those of no owner last for one run."""
        self.blobs.update({key: new for key, new in changes.items() if isinstance(key, str)})
        for key, new in changes.items():
            if isinstance(key, Stream) and (owner or key.seed is None):
                self._streams[_stream_key(key, owner)] = new


def _stream_key(stream: Stream, owner: str) -> tuple[str, Stream]:
    return "" if stream.seed is None else owner, stream


def _start_of(stream: Stream) -> np.ndarray:
    if stream.seed is None:
        return np.array([secrets.randbits(64), secrets.randbits(64), 0, 0], np.uint64)
    return np.array([stream.seed % 2**64, 0, 0, 0], np.uint64)
