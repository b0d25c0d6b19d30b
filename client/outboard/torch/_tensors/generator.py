"""The device's random generator. Its state is a tensor, so a recorded step advances it too."""

import contextlib
import functools
import secrets
from collections.abc import Callable, Iterator

import numpy as np
import torch

from outboard.torch._lazy import blobs, box, record, sending
from outboard.torch._lazy.values import Layout, Value
from outboard.torch._tensors import access
from outboard.torch._tensors.tensor import RemoteTensor, empty
from outboard_protocol.errors import Error, InvalidArgumentError, NotFoundError

_LAYOUT = Layout(torch.uint64, (4,), (1,))  # Philox has two words of key and two of counter.
_LENT_DRAWS = np.array([0, 0, 2**40, 0], np.uint64)  # No job makes this many.
_replacements: list[RemoteTensor] = []


def state_for(seed: int) -> Value:
    return Value(np.array([seed % 2**64, 2, 0, 0], np.uint64))  # No random stream has this key.


def state() -> RemoteTensor:
    return _replacements[-1] if _replacements else _own_state()


@functools.cache
def _own_state() -> RemoteTensor:
    with torch.inference_mode(False):
        own = empty(_LAYOUT)
    access.write(own, state_for(torch.initial_seed()))
    return own


@contextlib.contextmanager
def replaced_by(other: RemoteTensor) -> Iterator[None]:
    _replacements.append(other)
    try:
        yield
    finally:
        _replacements.pop()


def seed(number: int) -> None:
    _start_from(state_for(number))


def save() -> RemoteTensor:
    with record.lock:
        if (contents := _at_hand(state())) is None:
            return state().clone()
        return access.as_tensor(Value(contents), _LAYOUT.dtype, _LAYOUT.shape)


def restore(saved: torch.Tensor) -> None:
    if saved.dtype != _LAYOUT.dtype or saved.shape != _LAYOUT.shape:
        raise InvalidArgumentError("expected a state from torch.outboard.get_rng_state()")
    with record.lock:
        if isinstance(saved, RemoteTensor) and (contents := _at_hand(saved)) is not None:
            _start_from(Value(contents))
        else:
            state().copy_(saved)


def _start_from(upload: Value) -> None:
    """Record nothing if possible, so that a program that only seeds never needs a server."""
    with record.lock:
        if _at_hand(state()) is not None:
            state()._storage.value = None
        access.overwrite(state(), upload)


def _at_hand(tensor: RemoteTensor) -> np.ndarray | None:
    place = access.read(tensor).place
    return place if isinstance(place, np.ndarray) and not record.is_nested() else None


def next_draw() -> Value:
    """Return a draw for one of the server's samplers, and advance the state."""
    draw = access.read(state())
    one = record.node("onnx.Cast", [0, 0, 1, 0], to=torch.uint64)
    access.write(state(), record.node("onnx.Add", draw, one))
    return draw


class Loan:
    """Gives a job or a saved function a copy of the state, in a blob of its own.

    They must not share the device's state, or seeding the next experiment would rewind them.
    """

    def __init__(self, blob: str) -> None:
        self._blob = blob
        self._start: np.ndarray | None = None
        self._left: Value | None = None  # the device's state when it was last set here

    def begin(self) -> None:
        """Have the next send put the state into a blob. Programs read it there until `end`."""
        if self._start is None:
            self._start = np.array(sending.fetch(access.read(state())))
            blobs.bind(state()._storage, self._blob)

    def end(self, is_taken: bool) -> None:
        """Leave the blob alone from now on, and skip the numbers that its new owner may draw."""
        if self._start is not None:
            storage = state()._storage
            storage.value = None
            blobs.release(storage)
            self._left = Value(self._start + _LENT_DRAWS if is_taken else self._start)
            storage.assign(self._left)

    def take_back(self, fetch: Callable[[str], np.ndarray]) -> None:
        """Go on from where the job has ended, unless the program has drawn or seeded since."""
        if self._left and access.read(state()) is self._left:
            with contextlib.suppress(NotFoundError):  # Another client has tidied up after the job.
                self._left = Value(np.array(fetch(self._blob)))
                _start_from(self._left)


def _go_on_after_loss() -> None:
    if isinstance(access.read(state()).place, Error):
        seed(secrets.randbits(64))  # The old seed would give the same numbers over again.


box.after_loss.append(_go_on_after_loss)
