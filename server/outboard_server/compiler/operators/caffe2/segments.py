"""Operators on groups of rows. An empty group's sum, mean and maximum are 0."""

import math

from outboard_kernels.dtypes import FLOATS, INT32
from outboard_protocol.errors import InvalidArgumentError, ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths import row_groups
from outboard_server.compiler.maths.row_groups import RowGroups
from outboard_server.compiler.operators.arguments import require_rank, require_shape
from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.primitives import Value

_INFERRED = -1


def _row_count(x: Value) -> int:
    if x.ndim == 0:
        raise ShapeError(f"needs a tensor with rows, and got {x}")
    return x.shape[0]


def _given(count: int, name: str) -> int | None:
    if count < _INFERRED:
        raise InvalidArgumentError(f"{name} must be at least 0, or -1 to infer it, not {count}")
    return None if count == _INFERRED else count


def _runs(x: Value, lengths: Value) -> RowGroups:
    return RowGroups.of_lengths(lengths, _row_count(x))


def _looked_up(table: Value, indices: Value) -> Value:
    """Return rows of an embedding table, as float32 for 16-bit floats, as Caffe2 does."""
    require_rank(indices, 1)
    rows = p.checked_indices(indices, _row_count(table), wrap=False)
    return p.accumulating(p.gather(table, rows, 0))


@operator("caffe2", "LengthsSum")
def lengths_sum(x: Value, lengths: Value) -> Value:
    """The sum of each run of rows."""
    return _runs(x, lengths).sum(x)


@operator("caffe2", "LengthsMean")
def lengths_mean(x: Value, lengths: Value) -> Value:
    """The mean of each run of rows."""
    return _runs(x, lengths).mean(x)


@operator("caffe2", "LengthsMax")
def lengths_max(x: Value, lengths: Value) -> Value:
    """The maximum of each run of rows."""
    return _runs(x, lengths).max(x)


@operator("caffe2", "LengthsWeightedSum")
def lengths_weighted_sum(
    x: Value, weights: Value, lengths: Value, *, grad_on_weights: bool = False
) -> Value:
    """The weighted sum of each run of rows. Weights have gradients whatever `grad_on_weights`."""
    require_shape(weights, (_row_count(x),), "the weights")
    weighted = p.accumulating(x) * p.expand_dims(weights, range(1, x.ndim))
    return lengths_sum(weighted, lengths).astype(x.dtype)


@operator("caffe2", "SparseLengthsSum")
def sparse_lengths_sum(table: Value, indices: Value, lengths: Value) -> Value:
    """The sum of each run of `table[indices]`."""
    return lengths_sum(_looked_up(table, indices), lengths)


@operator("caffe2", "SparseLengthsMean")
def sparse_lengths_mean(table: Value, indices: Value, lengths: Value) -> Value:
    """The mean of each run of `table[indices]`."""
    return lengths_mean(_looked_up(table, indices), lengths)


@operator("caffe2", "SparseLengthsWeightedSum")
def sparse_lengths_weighted_sum(
    table: Value, weights: Value, indices: Value, lengths: Value, *, grad_on_weights: bool = False
) -> Value:
    """The weighted sum of each run of `table[indices]`, with a weight for each index."""
    return lengths_weighted_sum(_looked_up(table, indices), weights, lengths)


@operator("caffe2", "SortedSegmentSum")
def sorted_segment_sum(x: Value, ids: Value) -> Value:
    """The sum of the rows that share an id. The ids ascend."""
    return RowGroups.of_sorted_ids(ids).sum(x)


@operator("caffe2", "SortedSegmentMean")
def sorted_segment_mean(x: Value, ids: Value) -> Value:
    """The mean of the rows that share an id. The ids ascend."""
    return RowGroups.of_sorted_ids(ids).mean(x)


@operator("caffe2", "UnsortedSegmentSum")
def unsorted_segment_sum(x: Value, ids: Value, *, num_segments: int = _INFERRED) -> Value:
    """The sum of the rows that share an id."""
    return RowGroups.of_ids(ids, _given(num_segments, "num_segments")).sum(x)


