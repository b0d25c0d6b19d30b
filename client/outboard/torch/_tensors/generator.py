"""The device's random generator. Its state is a tensor, so a recorded step advances it too."""

import contextlib
import functools
import secrets
from collections.abc import Iterator

import numpy as np
import torch

from outboard.torch._lazy import box, record
from outboard.torch._lazy.values import Layout, Value
from outboard.torch._tensors import access
from outboard.torch._tensors.tensor import RemoteTensor, empty
from outboard_protocol.errors import Error

_LAYOUT = Layout(torch.uint64, (4,), (1,))  # Philox has two words of key and two of counter.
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
    with record.lock:
        access.overwrite(state(), state_for(number))


def next_draw() -> Value:
    """Return a draw for one of the server's samplers, and advance the state."""
    draw = access.read(state())
    one = record.node("onnx.Cast", [0, 0, 1, 0], to=torch.uint64)
    access.write(state(), record.node("onnx.Add", draw, one))
    return draw


def _go_on_after_loss() -> None:
    if isinstance(access.read(state()).place, Error):
        seed(secrets.randbits(64))  # The old seed would give the same numbers over again.


box.after_loss.append(_go_on_after_loss)
