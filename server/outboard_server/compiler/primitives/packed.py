"""Quantised matrices that stay packed. `outboard_kernels.packing` describes their operands."""

from collections.abc import Sequence

import numpy as np

from outboard_kernels.dtypes import FLOATS
from outboard_kernels.packing import Packing
from outboard_kernels.program import Spec
from outboard_server.compiler.primitives.shapes import full
from outboard_server.compiler.primitives.value import ALIASES, Value, checked_spec, emit

_UNPACKING = ALIASES | {"dequantize", "cast", "transpose"}


def dequantize(matrix: Sequence[Value], packing: Packing, dtype: np.dtype) -> Value:
    """Return the matrix as floats. The rewrite stage keeps it packed for products and gathers."""
    spec = checked_spec(dtype, packing.shape)
    if spec.size == 0:
        return full(spec.shape, 0, dtype)
    return emit("dequantize", tuple(matrix), spec, packing=packing, dtype=dtype)


def packed_matmul(x: Value, matrix: Sequence[Value], packing: Packing, inner_axis: int) -> Value:
    """Multiply `x` by the matrix, or with an `inner_axis` of 1 by its transpose.

    Only the rewrite stage emits this, so it needs no gradient rule.
    """
    spec = Spec(x.dtype, (x.shape[0], packing.shape[1 - inner_axis]))
    return emit("packed_matmul", (x, *matrix), spec, packing=packing, inner_axis=inner_axis)


def unpacking_steps(value: Value) -> list[Value]:
    """Return the values from a "dequantize" to this one, if they only cast or transpose it.

    Otherwise return none. Such a value is best made again wherever it is used, and never kept.
    """
    steps: list[Value] = []
    while value.is_pending and value.primitive in _UNPACKING and value.dtype in FLOATS:
        steps.append(value)
        if value.primitive == "dequantize":
            return steps[::-1]
        (value,) = value.operands
    return []
