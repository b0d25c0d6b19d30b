"""NumPy's ufuncs on tensors, with their methods and the options `out`, `where` and `dtype`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from outboard._src import ops
from outboard._src.numpy_api import linear, statistics
from outboard._src.numpy_api.dispatch import (
    as_tensors,
    call_with,
    require_writable,
    store,
    unsupported,
)
from outboard._src.tensor import Tensor, operation, stacked

_NAMED_ALIKE = [
    "absolute", "add", "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh",
    "bitwise_and", "bitwise_or", "bitwise_xor", "cbrt", "ceil", "cos", "cosh", "divide", "equal",
    "erf", "exp", "exp2", "expm1", "floor", "floor_divide", "fmod", "greater", "greater_equal",
    "hypot", "invert", "isfinite", "isinf", "isnan", "left_shift", "less", "less_equal", "log",
    "log10", "log1p", "log2", "logaddexp", "logical_and", "logical_not", "logical_or",
    "logical_xor", "matmul", "maximum", "minimum", "multiply", "negative", "not_equal", "power",
    "remainder", "right_shift", "rint", "sign", "sin", "sinh", "sqrt", "square", "subtract", "tan",
    "tanh", "trunc",
]  # fmt: skip


def _signbit(x: Tensor) -> Tensor:
    return (x < 0) | (1 / x < 0)  # The second test finds -0.0.


def _copysign(magnitude: Any, sign: Any) -> Tensor:
    is_negative = _signbit(ops.asarray(sign))
    size = ops.abs(ops.where(True, magnitude, sign) * 1.0)  # This is a float of their common dtype.
    return ops.where(is_negative, -size, size)


def _heaviside(x: Any, at_zero: Any) -> Tensor:
    return ops.where(ops.equal(x, 0), at_zero, ops.relu(ops.sign(ops.multiply(x, 1.0))))


def _ignoring_nan(extremum: Callable[[Any, Any], Tensor]) -> Callable[[Any, Any], Tensor]:
    return lambda a, b: extremum(ops.where(ops.isnan(a), b, a), ops.where(ops.isnan(b), a, b))


def _reciprocal(x: Tensor) -> Tensor:
    """Return `1 / x` in the dtype of `x`, as NumPy does even for integers."""
    return ops.reciprocal(x).astype(x.dtype)


def _modf(x: Tensor) -> tuple[Tensor, Tensor]:
    whole = ops.trunc(x * 1.0)
    return ops.where(ops.isinf(x), 0, x - whole), whole


# The table goes by name, since SciPy's special functions are ufuncs too, and SciPy is optional.
_UFUNCS: dict[str, Callable[..., Any]] = {name: getattr(ops, name) for name in _NAMED_ALIKE} | {
    "conjugate": Tensor.copy,
    "copysign": _copysign,
    "deg2rad": lambda x: x * (math.pi / 180),
    "degrees": lambda x: x * (180 / math.pi),
    "divmod": lambda a, b: (ops.floor_divide(a, b), ops.remainder(a, b)),
    "expit": ops.sigmoid,
    "fabs": lambda x: abs(x * 1.0),
    "float_power": lambda a, b: ops.astype(a, np.float64) ** ops.astype(b, np.float64),
    "fmax": _ignoring_nan(ops.maximum),
    "fmin": _ignoring_nan(ops.minimum),
    "heaviside": _heaviside,
    "log_expit": lambda x: -ops.softplus(-x),
    "matvec": lambda a, b: (a @ ops.expand_dims(b, -1)).squeeze(-1),
    "modf": _modf,
    "positive": Tensor.copy,
    "rad2deg": lambda x: x * (180 / math.pi),
    "radians": lambda x: x * (math.pi / 180),
    "reciprocal": _reciprocal,
    "signbit": _signbit,
    "vecdot": linear.vecdot,
    "vecmat": lambda a, b: (ops.expand_dims(a, -2) @ b).squeeze(-2),
}

_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "add": statistics.sum,
    "multiply": statistics.prod,
    "maximum": statistics.max,
    "minimum": statistics.min,
    "logical_and": statistics.all,
    "logical_or": statistics.any,
    "logaddexp": ops.logsumexp,
}
_ACCUMULATIONS: dict[str, Callable[..., Tensor]] = {"add": ops.cumsum, "multiply": ops.cumprod}
_SCATTER_MODES: dict[str, Any] = {"add": "add", "maximum": "max", "minimum": "min"}


def call_ufunc(
    ufunc: np.ufunc, method: str, operands: Sequence[Any], options: dict[str, Any]
) -> Any:
    key = ufunc.__name__
    # a shortcut for `array * tensor`
    if method == "__call__" and not options and key in _NAMED_ALIKE:
        return _UFUNCS[key](*operands)
    name = f"numpy.{key}" if getattr(np, key, None) is ufunc else f"the ufunc {key}"
    name += "" if method == "__call__" else f".{method}"
    outs = options.pop("out", ())
    for out in outs:
        require_writable(name, out)
    return _call_method(name, ufunc, method, operands, outs, **options)


@operation
def _call_method(
    name: str,
    ufunc: np.ufunc,
    method: str,
    operands: Sequence[Any],
    outs: Sequence[Tensor],
    **options: Any,
) -> Any:
    key = ufunc.__name__
    options = {option: value for option, value in options.items() if not _is_idle(option, value)}
    if method == "at" and key in _SCATTER_MODES:
        target, index, values = operands
        require_writable(name, target)
        store(name, target, ops.scatter(target, index, values, _SCATTER_MODES[key]))
        return None
    if method == "reduce" and key in _REDUCTIONS:
        result = call_with(name, _REDUCTIONS[key], operands, {"axis": 0} | options)
    elif method == "accumulate" and key in _ACCUMULATIONS:
        result = call_with(name, _ACCUMULATIONS[key], operands, {"axis": 0} | options)
    elif method == "outer" and key in _UFUNCS:
        a, b = as_tensors(*operands)
        result = _compute(name, ufunc, [a[(..., *[None] * b.ndim)], b], outs, options)
    elif method == "__call__" and key in _UFUNCS:
        result = _compute(name, ufunc, operands, outs, options)
    else:
        raise unsupported(name)
    if len(outs) > 1:
        return tuple(store(name, out, part) for out, part in zip(outs, result, strict=True))
    return store(name, outs[0], result) if outs else result


def _is_idle(option: str, value: Any) -> bool:
    """Return whether an option asks only for what happens anyway."""
    match option, value:
        case ("casting", "same_kind") | ("dtype", None) | ("where", True) | ("order", _):
            return True
    return False


def _compute(
    name: str,
    ufunc: np.ufunc,
    operands: Sequence[Any],
    outs: Sequence[Tensor],
    options: dict[str, Any],
) -> Any:
    """Return the result of a plain call, in the shape of `out` if there is one."""
    operands = [stacked(operand) for operand in operands]
    if ufunc.nin == 1:  # The call's only tensor may be `out`.
        operands = [ops.asarray(operands[0])]
    if (dtype := options.pop("dtype", None)) is not None:
        if np.dtype(dtype).kind in "biu" and any(map(_is_float, operands)):
            raise unsupported(f"{name} of floats with an integer `dtype`")
        operands = [ops.astype(operand, dtype) for operand in operands]
    mask = options.pop("where", None)
    if mask is not None:
        if len(outs) != 1:
            raise unsupported(f"{name} with `where` and without one `out` for the other elements")
        # Where the function is undefined, as for a division by 0, its gradient would be NaN.
        operands = [
            ops.where(mask, x, x.detach()) if isinstance(x, Tensor) else x for x in operands
        ]
    result = call_with(name, _UFUNCS[ufunc.__name__], operands, options)
    if len(outs) != 1 or ufunc.signature:
        return result
    if mask is not None:
        return ops.where(mask, result, outs[0])
    return ops.broadcast_to(result, outs[0].shape)


def _is_float(operand: Any) -> bool:
    return ops.asarray(operand).dtype.kind not in "biu"
