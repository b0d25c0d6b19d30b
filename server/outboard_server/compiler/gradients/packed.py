"""The gradient of a packed matrix, by its scales and by zero points that are floats."""

import numpy as np

from outboard_kernels.dtypes import FLOATS
from outboard_kernels.packing import Packing
from outboard_server.compiler import primitives as p
from outboard_server.compiler.primitives import Value


def dequantize(
    g: Value, y: Value, codes: Value, scales: Value, *rest: Value, packing: Packing, dtype: np.dtype
) -> list[Value | None]:
    rows, columns = (p.iota(n) // block for n, block in zip(y.shape, packing.block, strict=True))
    columns = rest[1] if len(rest) > 1 else columns

    def block_sums(x: Value) -> Value:
        across = p.scatter(p.full((x.shape[0], scales.shape[1]), 0, x.dtype), columns, x, 1)
        return p.scatter(p.full(scales.shape, 0, x.dtype), rows, across, 0)

    steps = p.dequantize([codes, p.full(scales.shape, 1, g.dtype), *rest], packing, g.dtype)
    has_floats = bool(rest) and rest[0].dtype in FLOATS
    return [None, block_sums(g * steps), -scales * block_sums(g) if has_floats else None]
