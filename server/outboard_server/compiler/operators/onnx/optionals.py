"""Operators on optionals. Our graphs have no such type: an input is a tensor, or is left out."""

from outboard_kernels.dtypes import BOOL
from outboard_server.compiler import primitives as p
from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.primitives import Value


@operator("onnx", "OptionalHasElement")
def optional_has_element(x: Value | None = None) -> Value:
    """Whether the input is given."""
    return p.constant(x is not None, BOOL)


@operator("onnx", "OptionalGetElement")
def optional_get_element(x: Value) -> Value:
    """The input, which must be given."""
    return x
