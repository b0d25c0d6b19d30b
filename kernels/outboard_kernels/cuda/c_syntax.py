"""How dtypes and elementwise primitives are written in CUDA C++. See source/elements.cuh."""

import numpy as np

from outboard_kernels import dtypes

_UNARY = (
    "floor", "ceil", "rint", "sqrt", "cbrt", "exp", "expm1", "log", "log1p", "erf", "negative",
    "absolute", "sign", "invert", "relu", "sigmoid",
)  # fmt: skip
_CIRCULAR = ("sin", "cos", "tan")
_HYPERBOLIC = ("sinh", "cosh", "tanh")
_BINARY = ("add", "subtract", "multiply", "floor_divide", "power", "maximum", "minimum")

C_TEMPLATES = {
    **{name: name + "({0})" for name in (*_UNARY, *_HYPERBOLIC)},
    **{"arc" + name: "a" + name + "({0})" for name in (*_CIRCULAR, *_HYPERBOLIC)},
    **{name: name + "({0}, {1})" for name in (*_BINARY, "left_shift", "right_shift")},
    "sin": "sine({0})",
    "cos": "cosine({0})",
    "tan": "tangent({0})",
    "arctan2": "atan2({0}, {1})",
    "subtract_peak": "subtract_peak({0}, {1})",
    "divide": "{0} / {1}",
    "remainder": "floored_remainder({0}, {1})",
    "fmod": "truncated_remainder({0}, {1})",
    "equal": "{0} == {1}",
    "not_equal": "{0} != {1}",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
    "bitwise_xor": "{0} ^ {1}",
    "where": "{0} ? {1} : {2}",
    "cast": "{0}",
    "guard": "guard({0}, {1}, {2}, {3})",
}


def c_type(dtype: np.dtype) -> str:
    if dtype == dtypes.BOOL:
        return "bool"
    return "bf16" if dtype == dtypes.BFLOAT16 else f"{dtype.kind}{8 * dtype.itemsize}"
