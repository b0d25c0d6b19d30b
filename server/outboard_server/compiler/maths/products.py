"""Preparing the operands of matrix products."""

from outboard_server.compiler import primitives as p
from outboard_server.compiler.primitives import Value


def transposed_if(wanted: bool, x: Value) -> Value:
    """Swap the last two axes if `wanted`. A vector stays as it is."""
    return p.moveaxis(x, -1, -2) if wanted and x.ndim > 1 else x
