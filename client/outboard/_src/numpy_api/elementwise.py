"""NumPy's elementwise functions that are not ufuncs."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from outboard._src import ops
from outboard._src.numpy_api.dispatch import (
    as_tensors,
    implement_by_name,
    implements,
    require_writable,
    store,
    unsupported,
)
from outboard._src.ops.arguments import TensorLike, invalid, shape_of
from outboard._src.tensor import Tensor
from outboard._src.tracing.trace import current_trace

implement_by_name(np.isclose, np.nan_to_num, np.round)
implements(np.around)(ops.round)
implements(np.fix)(ops.trunc)
implements(np.real)(ops.asarray)
implements(np.imag)(ops.zeros_like)
implements(np.isposinf)(lambda x: ops.equal(x, math.inf))
implements(np.isneginf)(lambda x: ops.equal(x, -math.inf))


@implements(np.astype)
def astype(x: Tensor, dtype: Any, copy: bool = True) -> Tensor:
    return ops.astype(x, dtype)


@implements(np.copy)
def copy(x: Tensor, order: str = "K") -> Tensor:
    return x.copy()


@implements(np.copyto)
def copyto(target: Any, source: TensorLike, where: TensorLike = True) -> None:
    require_writable("numpy.copyto", target)
    store("numpy.copyto", target, ops.where(where, source, target))


@implements(np.where)
def where(condition: TensorLike, /, *choices: TensorLike) -> Tensor | tuple[Tensor, ...]:
    if len(choices) == 1:
        raise invalid("numpy.where needs both of its choices, or neither")
    return ops.where(condition, *choices) if choices else ops.nonzero(condition)


@implements(np.select)
def select(
    conditions: Sequence[TensorLike], choices: Sequence[TensorLike], default: TensorLike = 0
) -> Tensor:
    if len(conditions) != len(choices):
        raise invalid(f"numpy.select got {len(conditions)} conditions for {len(choices)} choices")
    result = default
    for condition, choice in reversed(list(zip(conditions, choices, strict=True))):
        result = ops.where(condition, choice, result)
    return result


@implements(np.clip)
def clip(
    x: TensorLike,
    a_min: TensorLike = None,
    a_max: TensorLike = None,
    min: TensorLike = None,
    max: TensorLike = None,
) -> Tensor:
    if (a_min is not None or a_max is not None) and (min is not None or max is not None):
        raise unsupported("numpy.clip with its bounds under both of their names")
    return ops.clip(x, min if a_min is None else a_min, max if a_max is None else a_max)


@implements(np.polyval)
def polyval(coefficients: TensorLike, x: TensorLike) -> Tensor:
    # As in NumPy, the coefficients are an array, so that small integers do not wrap around.
    coefficients, x = as_tensors(coefficients, x)
    result = ops.zeros_like(x)
    for coefficient in coefficients:
        result = result * x + coefficient
    return result


@implements(np.allclose)
def allclose(
    a: TensorLike, b: TensorLike, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor | bool:
    return _verdict(ops.isclose(a, b, rtol, atol, equal_nan))


@implements(np.array_equal)
def array_equal(a: TensorLike, b: TensorLike, equal_nan: bool = False) -> Tensor | bool:
    if shape_of(a) != shape_of(b):
        return False
    is_equal = ops.equal(a, b)
    return _verdict(is_equal | (ops.isnan(a) & ops.isnan(b)) if equal_nan else is_equal)


def _verdict(holds: Tensor) -> Tensor | bool:
    """Return whether all elements are true: eagerly as a bool, and in a function as a tensor."""
    return holds.all() if current_trace() else bool(holds.all())
