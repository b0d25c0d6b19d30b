"""NumPy's ways to make tensors, where ONNX has none."""

import numpy as np

from outboard_kernels.dtypes import FLOAT64, INTEGERS
from outboard_protocol.errors import InvalidArgumentError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.operators.arguments import read_int
from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.primitives import Operand, Value


@operator("outboard", "Linspace")
def linspace(
    start: Operand,
    stop: Operand,
    size: Value | None = None,
    *,
    num: int = 50,
    endpoint: bool = True,
    dtype: np.dtype | None = None,
) -> Value:
    """`np.linspace`: evenly spaced points along a new first axis, computed in 64 bits.

    `size` may give their number instead.
    """
    num = num if size is None else read_int(size, "the number of points")
    if num < 0:
        raise InvalidArgumentError(f"the number of points cannot be negative: {num}")
    if dtype is None:
        dtype = p.floating(p.promote(start, stop)[0]).dtype
    first, last = (p.as_value(bound).astype(FLOAT64) for bound in (start, stop))
    intervals = max(1, num - 1 if endpoint else num)
    step = (last - first) / intervals
    counts = p.iota(num).reshape(num, *[1] * step.ndim)
    points = p.where(p.equal(counts, intervals), last, first + counts * step)  # The end is exact.
    return (p.floor(points) if dtype in INTEGERS else points).astype(dtype)
