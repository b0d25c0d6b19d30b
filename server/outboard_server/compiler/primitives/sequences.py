"""Sequences of tensors, which exist only while a graph is lowered.

A sequence is a constant whose one element is a Python tuple of values. Names, branches and loops
therefore pass it on like any other constant. No program holds it: an operator that takes a tensor
out gets the very value that was put in, and so its gradient too.
"""

from collections.abc import Iterable

import numpy as np

from outboard_kernels.program import Spec
from outboard_protocol.errors import DtypeError
from outboard_server.compiler.primitives.value import Value, constant

SEQUENCE = Spec(np.dtype(object), ())

_BYTES_PER_TENSOR = 8


def sequence(tensors: Iterable[Value]) -> Value:
    holder = np.empty((), SEQUENCE.dtype)
    holder[()] = items = tuple(tensors)
    value = constant(holder)
    value.count(_BYTES_PER_TENSOR * len(items))
    return value


def tensors_of(x: Value) -> tuple[Value, ...]:
    if x.spec != SEQUENCE:
        raise DtypeError(f"needs a sequence, and got {x}")
    return x.read().item()


def require_tensors(values: Iterable[Value | None], what: str) -> None:
    for value in values:
        if value is not None and value.dtype == SEQUENCE.dtype:
            raise DtypeError(f"{what} must be tensors, and {value.label or 'one'} is a sequence")
