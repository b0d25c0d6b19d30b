"""Cholesky and LU factors, and what they give: solutions, inverses and determinants."""

import functools
from typing import Any

import torch
from torch._ops import OpOverload

from outboard.torch._ops.lowering import (
    Tensor,
    aten,
    expects,
    lowers,
    node,
    nodes,
    performs,
    refuse_unless,
    tensor,
    unsupported,
)


def as_asked(*results: Tensor) -> list[Tensor]:
    """Return the results. One that the caller has not asked for is expected as an empty vector."""
    pairs = zip(results, expects(), strict=True)
    return [x if x.shape == like.shape else x.new_empty(0) for x, like in pairs]


def _identity_like(x: Tensor) -> Tensor:
    return torch.eye(*x.shape[-2:], dtype=x.dtype, device=x.device).expand(x.shape)


def _diagonal(x: Tensor) -> Tensor:
    return x.diagonal(dim1=-2, dim2=-1)


def _first(has_failed: Tensor) -> Tensor:
    """Return LAPACK's `info`: 0, or else the first step that has failed, counted from 1."""
    return torch.where(has_failed.any(-1), (has_failed.cumsum(-1) == 0).sum(-1) + 1, 0)


@performs(aten._linalg_check_errors.default)
def check_errors(info: Tensor, name: str, *, is_matrix: bool) -> None:
    aten._linalg_check_errors(info.cpu(), name, is_matrix=is_matrix)


def _checked(op: OpOverload, *args: Any, check_errors: bool = False, **options: Any) -> Any:
    if not check_errors:
        return NotImplemented
    *_, info = results = op(*args, **options)
    name = op.overloadpacket.__name__.lstrip("_").replace("_", ".", 1)
    aten._linalg_check_errors(info, f"torch.{name}", is_matrix=not info.ndim)
    return results


for _name in ("linalg_cholesky_ex", "linalg_lu_factor_ex", "linalg_inv_ex", "_linalg_solve_ex"):
    performs(_op := getattr(aten, _name).default)(functools.partial(_checked, _op))


