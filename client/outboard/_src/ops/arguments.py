"""Reads the Python arguments that operations share."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from outboard._src.tensor import Tensor, apply, stack
from outboard._src.tracing.lengths import is_varying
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


def positive(value: Any, what: str) -> int:
    if (number := integer(value, what)) < 1:
        raise invalid(f"{what} must be at least 1, not {number}")
    return number


def height_and_width(value: Ints, what: str) -> list[int]:
    """Return two sizes, given either those or one for both."""
    numbers = integers(value, what)
    if len(numbers) not in (1, 2) or min(numbers) < 0:
        raise invalid(f"{what} must be one or two numbers, and not negative: {value}")
    return [numbers[0], numbers[-1]]


def int_tensor(values: Any, what: str) -> np.ndarray:
    """Return integers as an int64 vector, since ONNX takes shapes and axes as inputs."""
    return np.array(integers(values, what), np.int64)


def size(value: Any, what: str) -> int:
    """Return an integer as `integer` does, but leave a length that varies free to do so."""
    return value if is_varying(value) and isinstance(value, int) else integer(value, what)


def sizes(values: Any, what: str) -> list[int]:
    return [size(value, what) for value in (values if is_several(values) else [values])]


def size_tensor(values: Any, what: str) -> TensorLike:
    """Return sizes as an int64 vector, which is traced if any of them varies."""
    numbers = sizes(values, what)
    return stack(numbers) if any(map(is_varying, numbers)) else np.array(numbers, np.int64)


def apply_sized(operator: str, *operands: TensorLike, sized: str, **attributes: Any) -> Tensor:
    """Apply an operator that takes its `sized` attribute as a last input if a size there varies."""
    given = attributes[sized]
    if any(map(is_varying, given if is_several(given) else [given])):
        operands = (*operands, size_tensor(attributes.pop(sized), sized))
    return apply(operator, *operands, **attributes)


def shape_of(x: TensorLike) -> tuple[int, ...]:
    """Return a shape whose lengths are all free to vary, even in a function's first trace."""
    return (x if isinstance(x, Tensor) else apply("Identity", x))._lengths


def draw(seed: int | None) -> Tensor:
    """Return the next draw of the workspace's random stream, or of the one that a seed starts."""
    return apply("outboard.Draw", seed=None if seed is None else integer(seed, "the seed"))
