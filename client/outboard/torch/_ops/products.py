"""Matrix products."""

from outboard.torch._lazy.values import Value
from outboard.torch._ops.lowering import Tensor, aten, lowers, node


@lowers(aten.mm.default, aten.bmm.default, aten.mv, aten.dot)
def multiply(a: Tensor, b: Tensor) -> Value:
    return node("onnx.MatMul", a, b)


@lowers(aten.addmm.default)
def add_product(x: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    product = a @ b if alpha == 1 else alpha * (a @ b)
    return product if beta == 0 else product + (x if beta == 1 else beta * x)
