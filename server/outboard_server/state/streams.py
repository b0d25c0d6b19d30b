"""The state of random streams: a Philox key and the number of the next draw."""

import secrets

import numpy as np

from outboard_server.execution.residency import Stored
from outboard_server.primitives import Stream

# The owner of a seeded stream, or "" for the unseeded one; and the stream.
StreamKey = tuple[str, Stream]
Streams = dict[StreamKey, Stored]  # the one that has been idle longest first

_MAX_STREAMS = 10_000  # past which the one that has been idle longest starts afresh
_SEEDED = 1  # the key's second word after the operator Seed; until then it is random


def key_of(stream: Stream, owner: str) -> StreamKey | None:
    """None for a seeded stream that has no owner, which lasts for one run."""
    if stream.seed is None:
        return "", stream
    return (owner, stream) if owner else None


def start_of(stream: Stream) -> Stored:
    if stream.seed is None:
        return Stored(np.array([secrets.randbits(64), secrets.randbits(64), 0, 0], np.uint64))
    return Stored(np.array([stream.seed % 2**64, 0, 0, 0], np.uint64))


def keep(streams: Streams, key: StreamKey, state: Stored) -> None:
    streams.pop(key, None)
    streams[key] = state
    if len(streams) > _MAX_STREAMS:
        del streams[next(key for key in streams if key[0])]


def inherited_by_a_fork(streams: Streams) -> Streams:
    """Those that come from a seed. Without one, a fork must not repeat its source's draws."""
    return {
        (owner, stream): state
        for (owner, stream), state in streams.items()
        if stream.seed is not None or state.read()[1] == _SEEDED
    }
