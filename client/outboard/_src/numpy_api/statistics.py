"""NumPy's reductions, statistics and sorting."""

import builtins
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from outboard._src import ops
from outboard._src.numpy_api.dispatch import implement_by_name, implements, unsupported
from outboard._src.ops.arguments import Axes, TensorLike, integer, invalid, shape_of
from outboard._src.tensor import Tensor, apply

implement_by_name(np.argmax, np.argmin, np.argsort, np.cumprod, np.cumsum, np.sort, np.unique)
implement_by_name(np.median, np.quantile)


def _masked(x: TensorLike, where: TensorLike, neutral: TensorLike) -> TensorLike:
    return x if where is True else ops.where(where, x, neutral)


def _total(
    reduce: Callable[..., Tensor], combine: Callable[..., Tensor], neutral: bool
) -> Callable[..., Tensor]:
    def total(
        x: TensorLike,
        axis: Axes = None,
        dtype: Any = None,
        keepdims: bool = False,
        initial: TensorLike = None,
        where: TensorLike = True,
    ) -> Tensor:
        result = reduce(_masked(x, where, neutral), axis, dtype, keepdims=keepdims)
        return result if initial is None else combine(result, apply("CastLike", initial, result))

    return total


sum = implements(np.sum)(_total(ops.sum, ops.add, neutral=False))
prod = implements(np.prod)(_total(ops.prod, ops.multiply, neutral=True))