@operator("caffe2", "UnsortedSegmentMean")
def unsorted_segment_mean(x: Value, ids: Value, *, num_segments: int = _INFERRED) -> Value:
    """The mean of the rows that share an id."""
    return RowGroups.of_ids(ids, _given(num_segments, "num_segments")).mean(x)


@operator("caffe2", "SegmentIdsToLengths")
def segment_ids_to_lengths(ids: Value, data: Value | None = None) -> Value:
    """How often each of the ascending ids occurs. `data` has a row for each segment."""
    if ids.ndim == 2 and 1 in ids.shape:
        ids = ids.reshape(ids.size)
    count = None if data is None else _row_count(data)
    return RowGroups.of_sorted_ids(ids, count).lengths.astype(INT32)


@operator("caffe2", "LengthsToSegmentIds")
def lengths_to_segment_ids(lengths: Value) -> Value:
    """Each run's number, repeated for its length."""
    return RowGroups.of_lengths(lengths).ids.astype(INT32)


@operator("caffe2", "LengthsRangeFill")
def lengths_range_fill(lengths: Value) -> Value:
    """0, 1, ..., length - 1 for each length in turn."""
    return RowGroups.of_lengths(lengths).offsets().astype(INT32)


@operator("caffe2", "LengthsToRanges")
def lengths_to_ranges(lengths: Value) -> Value:
    """A row (start, length) for each run."""
    column = p.expand_dims(row_groups.checked_lengths(lengths), 1)
    return p.concatenate([row_groups.starts_of(column), column], 1).astype(INT32)


@operator("caffe2", "LengthsToShape")
def lengths_to_shape(lengths: Value) -> Value:
    """(count, length), for runs that are all equally long."""
    lengths = row_groups.checked_lengths(lengths)
    if lengths.size == 0:
        raise ShapeError("needs at least one length")
    is_like_first = p.equal(lengths, p.slice_along(lengths, 0, 0, 1))
    length = p.guard(lengths, is_like_first, "the length {} differs from the first").max(0, True)
    return p.concatenate([p.constant([lengths.size]), length], 0).astype(INT32)


@operator("caffe2", "LengthsTile")
def lengths_tile(x: Value, lengths: Value) -> Value:
    """Each row, repeated as often as its length says."""
    require_shape(lengths, (_row_count(x),), "the lengths")
    return p.gather(x, RowGroups.of_lengths(lengths).ids, 0)


@operator("caffe2", "PackSegments")
def pack_segments(
    lengths: Value,
    x: Value,
    *,
    max_length: int = _INFERRED,
    pad_minf: bool = False,
    return_presence_mask: bool = False,
) -> list[Value]:
    """Runs of rows, padded or cut to one length, as (runs, length, ...); and which are present.

    The padding is 0 or, for floats with `pad_minf`, minus infinity.
    """
    lengths = p.expand_dims(_runs(x, lengths).lengths, 1)
    width = _given(max_length, "max_length")
    if width is None:
        width = int(lengths.max().read()) if lengths.size else 0
    present = p.iota(width) < lengths
    padding = -math.inf if pad_minf and x.dtype in FLOATS else 0
    with_padding = p.pad(x, [(0, 1), *[(0, 0)] * (x.ndim - 1)], padding)
    last = x.shape[0]
    rows = p.where(present, p.minimum(row_groups.starts_of(lengths) + p.iota(width), last), last)
    packed = p.gather(with_padding, rows, 0)
    return [packed, present] if return_presence_mask else [packed]


@operator("caffe2", "UnpackSegments")
def unpack_segments(lengths: Value, packed: Value, *, max_length: int = _INFERRED) -> Value:
    """The opposite of PackSegments: the runs without their padding, one after another."""
    if packed.ndim < 2:
        raise ShapeError(f"needs a tensor of (runs, length, ...), and got {packed}")
    count, width, *row_shape = packed.shape
    require_shape(lengths, (count,), "the lengths")
    if max_length != _INFERRED:
        if max_length != width:
            raise ShapeError(f"{packed} is not packed to the max_length {max_length}")
        lengths = p.minimum(row_groups.checked_lengths(lengths), width)
    runs = RowGroups.of_lengths(row_groups.checked_lengths(lengths, width))
    return p.gather(packed.reshape(count * width, *row_shape), runs.ids * width + runs.offsets(), 0)
