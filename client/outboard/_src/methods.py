"""Attaches to `Tensor` the methods and operators that it declares, and NumPy's protocols."""

from collections.abc import Callable
from typing import Any

import numpy as np

from outboard._src import numpy_api, ops
from outboard._src.ops.arguments import invalid
from outboard._src.temporaries import is_temporary
from outboard._src.tensor import Tensor

# fmt: off
_NAMED_ALIKE = (
    "all", "any", "argmax", "argmin", "argsort", "astype", "clip", "cumprod", "cumsum", "diagonal",
    "dot", "max", "mean", "min", "nonzero", "prod", "repeat", "round", "squeeze", "std", "sum",
    "swapaxes", "take", "trace", "var",
)
_OPERATORS = {
    "abs": ops.abs, "neg": ops.negative, "invert": ops.invert, "round": ops.round,
    "eq": ops.equal, "ne": ops.not_equal, "lt": ops.less, "le": ops.less_equal,
    "gt": ops.greater, "ge": ops.greater_equal, "getitem": ops.index,
}
_REFLECTABLE_OPERATORS = {
    "add": ops.add, "sub": ops.subtract, "mul": ops.multiply, "truediv": ops.divide,
    "floordiv": ops.floor_divide, "mod": ops.remainder, "pow": ops.power, "matmul": ops.matmul,
    "and": ops.bitwise_and, "or": ops.bitwise_or, "xor": ops.bitwise_xor,
    "lshift": ops.left_shift, "rshift": ops.right_shift,
}
# fmt: on


def reshape(self: Tensor, *shape: Any, order: str = "C") -> Tensor:
    if order != "C":
        raise invalid(f"the only order is 'C', not {order!r}")
    return ops.reshape(self, shape[0] if len(shape) == 1 else shape)


def transpose(self: Tensor, *axes: Any) -> Tensor:
    return ops.transpose(self, axes[0] if len(axes) == 1 else axes or None)


def __array_ufunc__(self: Tensor, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
    """NumPy calls this for `array * tensor` and `np.exp(tensor)`."""
    return numpy_api.call_ufunc(ufunc, method, args, kwargs)


def __array_function__(self: Tensor, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """NumPy calls this for its other functions, such as `np.dot(tensor, tensor)`."""
    return numpy_api.call_function(function, args, kwargs)


def _reflected(operation: Callable[[Any, Any], Tensor]) -> Callable[[Tensor, Any], Tensor]:
    return lambda self, other: operation(other, self)


def _in_place(operation: Callable[[Any, Any], Tensor]) -> Callable[[Tensor, Any], Tensor]:
    def update(self: Tensor, other: Any) -> Tensor:
        is_stored_back = is_temporary(self)  # The `x[0]` of `x[0] += 1` is such a temporary.
        return self._update(operation(self, other), is_stored_back)

    return update


def attach() -> None:
    """`import outboard` calls this, so it has run before any tensor exists."""
    for method in (reshape, transpose, __array_ufunc__, __array_function__):
        setattr(Tensor, method.__name__, method)
    for name in _NAMED_ALIKE:
        setattr(Tensor, name, getattr(ops, name))
    for name, operation in (_OPERATORS | _REFLECTABLE_OPERATORS).items():
        setattr(Tensor, f"__{name}__", operation)
    for name, operation in _REFLECTABLE_OPERATORS.items():
        setattr(Tensor, f"__r{name}__", _reflected(operation))
        if name != "matmul":  # `x @= y` may change the shape, so Python makes it `x = x @ y`.
            setattr(Tensor, f"__i{name}__", _in_place(operation))
