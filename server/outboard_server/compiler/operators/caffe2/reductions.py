"""Operators that reduce along axes. In Caffe2, the mean of no elements is 0."""

import math
from collections.abc import Callable
from typing import Literal, TypeAlias

import ml_dtypes

from outboard_kernels.dtypes import FLOATS, lowest
from outboard_protocol.errors import ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths import activations, arithmetic, reductions, row_groups
from outboard_server.compiler.operators.arguments import require_rank
from outboard_server.compiler.operators.registry import Ints, operator
from outboard_server.compiler.primitives import Axes, Value

_Reduce: TypeAlias = Callable[[Value, Axes, bool], Value]
_LEAST_NORM = 1e-12


def _finite_for_nothing(extreme: _Reduce) -> _Reduce:
    """Wrap a maximum or minimum to yield a finite float for no elements, as Caffe2's do."""

    def reduce(x: Value, axes: Axes, keepdims: bool) -> Value:
        result = extreme(x, axes, keepdims)
        if x.size or x.dtype not in FLOATS:
            return result
        return p.sign(result) * float(ml_dtypes.finfo(x.dtype).max)  # type: ignore[no-untyped-call]

    return reduce


def _over_axes(name: str, reduce: _Reduce, doc: str) -> None:
    @operator("caffe2", name, doc=f"The {doc} over `axes`, or over all.")
    def lower(x: Value, *, axes: Ints = (), keepdims: bool = True) -> Value:
        return reduce(x, axes or None, keepdims).astype(x.dtype)


_over_axes("ReduceSum", p.reduce_sum, "sum")
_over_axes("ReduceMean", reductions.average, "mean")
_over_axes("ReduceMax", _finite_for_nothing(p.reduce_max), "maximum")
_over_axes("ReduceMin", _finite_for_nothing(p.reduce_min), "minimum")
_over_axes("ReduceL1", reductions.l1_norm, "sum of absolute values")
_over_axes("ReduceL2", reductions.l2_norm, "Euclidean norm")


def _sum_of_first(x: Value, axis: int, lengths: Value) -> Value:
    return p.where(reductions.positions_along(x, axis) < lengths, x, 0).sum(axis, keepdims=True)


def _mean_of_first(x: Value, axis: int, lengths: Value) -> Value:
    total = _sum_of_first(p.averaging(x), axis, lengths)
    return arithmetic.truncating_divide(total, p.maximum(lengths, 1).astype(total.dtype))


def _maximum_of_first(x: Value, axis: int, lengths: Value) -> Value:
    candidates = p.where(reductions.positions_along(x, axis) < lengths, x, lowest(x.dtype))
    return p.where(lengths > 0, candidates.max(axis, keepdims=True), 0)


def _over_ends(
    name: str, reduce: _Reduce, reduce_first: Callable[[Value, int, Value], Value], doc: str
) -> None:
    def register(end: Literal["Front", "Back"]) -> None:
        @operator(
            "caffe2",
            f"Reduce{end}{name}",
            doc=f"The {doc} over the {'first' if end == 'Front' else 'last'} `num_reduce_dim` axes."
            " `lengths` says how many elements count toward each result. Of none, it is 0.",
        )
        def lower(x: Value, lengths: Value | None = None, *, num_reduce_dim: int = 1) -> Value:
            if not 0 <= num_reduce_dim <= x.ndim:
                raise ShapeError(f"cannot reduce {num_reduce_dim} axes of {x}")
            axis, split = (0, num_reduce_dim) if end == "Front" else (1, x.ndim - num_reduce_dim)
            halves = x.shape[:split], x.shape[split:]
            matrix, kept = x.reshape(*map(math.prod, halves)), halves[1 - axis]
            if lengths is None:
                return p.reshape(reduce(matrix, axis, False) if x.size else matrix.sum(axis), kept)
            if lengths.size != math.prod(kept):
                raise ShapeError(f"{lengths} does not have one length for each of {list(kept)}")
            counts = row_groups.checked_lengths(lengths.reshape(lengths.size), matrix.shape[axis])
            result = reduce_first(matrix, axis, p.expand_dims(counts, axis))
            return p.reshape(result, kept).astype(x.dtype)

    register("Front")
    register("Back")


_over_ends("Sum", p.reduce_sum, _sum_of_first, "sum")
_over_ends("Mean", reductions.average, _mean_of_first, "mean")
_over_ends("Max", p.reduce_max, _maximum_of_first, "maximum")


@operator("caffe2", "RowwiseMax")
def rowwise_max(x: Value) -> Value:
    """The maximum of each row, in a batch of matrices."""
    require_rank(x, 3)
    return x.max(2)


@operator("caffe2", "ColwiseMax")
def colwise_max(x: Value) -> Value:
    """The maximum of each column, in a batch of matrices."""
    require_rank(x, 3)
    return x.max(1)


@operator("caffe2", "ArgMax")
def arg_max(x: Value, *, axis: int = -1, keepdims: bool = True) -> Value:
    """The position of the first maximum."""
    return reductions.arg_extreme(x, axis, largest=True, keepdims=keepdims)


@operator("caffe2", "ArgMin")
def arg_min(x: Value, *, axis: int = -1, keepdims: bool = True) -> Value:
    """The position of the first minimum."""
    return reductions.arg_extreme(x, axis, largest=False, keepdims=keepdims)


@operator("caffe2", "SumElements")
def sum_elements(x: Value, *, average: bool = False) -> Value:
    """The sum or the mean of all elements, as a scalar."""
    return reductions.average(x) if average else x.sum()


@operator("caffe2", "SumSqrElements")
def sum_sqr_elements(x: Value, *, average: bool = False, wide: bool = False) -> Value:
    """The sum or the mean of all squares, as a scalar. With `wide`, it has at least 32 bits."""
    total = sum_elements(p.accumulating(x) ** 2, average=average)
    return p.widened(total) if wide else total.astype(x.dtype)


@operator("caffe2", "LpNorm")
def lp_norm(x: Value, *, p: Literal[1, 2] = 2, average: bool = False) -> Value:
    """The sum or the mean of `abs(x) ** p`, with no root taken, in the shape [1]."""
    if p == 1:
        return sum_elements(abs(x), average=average).reshape(1)
    return sum_sqr_elements(x, average=average).reshape(1)


@operator("caffe2", "Moments")
def moments(x: Value, *, axes: Ints = (), keepdims: bool = True) -> list[Value]:
    """The mean and the biased variance over `axes`, or over all."""
    reduced = p.axes_of(x, axes or None)
    terms = p.widened_exactly(x), reductions.deviations(x, reduced) ** 2
    return [reductions.average(term, reduced, keepdims).astype(x.dtype) for term in terms]


@operator("caffe2", "Normalize")
def normalize(x: Value, *, axis: int = -1) -> Value:
    """Scales to a Euclidean norm of 1 along an axis. Zeros stay zeros."""
    norm = activations.clip(reductions.l2_norm(x, axis, keepdims=True), _LEAST_NORM, None)
    return (p.widened(x) / norm).astype(p.floating(x).dtype)


@operator("caffe2", "NormalizeL1")
def normalize_l1(x: Value, *, axis: int = -1) -> Value:
    """Scales absolute values to sum to 1 along an axis. Zeros stay zeros."""
    wide = p.widened(x)
    norm = reductions.l1_norm(wide, axis, keepdims=True)
    return (wide / p.where(p.equal(norm, 0), 1, norm)).astype(p.floating(x).dtype)