@lowers(aten.linalg_solve_triangular)
def solve_triangular(
    a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    if not left:
        return solve_triangular(a.mT, b.mT, upper=not upper, unitriangular=unitriangular).mT
    if upper:
        return solve_triangular(
            a.flip(-2, -1), b.flip(-2), upper=False, unitriangular=unitriangular
        ).flip(-2)
    if unitriangular:
        a = a.tril(-1) + _identity_like(a)
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (x.expand(*batch, *x.shape[-2:]) for x in (a, b))
    return tensor(node("outboard.TriangularSolve", a, b), b)


@lowers(aten.triangular_solve)
def triangular_solve(
    b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> tuple[Tensor, Tensor]:
    x = solve_triangular(
        a.mT if transpose else a, b, upper=upper != transpose, unitriangular=unitriangular
    )
    return x, a.expand(expects()[1].shape)


@lowers(aten.linalg_cholesky_ex)
def cholesky(x: Tensor, *, upper: bool = False, **_: Any) -> tuple[Tensor, Tensor]:
    lower = tensor(node("outboard.Cholesky", x.mT if upper else x), x)
    return lower.mT if upper else lower, _first(_diagonal(lower).isnan())


if hasattr(aten, "cholesky"):  # PyTorch 2.14 no longer has it.

    @performs(aten.cholesky.default)
    def checked_cholesky(x: Tensor, upper: bool = False) -> Tensor:
        return torch.linalg.cholesky(x, upper=upper)


@lowers(aten.cholesky_solve)
def cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    lower = factor.mT if upper else factor
    return solve_triangular(lower.mT, solve_triangular(lower, b, upper=False), upper=True)


@lowers(aten.cholesky_inverse)
def cholesky_inverse(factor: Tensor, upper: bool = False) -> Tensor:
    return cholesky_solve(_identity_like(factor), factor, upper)


@lowers(aten.linalg_lu_factor_ex)
def lower_upper(x: Tensor, *, pivot: bool = True, **_: Any) -> tuple[Tensor, Tensor, Tensor]:
    if not pivot:
        raise unsupported("linalg_lu_factor_ex", "without pivoting")
    values = nodes("outboard.LU", 2, x)
    packed = tensor(values[0], x)
    pivots = tensor(values[1], _diagonal(x), dtype=torch.int64)
    return packed, pivots + 1, _first(_diagonal(packed) == 0)


def _order(packed: Tensor, pivots: Tensor) -> Tensor:
    """Return, for each row of the product of the factors, which row of the matrix it is."""
    order = node("outboard.PivotedOrder", pivots - 1, packed.shape[-2:-1])
    return tensor(order, packed, dtype=torch.int64, shape=packed.shape[:-1])


@lowers(aten.lu_unpack)
def unpack(packed: Tensor, pivots: Tensor, *_: bool) -> list[Tensor]:
    rows, count = packed.shape[-2], min(packed.shape[-2:])
    permutation = (
        _order(packed, pivots).unsqueeze(-2) == torch.arange(rows, device=packed.device)[:, None]
    )
    lower = (packed.tril(-1) + _identity_like(packed))[..., :count]
    return as_asked(permutation, lower, packed[..., :count, :].triu())


@lowers(aten.linalg_lu)
def unpacked_lower_upper(x: Tensor, *, pivot: bool = True) -> list[Tensor]:
    return unpack(*lower_upper(x, pivot=pivot)[:2])


@lowers(aten.linalg_lu_solve)
def lu_solve(
    packed: Tensor, pivots: Tensor, b: Tensor, *, left: bool = True, adjoint: bool = False
) -> Tensor:
    if not left:
        return lu_solve(packed, pivots, b.mT, adjoint=not adjoint).mT
    b, order = torch.broadcast_tensors(b, _order(packed, pivots).unsqueeze(-1))
    if adjoint:
        halfway = solve_triangular(packed.mT, b, upper=False)
        x = solve_triangular(packed.mT, halfway, upper=True, unitriangular=True)
        return x.scatter(-2, order, x)
    halfway = solve_triangular(packed, b.gather(-2, order), upper=False, unitriangular=True)
    return solve_triangular(packed, halfway, upper=True)


@lowers(aten._linalg_solve_ex)
def solve(a: Tensor, b: Tensor, *, left: bool = True, **_: Any) -> tuple[Tensor, ...]:
    packed, pivots, info = lower_upper(a)
    has_vectors = b.ndim == 1 or b.shape == a.shape[:-1]
    x = lu_solve(packed, pivots, b.unsqueeze(-1) if has_vectors else b, left=left)
    return x.squeeze(-1) if has_vectors else x, packed, pivots, info


@lowers(aten.linalg_inv_ex)
def inverse(x: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
    packed, pivots, info = lower_upper(x)
    return lu_solve(packed, pivots, _identity_like(x)), info


def _require_squares(name: str, x: Tensor) -> None:
    holds = x.is_floating_point() and x.ndim >= 2 and x.shape[-1] == x.shape[-2]
    refuse_unless(holds, name, f"square matrices of floats, not {x.dtype} {list(x.shape)}")


def _terms_and_factors(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the numbers whose product is the determinant, and what its backward is given.

    That backward expects the factors of a contiguous matrix's transpose, so it needs the real `x`.
    """
    _require_squares("det", x)
    packed, pivots, _ = torch.linalg.lu_factor_ex(x.mT if x.is_contiguous() else x)
    is_swapped = pivots != torch.arange(1, x.shape[-1] + 1, device=x.device)
    return torch.where(is_swapped, -_diagonal(packed), _diagonal(packed)), packed, pivots


@performs(aten._linalg_det)
def determinant(x: Tensor) -> tuple[Tensor, ...]:
    terms, *factors = _terms_and_factors(x)
    return terms.prod(-1), *factors


@performs(aten._linalg_slogdet)
def log_determinant(x: Tensor) -> tuple[Tensor, ...]:
    terms, *factors = _terms_and_factors(x)
    return terms.sign().prod(-1), terms.abs().log().sum(-1), *factors


@performs(aten.linalg_matrix_exp.default)
def matrix_exponential(x: Tensor) -> Tensor:
    """Halve each matrix until Taylor's series is short, and square the sum as often.

    The largest number of halvings is read, since it decides the number of products.
    """
    _require_squares("matrix_exp", x)
    if not x.numel():
        return x.clone()
    size = x.double().abs().sum(-1, keepdim=True).amax(-2, keepdim=True)
    halvings = size.log2().ceil().nan_to_num(0, 0, 0).relu()
    small = x * 0.5**halvings
    y = identity = _identity_like(small)
    for k in range(18, 0, -1):  # The first term that is left out is below float64's precision.
        y = identity + small @ y / k
    for k in range(int(halvings.max())):
        y = torch.where(k < halvings, y @ y, y)
    return y.to(x.dtype)
