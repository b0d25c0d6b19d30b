"""The state of random streams: a Philox key and the number of the next draw."""

import secrets

import numpy as np

from outboard_server.compiler.primitives import RandomStream
from outboard_server.execution.residency import ManagedTensor

# A stream is kept under its owner, which is "" for the unseeded stream, and itself.
StreamKey = tuple[str, RandomStream]
Streams = dict[StreamKey, ManagedTensor]  # the one that has been idle longest first

_MAX_STREAMS = 10_000  # Past this, the stream that has been idle longest starts afresh.
_SEEDED = 1  # The operator Seed sets the key's second word to this. Until then it is random.


def key_of(stream: RandomStream, owner: str) -> StreamKey | None:
    """Return None for a seeded stream without an owner, which lasts for only one run."""
    if stream.seed is None:
        return "", stream
    return (owner, stream) if owner else None


def start_of(stream: RandomStream) -> ManagedTensor:
    if stream.seed is None:
        return ManagedTensor(
            np.array([secrets.randbits(64), secrets.randbits(64), 0, 0], np.uint64)
        )
    return ManagedTensor(np.array([stream.seed % 2**64, 0, 0, 0], np.uint64))


def keep(streams: Streams, key: StreamKey, state: ManagedTensor) -> None:
    streams.pop(key, None)
    streams[key] = state
    if len(streams) > _MAX_STREAMS:
        del streams[next(key for key in streams if key[0])]


def inherited_by_a_fork(streams: Streams) -> Streams:
    """Return the seeded streams. A fork must not repeat its source's unseeded draws."""
    return {
        (owner, stream): state
        for (owner, stream), state in streams.items()
        if stream.seed is not None or state.read()[1] == _SEEDED
    }
