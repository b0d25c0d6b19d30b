"""Operators that reduce or accumulate along axes."""

import functools
from collections.abc import Callable

from outboard_kernels.dtypes import FLOATS
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths import reductions
from outboard_server.compiler.operators.arguments import read_axes, read_int
from outboard_server.compiler.operators.registry import Ints, operator
from outboard_server.compiler.primitives import Axes, Value


def _reduction(
    name: str, reduce: Callable[[Value, Axes, bool], Value], doc: str, until: int = 17
) -> None:
    """Register a reduction, and its form up to the opset `until`, whose axes are an attribute."""

    @operator("onnx", name, doc=f"{doc} With no axes, over all, unless `noop_with_empty_axes`.")
    def lower(
        x: Value,
        axes: Value | None = None,
        *,
        keepdims: bool = True,
        noop_with_empty_axes: bool = False,
    ) -> Value:
        return reduce(x, read_axes(axes, noop_with_empty_axes), keepdims).astype(x.dtype)

    @operator("onnx", f"{name}@{until}", doc=f"{doc} With no axes, over all.")
    def lower_with_attribute(x: Value, *, axes: Ints = (), keepdims: bool = True) -> Value:
        return reduce(x, axes or None, keepdims).astype(x.dtype)


def _mean(x: Value, axes: Axes, keepdims: bool) -> Value:
    return x.mean(axes, keepdims) if x.dtype in FLOATS else reductions.average(x, axes, keepdims)


def _log_sum(x: Value, axes: Axes, keepdims: bool) -> Value:
    return p.log(p.widened(x).sum(axes, keepdims))


_reduction("ReduceSum", p.reduce_sum, "The sum.", until=12)
_reduction("ReduceMean", _mean, "The mean.")
_reduction("ReduceProd", reductions.product, "The product.")
_reduction("ReduceMax", p.reduce_max, "The maximum, which of nothing is the lowest value.")
_reduction("ReduceMin", p.reduce_min, "The minimum, which of nothing is the highest value.")
_reduction("ReduceL1", reductions.l1_norm, "The sum of absolute values.")
_reduction("ReduceL2", reductions.l2_norm, "The Euclidean norm.")
_reduction("ReduceSumSquare", reductions.sum_of_squares, "The sum of squares.")
_reduction("ReduceLogSum", _log_sum, "`log(sum(x))`.")
_reduction("ReduceLogSumExp", reductions.logsumexp, "`log(sum(exp(x)))`, without overflow.")


@operator("onnx", "ArgMax")
def arg_max(
    x: Value, *, axis: int = 0, keepdims: bool = True, select_last_index: bool = False
) -> Value:
    """The position of the maximum."""
    return reductions.arg_extreme(x, axis, largest=True, keepdims=keepdims, last=select_last_index)


@operator("onnx", "ArgMin")
def arg_min(
    x: Value, *, axis: int = 0, keepdims: bool = True, select_last_index: bool = False
) -> Value:
    """The position of the minimum."""
    return reductions.arg_extreme(x, axis, largest=False, keepdims=keepdims, last=select_last_index)


@operator("onnx", "CumSum")
def cum_sum(x: Value, axis: Value, *, exclusive: bool = False, reverse: bool = False) -> Value:
    """Running sums, which may leave out each element's own term, or run from the end."""
    return _scan(p.cumsum, 0, x, axis, exclusive, reverse)


@operator("onnx", "CumProd")
def cum_prod(x: Value, axis: Value, *, exclusive: bool = False, reverse: bool = False) -> Value:
    """Running products, which may leave out each element's own factor, or run from the end."""
    products = functools.partial(reductions.running, p.multiply)
    return _scan(products, 1, p.accumulating(x), axis, exclusive, reverse).astype(x.dtype)


@operator("onnx", "LogCumSumExp")
def log_cum_sum_exp(x: Value, *, axis: int = 0) -> Value:
    """`log(cumsum(exp(x)))`, without overflow or underflow."""
    return reductions.running(reductions.logaddexp, p.widened(x), axis).astype(p.floating(x).dtype)


def _scan(
    inclusive: Callable[[Value, int], Value],
    neutral: int,
    x: Value,
    axis: Value,
    exclusive: bool,
    reverse: bool,
) -> Value:
    along, step = p.axis_of(x, read_int(axis, "the axis")), -1 if reverse else 1
    terms = p.slice_along(x, along, None, None, step)
    if exclusive and x.shape[along]:
        terms = p.pad(terms, [(1, -1), *[(0, 0)] * (x.ndim - along - 1)], neutral)
    return p.slice_along(inclusive(terms, along), along, None, None, step)
