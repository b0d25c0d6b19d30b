"""Operators that read or write the elements that indices or conditions name."""

from typing import Literal

from outboard_kernels.dtypes import INT64, INTEGERS
from outboard_kernels.extents import derived
from outboard_protocol.errors import ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths import arranging, indexing, reductions, scattering
from outboard_server.compiler.maths.scattering import Reduction
from outboard_server.compiler.operators.arguments import require_rank, require_shape, scalar
from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.primitives import Value


@operator("onnx", "Gather")
def gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    """`np.take`: the slices at these positions along an axis."""
    return indexing.take(x, indices, axis)


@operator("onnx", "GatherElements")
def gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    """`np.take_along_axis`, without broadcasting: one element for each index."""
    checked = p.checked_indices(indices, x.shape[p.axis_of(x, axis)])
    return indexing.take_along_axis(x, checked, axis)


@operator("onnx", "GatherND")
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    """The slice that each tuple along the last axis of `indices` names, within its own batch."""
    return p.gather(*indexing.positions_of_tuples(x, indices, batch_dims), 0)


@operator("onnx", "ScatterElements", "Scatter")
def scatter_elements(
    x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: Reduction = "none"
) -> Value:
    """Writes updates where GatherElements would read. With no reduction, the last one wins."""
    require_shape(updates, indices.shape, "the updates")
    checked = p.checked_indices(indices, x.shape[p.axis_of(x, axis)])
    positions = indexing.positions_of_elements(x, checked, axis)
    written = scattering.scatter(x.reshape(x.size), positions, updates, 0, reduction)
    return p.reshape(written, x.shape)


@operator("onnx", "ScatterND")
def scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: Reduction = "none") -> Value:
    """Writes updates where GatherND would read. With no reduction, the last one wins."""
    rows, positions = indexing.positions_of_tuples(x, indices)
    require_shape(updates, positions.shape + rows.shape[1:], "the updates")
    return p.reshape(scattering.scatter(rows, positions, updates, 0, reduction), x.shape)


@operator("onnx", "TensorScatter")
def tensor_scatter(
    cache: Value,
    update: Value,
    write_indices: Value | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Value:
    """Writes each batch item's update into the cache, from its own position along an axis on."""
    axis = p.axis_of(cache, axis)
    if axis == 0:
        raise ShapeError(f"the first axis of {cache} is the batch, and cannot be the sequence")
    batch, capacity = cache.shape[0], cache.shape[axis]
    length = update.shape[axis] if update.ndim == cache.ndim else capacity
    shape = (*cache.shape[:axis], min(length, capacity), *cache.shape[axis + 1 :])
    require_shape(update, shape, f"an update of {cache}")
    starts = p.full((batch,), 0, INT64) if write_indices is None else write_indices
    require_shape(starts, (batch,), "the write indices")
    p.require_dtype(starts, INTEGERS, "integer write indices")

    times = starts.astype(INT64).reshape(batch, 1) + p.iota(length)
    if mode == "circular":
        times = times % capacity
    else:
        times = p.checked_indices(times, capacity, wrap=False, noun="position")
    return scattering.write_sequences(cache, update, times, axis)


@operator("onnx", "ReverseSequence")
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    """Reverses the first `lengths[b]` steps of each batch item, and leaves the rest."""
    sequences = p.moveaxis(x, (batch_axis, time_axis), (0, 1))
    batch, steps = sequences.shape[:2]
    require_shape(lengths, (batch,), "the lengths")
    p.require_dtype(lengths, INTEGERS, "integer lengths")
    message = derived(str.format, "a length must be from 0 to {}, not {{}}", steps)
    ends = p.guard(lengths, (lengths >= 0) & (lengths <= steps), message).astype(INT64)
    ends, times = ends.reshape(batch, 1), p.iota(steps)
    sources = p.where(times < ends, ends - 1 - times, times)
    positions = indexing.ravel([reductions.positions_along(sources, 0), sources], (batch, steps))
    reordered = p.gather(indexing.merge_axes(sequences, 0, 2), positions, 0)
    return p.moveaxis(reordered, (0, 1), (batch_axis, time_axis))


@operator("onnx", "Trilu")
def triangle(x: Value, k: Value | None = None, *, upper: bool = True) -> Value:
    """Keeps each matrix from its k-th diagonal up, or down, and zeroes the rest."""
    if x.ndim < 2:
        raise ShapeError(f"needs a matrix or a stack of them, and got {x}")
    edge = p.constant(0, INT64) if k is None else scalar(k, "k")
    p.require_dtype(edge, INTEGERS, "an integer for k")
    offsets = arranging.diagonal_offsets(*x.shape[-2:])
    return p.where(offsets >= edge if upper else offsets <= edge, x, p.constant(0, x.dtype))


@operator("onnx", "NonZero")
def nonzero(x: Value) -> Value:
    """The coordinates of the elements that are not 0: a row for each axis, in row-major order."""
    positions = p.expand_dims(indexing.true_positions(x), 0)
    if x.ndim == 0:
        return p.slice_along(positions, 0, 0, 0)
    return p.concatenate(indexing.unravel(positions, x.shape), 0)


@operator("onnx", "Compress")
def compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    """The slices along an axis, or else the elements, for which a condition is there and true."""
    require_rank(condition, 1)
    source = x.reshape(x.size) if axis is None else x
    return indexing.take(source, indexing.true_positions(condition), axis or 0)
