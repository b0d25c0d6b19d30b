"""Reads the Python arguments that operations share."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from outboard._src.tracing.source import user_line
from outboard_protocol.errors import InvalidArgumentError, TracingError

Axes: TypeAlias = int | Sequence[int] | None
Ints: TypeAlias = int | Sequence[int]
TensorLike: TypeAlias = Any  # a tensor, a Python number, or what np.asarray takes


def invalid(cause: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"at {user_line()}: {cause}")


def integer(value: Any, what: str) -> int:
    try:
        number = operator.index(value)
    except TracingError:
        raise TracingError(
            f"at {user_line()}: {what} cannot be a traced tensor; a function's argument stays a "
            "Python value only as an int or a tuple of ints, not as a list or a NumPy scalar"
        ) from None
    except TypeError:
        raise invalid(f"{what} must be an integer, not {value!r:.80}") from None
    if not -(2**63) <= number < 2**63:
        raise invalid(f"{what} does not fit in 64 bits: {number}")
    return number


def is_several(values: Any) -> bool:
    return isinstance(values, Iterable) and getattr(values, "ndim", 1) > 0


def integers(values: Any, what: str) -> list[int]:
    """Return one integer or several as a list. `what` names one of them in errors."""
    return [integer(value, what) for value in (values if is_several(values) else [values])]


def int_tensor(values: Any, what: str) -> np.ndarray:
    """Return integers as an int64 vector, since ONNX takes shapes and axes as inputs."""
    return np.array(integers(values, what), np.int64)
