"""The state of random streams: a Philox key and the number of the next draw."""

import secrets

import numpy as np

from outboard_server.execution.residency import Stored
from outboard_server.primitives import Stream

# The owner of a seeded stream, or "" for the unseeded one; and the stream.
StreamKey = tuple[str, Stream]

_MAX_STREAMS = 10_000  # past which the one that has been idle longest starts afresh
_SEEDED = 1  # the key's second word after the operator Seed; until then it is random


class Streams:
    def __init__(self, states: dict[StreamKey, Stored] | None = None) -> None:
        self.states = {} if states is None else states

    def get(self, stream: Stream, owner: str) -> Stored:
        state = self.states.get(_key(stream, owner)) or Stored(_start_of(stream))
        self.set(stream, owner, state)
        return state

    def set(self, stream: Stream, owner: str, state: Stored) -> None:
        """A seeded stream that has no owner lasts for one run."""
        if owner or stream.seed is None:
            self.states.pop(_key(stream, owner), None)
            self.states[_key(stream, owner)] = state
            if len(self.states) > _MAX_STREAMS:
                del self.states[next(key for key in self.states if key[0])]


def inherited_by_a_fork(states: dict[StreamKey, Stored]) -> dict[StreamKey, Stored]:
    """Those that come from a seed. Without one, a fork must not repeat its source's draws."""
    return {
        (owner, stream): state
        for (owner, stream), state in states.items()
        if stream.seed is not None or state.read()[1] == _SEEDED
    }


def _key(stream: Stream, owner: str) -> StreamKey:
    return "" if stream.seed is None else owner, stream


def _start_of(stream: Stream) -> np.ndarray:
    if stream.seed is None:
        return np.array([secrets.randbits(64), secrets.randbits(64), 0, 0], np.uint64)
    return np.array([stream.seed % 2**64, 0, 0, 0], np.uint64)
