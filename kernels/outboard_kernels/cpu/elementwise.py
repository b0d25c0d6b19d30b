"""Elementwise primitives on NumPy."""

from collections.abc import Callable

import numpy as np
import scipy.special

from outboard_kernels.dtypes import FLOATS, INTEGERS, computed_in

_NAMED_AS_IN_NUMPY = (
    *("negative", "absolute", "sign", "floor", "ceil", "rint", "sqrt", "cbrt"),
    *("exp", "expm1", "log", "log1p", "sin", "cos", "tan", "sinh", "cosh", "tanh"),
    *("arcsin", "arccos", "arctan", "arcsinh", "arccosh", "arctanh", "arctan2"),
    *("add", "subtract", "multiply", "divide", "floor_divide", "remainder", "fmod", "power"),
    *("maximum", "minimum", "equal", "not_equal", "less", "less_equal"),
    *("invert", "bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift"),
)

KERNELS: dict[str, Callable[..., np.ndarray]] = {
    **{name: getattr(np, name) for name in _NAMED_AS_IN_NUMPY},
    "erf": scipy.special.erf,
    "sigmoid": scipy.special.expit,
    "relu": lambda x: np.maximum(x, 0),
}


def cast(x: np.ndarray, *, dtype: np.dtype) -> np.ndarray:
    """As `astype`, except where C leaves it open: floats saturate an integer, and NaN is 0."""
    if x.dtype not in FLOATS or dtype not in INTEGERS:
        return x.astype(dtype)
    x = x.astype(computed_in(x.dtype), copy=False)
    limits = np.iinfo(dtype)
    result = np.asarray(x).astype(dtype)
    np.copyto(result, limits.max, where=x >= float(limits.max))
    np.copyto(result, limits.min, where=x <= float(limits.min))
    np.copyto(result, 0, where=np.isnan(x))
    return result