def _extreme(reduce: Callable[..., Tensor], choose: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def extreme(
        x: TensorLike,
        axis: Axes = None,
        keepdims: bool = False,
        initial: TensorLike = None,
        where: TensorLike = True,
    ) -> Tensor:
        if initial is None:
            if where is not True:
                raise invalid("a maximum or minimum with `where` needs an `initial` value too")
            return reduce(x, axis, keepdims=keepdims)
        initial = apply("CastLike", initial, x)
        return choose(reduce(_masked(x, where, initial), axis, keepdims=keepdims), initial)

    return extreme


max = implements(np.max, np.amax)(_extreme(ops.max, ops.maximum))
min = implements(np.min, np.amin)(_extreme(ops.min, ops.minimum))


@implements(np.any)
def any(
    x: TensorLike, axis: Axes = None, keepdims: bool = False, where: TensorLike = True
) -> Tensor:
    return ops.any(_masked(x, where, False), axis, keepdims=keepdims)


@implements(np.all)
def all(
    x: TensorLike, axis: Axes = None, keepdims: bool = False, where: TensorLike = True
) -> Tensor:
    return ops.all(_masked(x, where, True), axis, keepdims=keepdims)


@implements(np.count_nonzero)
def count_nonzero(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return ops.sum(ops.astype(x, bool), axis, keepdims=keepdims)


@implements(np.ptp)
def ptp(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return ops.max(x, axis, keepdims=keepdims) - ops.min(x, axis, keepdims=keepdims)


def _as_floats(x: TensorLike, dtype: Any = None) -> Tensor:
    return apply("outboard.Promote", x, to="float") if dtype is None else ops.astype(x, dtype)


def _widened(x: Tensor) -> Tensor:
    """Return `x` as a float of at least 32 bits, in which sums and counts do not overflow."""
    return x * np.float32(1)


def _widened_exactly(x: Tensor) -> Tensor:
    """Widen `x`, and integers to float64: they may differ only in digits that float32 lacks."""
    return x.astype(np.float64) if x.dtype.kind in "iu" else _widened(x)


@implements(np.mean)
def mean(
    x: TensorLike,
    axis: Axes = None,
    dtype: Any = None,
    keepdims: bool = False,
    where: TensorLike = True,
) -> Tensor:
    if where is True:
        return ops.mean(x, axis, dtype, keepdims=keepdims)
    x = _as_floats(x, dtype)
    return apply("CastLike", _masked_mean(_widened(x), where, axis, keepdims), x)


def _masked_mean(
    x: Tensor, where: TensorLike, axis: Axes, keepdims: bool, ddof: float = 0
) -> Tensor:
    count = sum(ops.ones_like(x, bool), axis, keepdims=keepdims, where=where)
    divisor = apply("CastLike", ops.maximum(count - ddof, 0), x)
    return sum(x, axis, keepdims=keepdims, where=where) / divisor


def _masked_variance(
    x: Tensor, where: TensorLike, axis: Axes, keepdims: bool, ddof: float
) -> Tensor:
    x = _widened_exactly(x)
    deviations = ops.where(where, x - _masked_mean(x, where, axis, keepdims=True), 0)
    return _masked_mean(deviations * deviations, where, axis, keepdims, ddof)


def _masked_std(x: Tensor, where: TensorLike, axis: Axes, keepdims: bool, ddof: float) -> Tensor:
    variance = _masked_variance(x, where, axis, keepdims, ddof)
    is_zero = variance == 0  # The root has no finite slope there.
    return ops.where(is_zero, 0, ops.sqrt(ops.where(is_zero, 1, variance)))


def _spread(plain: Callable[..., Tensor], masked: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def spread(
        x: TensorLike,
        axis: Axes = None,
        dtype: Any = None,
        ddof: int = 0,
        keepdims: bool = False,
        where: TensorLike = True,
        correction: int | None = None,
    ) -> Tensor:
        x, ddof = ops.asarray(x, dtype), ddof if correction is None else correction
        if where is True:
            return plain(x, axis, ddof=ddof, keepdims=keepdims)
        return apply("CastLike", masked(x, where, axis, keepdims, ddof), _as_floats(x))

    return spread


var = implements(np.var)(_spread(ops.var, _masked_variance))
std = implements(np.std)(_spread(ops.std, _masked_std))


@implements(np.average)
def average(
    x: TensorLike, axis: Axes = None, weights: TensorLike = None, keepdims: bool = False
) -> Tensor:
    if weights is None:
        return ops.mean(x, axis, keepdims=keepdims)
    x, weights = ops.asarray(x), ops.asarray(weights)
    if shape_of(weights) != (shape := shape_of(x)):
        if not isinstance(axis, int) or shape_of(weights) != shape[axis:][:1]:
            raise invalid(f"weights of shape {weights.shape} do not fit axis {axis} of {x.shape}")
        weights = weights[(..., *[None] * (x.ndim - 1 - axis % x.ndim))]
        weights = ops.broadcast_to(weights, shape)
    total = ops.sum(_widened(x) * weights, axis, keepdims=keepdims)
    result = total / ops.sum(apply("CastLike", weights, total), axis, keepdims=keepdims)
    return apply("CastLike", result, _as_floats(x * weights))


@implements(np.nansum)
def nansum(x: TensorLike, axis: Axes = None, dtype: Any = None, keepdims: bool = False) -> Tensor:
    return sum(x, axis, dtype, keepdims, where=~ops.isnan(x))


@implements(np.nanprod)
def nanprod(x: TensorLike, axis: Axes = None, dtype: Any = None, keepdims: bool = False) -> Tensor:
    return prod(x, axis, dtype, keepdims, where=~ops.isnan(x))


@implements(np.nanmean)
def nanmean(x: TensorLike, axis: Axes = None, dtype: Any = None, keepdims: bool = False) -> Tensor:
    return mean(x, axis, dtype, keepdims, where=~ops.isnan(x))


@implements(np.nanvar)
def nanvar(
    x: TensorLike, axis: Axes = None, dtype: Any = None, ddof: int = 0, keepdims: bool = False
) -> Tensor:
    return var(x, axis, dtype, ddof, keepdims, where=~ops.isnan(x))


@implements(np.nanstd)
def nanstd(
    x: TensorLike, axis: Axes = None, dtype: Any = None, ddof: int = 0, keepdims: bool = False
) -> Tensor:
    return std(x, axis, dtype, ddof, keepdims, where=~ops.isnan(x))


def _skipping_nans(reduce: Callable[..., Tensor], neutral: float) -> Callable[..., Tensor]:
    def extreme(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
        if x.dtype.kind in "biu":
            return reduce(x, axis, keepdims=keepdims)
        is_nan = ops.isnan(x)
        result = reduce(ops.where(is_nan, neutral, x), axis, keepdims=keepdims)
        return ops.where(is_nan.all(axis, keepdims=keepdims), math.nan, result)

    return extreme


implements(np.nanmax)(_skipping_nans(ops.max, -math.inf))
implements(np.nanmin)(_skipping_nans(ops.min, math.inf))


@implements(np.nanmedian)
def nanmedian(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return ops.median(x, axis, keepdims=keepdims, skip_nans=True)


@implements(np.nanquantile)
def nanquantile(x: TensorLike, q: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return ops.quantile(x, q, axis, keepdims=keepdims, skip_nans=True)


@implements(np.percentile)
def percentile(x: TensorLike, q: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return ops.quantile(x, ops.asarray(q, np.float64) / 100, axis, keepdims=keepdims)


@implements(np.nanpercentile)
def nanpercentile(
    x: TensorLike, q: TensorLike, axis: Axes = None, keepdims: bool = False
) -> Tensor:
    return nanquantile(x, ops.asarray(q, np.float64) / 100, axis, keepdims)


@implements(np.cov)
def cov(
    x: TensorLike,
    y: TensorLike = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
) -> Tensor:
    parts = [_variables(part, rowvar) for part in (x, y) if part is not None]
    variables = ops.concatenate(parts)
    exact = _widened_exactly(variables)
    deviations = exact - exact.mean(1, keepdims=True)
    centred = apply("CastLike", deviations, _widened(_as_floats(variables)))
    freedom = shape_of(variables)[1] - ((0 if bias else 1) if ddof is None else ddof)
    return (centred @ centred.T / builtins.max(freedom, 0)).squeeze()


def _variables(x: TensorLike, rowvar: bool) -> Tensor:
    """Return `x` as a matrix with one row for each variable."""
    x = ops.asarray(x)
    if x.ndim > 2:
        raise invalid(f"a covariance needs vectors or matrices, not the shape {x.shape}")
    return x.reshape(1, -1) if x.ndim < 2 else x if rowvar else x.T


@implements(np.corrcoef)
def corrcoef(x: TensorLike, y: TensorLike = None, rowvar: bool = True) -> Tensor:
    covariance = cov(x, y, rowvar)
    if covariance.ndim == 0:
        return covariance / covariance
    deviations = ops.sqrt(covariance.diagonal())
    return (covariance / deviations[:, None] / deviations).clip(-1, 1)


def _neighbours(x: TensorLike, axis: int) -> tuple[Tensor, Tensor]:
    """Return all elements but the last along an axis, and all but the first."""
    moved = ops.moveaxis(x, axis, 0)
    return ops.moveaxis(moved[:-1], 0, axis), ops.moveaxis(moved[1:], 0, axis)


@implements(np.diff)
def diff(x: Tensor, n: int = 1, axis: int = -1) -> Tensor:
    if integer(n, "the order") < 0:
        raise invalid(f"the order of a difference cannot be negative: {n}")
    for _ in range(n):
        earlier, later = _neighbours(x, axis)
        x = later != earlier if x.dtype == np.bool_ else later - earlier
    return x


@implements(np.trapezoid)
def trapezoid(y: TensorLike, x: TensorLike = None, dx: TensorLike = 1.0, axis: int = -1) -> Tensor:
    if x is not None:
        x = ops.asarray(x)
        if x.ndim not in (1, ops.asarray(y).ndim):
            raise unsupported("numpy.trapezoid with points that are broadcast")
        dx = diff(x if x.ndim == 1 else ops.moveaxis(x, axis, -1))
    earlier, later = _neighbours(ops.moveaxis(y, axis, -1), -1)
    return ops.sum(dx * (earlier + later) / 2, -1)
