"""Operators that look along axes."""

from collections.abc import Callable

from outboard_server import functions as f
from outboard_server import primitives as p
from outboard_server.operators.arguments import read_axes, read_int
from outboard_server.operators.registry import operator
from outboard_server.primitives import Axes, Value


def _reduction(name: str, reduce: Callable[[Value, Axes, bool], Value], doc: str) -> None:
    @operator("onnx", name, doc=f"{doc} With no axes, over all, unless `noop_with_empty_axes`.")
    def lower(
        x: Value,
        axes: Value | None = None,
        *,
        keepdims: bool = True,
        noop_with_empty_axes: bool = False,
    ) -> Value:
        return reduce(x, read_axes(axes, noop_with_empty_axes), keepdims).astype(x.dtype)


_reduction("ReduceSum", p.reduce_sum, "The sum.")
_reduction("ReduceMean", p.reduce_mean, "The mean.")
_reduction("ReduceProd", f.product, "The product.")
_reduction("ReduceMax", p.reduce_max, "The maximum, which of nothing is the lowest value.")
_reduction("ReduceMin", p.reduce_min, "The minimum, which of nothing is the highest value.")
_reduction("ReduceLogSumExp", f.logsumexp, "`log(sum(exp(x)))`, without overflow.")


@operator("onnx", "ArgMax")
def arg_max(
    x: Value, *, axis: int = 0, keepdims: bool = True, select_last_index: bool = False
) -> Value:
    """The position of the maximum."""
    return f.arg_extreme(x, axis, largest=True, keepdims=keepdims, last=select_last_index)


@operator("onnx", "ArgMin")
def arg_min(
    x: Value, *, axis: int = 0, keepdims: bool = True, select_last_index: bool = False
) -> Value:
    """The position of the minimum."""
    return f.arg_extreme(x, axis, largest=False, keepdims=keepdims, last=select_last_index)


@operator("onnx", "CumSum")
def cum_sum(x: Value, axis: Value, *, exclusive: bool = False, reverse: bool = False) -> Value:
    """Running sums, which may leave out each element's own term, or run from the end."""
    along, step = p.axis_of(x, read_int(axis, "the axis")), -1 if reverse else 1
    terms = p.slice_along(x, along, None, None, step)
    if exclusive and x.shape[along]:
        terms = p.pad(terms, [(1, -1), *[(0, 0)] * (x.ndim - along - 1)])
    return p.slice_along(p.cumsum(terms, along), along, None, None, step)
