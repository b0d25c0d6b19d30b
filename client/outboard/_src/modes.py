"""Settings that hold for all operations within a `with` block."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from outboard_protocol import wire
from outboard_protocol.errors import DtypeError


class Modes(NamedTuple):
    autocast: np.dtype | None = None
    find_nans: bool = False
    tracks_gradients: bool = True
    random_owner: str = ""  # the owner of seeded random streams, while a function runs eagerly


current_modes: ContextVar[Modes] = ContextVar("modes", default=Modes())  # noqa: B039  # immutable


@contextlib.contextmanager
def assigned(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    """Give a context variable a value for the length of a block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextlib.contextmanager
def changed(**settings: Any) -> Iterator[None]:
    with assigned(current_modes, current_modes.get()._replace(**settings)):
        yield


def autocast(dtype: Any = "bfloat16") -> contextlib._GeneratorContextManager[None]:
    """Round the float32 operands of matrix products and convolutions to 16 bits.

    Sums, results and gradients stay float32. None switches it off again.
    """
    rounded = None if dtype is None else wire.as_dtype(dtype)
    if rounded is not None and rounded.name not in ("bfloat16", "float16"):
        raise DtypeError(f"autocast takes 'bfloat16', 'float16' or None, not {rounded}")
    return changed(autocast=rounded)


def find_nans() -> contextlib._GeneratorContextManager[None]:
    """Fail at the first operation or gradient that makes a NaN, and name its line. It is slow."""
    return changed(find_nans=True)


def no_grad() -> contextlib._GeneratorContextManager[None]:
    """Let no gradient flow through the operations within, and keep no history for one."""
    return changed(tracks_gradients=False)
