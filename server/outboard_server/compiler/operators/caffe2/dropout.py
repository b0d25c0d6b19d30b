"""Dropout."""

from outboard_kernels.dtypes import BOOL
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths import distributions
from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.primitives import Value


@operator("caffe2", "Dropout", random=True)
def dropout(x: Value, *, ratio: float = 0.5, is_test: bool = False) -> tuple[Value, Value]:
    """Unless `is_test`, zeroes a `ratio` and scales up the rest. Also returns the mask."""
    if is_test:
        return x, p.full(x.shape, True, BOOL)
    return distributions.dropout(p.next_draw(), x, ratio)
