"""Matrix products, and distances between rows."""

import math
from string import ascii_letters
from typing import Any

import torch

from outboard.torch._lazy.values import Value
from outboard.torch._ops.lowering import Tensor, aten, expects, lowers, node, refuse_unless


@lowers(aten.mm.default, aten.bmm.default, aten.mv, aten.dot)
def multiply(a: Tensor, b: Tensor) -> Value:
    need = f"both operands to have the same dtype, not {a.dtype} and {b.dtype}"
    refuse_unless(a.dtype == b.dtype, "matmul", need)  # The meta kernel lets this pass.
    return node("onnx.MatMul", a, b)


@lowers(aten.addmm.default)
def add_product(x: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    if not a.is_floating_point():
        alpha, beta = int(alpha), int(beta)
    product = a @ b if alpha == 1 else alpha * (a @ b)
    return product if beta == 0 else product + (x if beta == 1 else beta * x)


@lowers(aten.addbmm)
def add_products(x: Tensor, a: Tensor, b: Tensor, **factors: float) -> Tensor:
    return add_product(x, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **factors)


@lowers(aten._trilinear)
def trilinear(a: Tensor, b: Tensor, c: Tensor, *settings: Any) -> Value:
    """Multiply three tensors, each of which lacks some of the axes, and sum over some axes."""
    rank = a.ndim + len(settings[0])
    *terms, result = (
        "".join(ascii_letters[k] for k in range(rank) if k not in axes and k - rank not in axes)
        for axes in settings[:4]
    )
    return node("onnx.Einsum", a, b, c, equation=f"{','.join(terms)}->{result}")


def _differences(a: Tensor, b: Tensor) -> Tensor:
    return a.unsqueeze(-2) - b.unsqueeze(-3)


@lowers(aten._cdist_forward)
def distances(a: Tensor, b: Tensor, order: float, mode: int | None = None) -> Tensor:
    if not (a.numel() and b.numel()):  # PyTorch has no norm of nothing for every order.
        return a.new_zeros(expects().shape)
    return torch.linalg.vector_norm(_differences(a, b), order, -1)


@lowers(aten._cdist_backward)
def distances_backward(
    gradient: Tensor, a: Tensor, b: Tensor, order: float, norms: Tensor
) -> Tensor:
    differences = _differences(a, b)
    shares = differences.abs() / norms.unsqueeze(-1)
    slopes = (shares == 1 if order == math.inf else shares ** (order - 1)) * differences.sign()
    terms = (gradient.unsqueeze(-1) * slopes).masked_fill((differences == 0) | (order == 0), 0)
    return terms.sum(-2).sum_to_size(expects().shape)


def _pairs(x: Tensor) -> tuple[Tensor, ...]:
    return torch.triu_indices(len(x), len(x), 1, device=x.device).unbind()


@lowers(aten._pdist_forward)
def pair_distances(x: Tensor, order: float = 2) -> Tensor:
    return aten._cdist_forward(x, x, order, None)[_pairs(x)]


@lowers(aten._pdist_backward)
def pair_distances_backward(gradient: Tensor, x: Tensor, order: float, norms: Tensor) -> Tensor:
    upper = (x.new_zeros(len(x), len(x)).index_put(_pairs(x), each) for each in (gradient, norms))
    gradient, norms = (triangle + triangle.T for triangle in upper)
    return aten._cdist_backward(gradient, x, x, order, norms)
