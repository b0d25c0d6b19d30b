"""Factorisations with orthogonal factors: QR, singular values, and symmetric eigenvalues."""

import functools
from typing import Any

import torch
from torch._C import DispatchKey

from outboard.torch._ops.factors import as_asked
from outboard.torch._ops.lowering import (
    Tensor,
    aten,
    expects,
    lowers,
    node,
    nodes,
    performs,
    tensor,
)


@lowers(aten.geqrf)
def reflections(x: Tensor) -> tuple[Tensor, Tensor]:
    packed, scales = nodes("outboard.QR", 2, x)
    return tensor(packed, x), tensor(scales, x.diagonal(0, -2, -1))


@lowers(aten.ormqr)
def reflect(
    packed: Tensor, scales: Tensor, x: Tensor, left: bool = True, transpose: bool = False
) -> Tensor:
    if not left:
        return reflect(packed, scales, x.mT, transpose=not transpose).mT
    return tensor(node("outboard.Reflect", packed, scales, x, transpose=transpose), x)


@lowers(aten.linalg_householder_product)
def first_columns(packed: Tensor, scales: Tensor, count: int | None = None) -> Tensor:
    shape = packed.shape if count is None else (*packed.shape[:-1], count)
    identity = torch.eye(*shape[-2:], dtype=packed.dtype, device=packed.device)
    return reflect(packed, scales, identity.expand(shape))


@lowers(aten.linalg_qr)
def qr(x: Tensor, mode: str = "reduced") -> list[Tensor]:
    packed, scales = reflections(x)
    count = expects()[1].shape[-2]
    return as_asked(first_columns(packed, scales, count), packed[..., :count, :].triu())


def _singular_vectors(x: Tensor) -> Tensor:
    """Return the right singular vectors as columns, by descending singular value."""
    vectors = tensor(
        node("outboard.SingularVectors", x), x, shape=(*x.shape[:-2], x.shape[-1], x.shape[-1])
    )
    order = torch.linalg.vector_norm(x @ vectors, dim=-2, keepdim=True).argsort(descending=True)
    return vectors.gather(-1, order.expand(vectors.shape))


@lowers(aten._linalg_svd)
def svd(x: Tensor, full_matrices: bool = False, *_: Any, **__: Any) -> list[Tensor]:
    is_wide = x.shape[-2] < x.shape[-1]
    tall = (x.mT if is_wide else x).double()
    right = _singular_vectors(tall)
    # QR makes unit vectors of the orthogonal columns, and finds further ones for any that are 0.
    packed, scales = reflections(tall @ right)
    left = first_columns(packed, scales, tall.shape[-2] if full_matrices else None)
    values = packed.diagonal(0, -2, -1)
    right = torch.where(values.unsqueeze(-2) < 0, -right, right)
    values = values.abs().sort(descending=True).values  # Rounding may have swapped equal ones.
    return as_asked(*((right, values, left.mT) if is_wide else (left, values, right.mT)))


@lowers(aten._linalg_eigh)
def eigenvalues(x: Tensor, triangle: str = "L", *_: Any) -> list[Tensor]:
    lower = (x if triangle.upper() == "L" else x.mT).double().tril()
    symmetric = lower + lower.tril(-1).mT
    # A shift that leaves no eigenvalue negative makes the eigenvectors singular vectors.
    shift = torch.linalg.matrix_norm(symmetric, keepdim=True)
    vectors = _singular_vectors(shift * torch.eye(x.shape[-1], device=x.device) - symmetric)
    return as_asked((vectors * (symmetric @ vectors)).sum(-2).sort().values, vectors)


# PyTorch's kernel for this is written in the operators above.
_PINV = aten.linalg_pinv.atol_rtol_tensor
performs(_PINV)(functools.partial(_PINV._op_dk, DispatchKey.CompositeExplicitAutogradNonFunctional))
