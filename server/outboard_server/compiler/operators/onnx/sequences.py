"""Operators on sequences. Lowering reads each position, so none of them costs a kernel."""

import itertools
from collections.abc import Sequence

import numpy as np

from outboard_kernels.dtypes import FLOAT32, INT64
from outboard_protocol import limits
from outboard_protocol.errors import DtypeError, IndexOutOfRangeError, LimitError, ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.operators.arguments import read_int, read_ints
from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.primitives import Value

_MAX_PARTS = limits.MAX_GRAPH_NODES
_PARTS_CUT_AT_ONCE = 8


def _index(position: Value, count: int, past_the_end: bool = False) -> int:
    index = read_int(position, "the position")
    if not -count <= index < count + past_the_end:
        raise IndexOutOfRangeError(f"the position {index} is out of range for {count} tensors")
    return index + count if index < 0 else index


def _require_alike(tensors: Sequence[Value]) -> None:
    p.require_tensors(tensors, "the items of a sequence")
    for a, b in itertools.pairwise(tensors):
        if a.dtype != b.dtype:
            raise DtypeError(f"a sequence has one dtype, and cannot hold both {a} and {b}")


def _sizes(x: Value, split: Value | None, axis: int) -> Sequence[int]:
    """Return the size of each part. A scalar gives that of all but the last, which is the rest."""
    extent = x.shape[axis]
    sizes = (1,) if split is None else read_ints(split, "the sizes", _MAX_PARTS)
    if split is not None and split.ndim:
        return sizes
    if sizes[0] < 1:
        raise ShapeError(f"cannot split axis {axis} of {x} into parts of {list(sizes)}")
    whole, rest = extent // sizes[0], extent % sizes[0]
    if whole > _MAX_PARTS:
        raise LimitError(f"a sequence may hold {_MAX_PARTS:,} tensors, and {x} has more parts")
    return [*sizes * int(whole), *([rest] if rest else [])]


def _parts(x: Value, sizes: Sequence[int], axis: int) -> list[Value]:
    """Split by halving, since the gradient of each slice is as large as what it was cut from."""
    if len(sizes) <= _PARTS_CUT_AT_ONCE:
        return p.split(x, sizes, axis)
    first, second = sizes[: len(sizes) // 2], sizes[len(sizes) // 2 :]
    left, right = p.split(x, [sum(first), sum(second)], axis)
    return _parts(left, first, axis) + _parts(right, second, axis)


@operator("onnx", "SequenceEmpty")
def sequence_empty(*, dtype: np.dtype = FLOAT32) -> Value:
    """A sequence of no tensors."""
    return p.sequence([])


@operator("onnx", "SequenceConstruct")
def sequence_construct(*tensors: Value) -> Value:
    """A sequence of the inputs, whose shapes may differ."""
    _require_alike(tensors)
    return p.sequence(tensors)


@operator("onnx", "SequenceLength", takes_sequences=True)
def sequence_length(sequence: Value) -> Value:
    """The number of tensors in a sequence."""
    return p.constant(len(p.tensors_of(sequence)), INT64)


@operator("onnx", "SequenceAt", takes_sequences=True)
def sequence_at(sequence: Value, position: Value) -> Value:
    """One tensor of a sequence. A negative position counts from the end."""
    tensors = p.tensors_of(sequence)
    return tensors[_index(position, len(tensors))]


@operator("onnx", "SequenceInsert", takes_sequences=True)
def sequence_insert(sequence: Value, tensor: Value, position: Value | None = None) -> Value:
    """A sequence with one more tensor, by default at the end."""
    tensors = p.tensors_of(sequence)
    _require_alike([*tensors[:1], tensor])
    index = len(tensors) if position is None else _index(position, len(tensors), past_the_end=True)
    return p.sequence([*tensors[:index], tensor, *tensors[index:]])


@operator("onnx", "SequenceErase", takes_sequences=True)
def sequence_erase(sequence: Value, position: Value | None = None) -> Value:
    """A sequence without one of its tensors, by default the last."""
    tensors = list(p.tensors_of(sequence))
    del tensors[_index(p.constant(-1, INT64) if position is None else position, len(tensors))]
    return p.sequence(tensors)


@operator("onnx", "SplitToSequence")
def split_to_sequence(
    x: Value, split: Value | None = None, *, axis: int = 0, keepdims: bool = True
) -> Value:
    """The parts of an axis, as a sequence. `split` has their sizes, or one size for all."""
    axis = p.axis_of(x, axis)
    parts = _parts(x, _sizes(x, split, axis), axis)
    # The standard ignores `keepdims` beside a size. PyTorch's `unbind` and ONNX Runtime do not.
    if not keepdims and (split is None or (split.ndim == 0 and read_int(split, "the size") == 1)):
        parts = [p.squeeze(part, axis) for part in parts]
    return p.sequence(parts)


@operator("onnx", "ConcatFromSequence", takes_sequences=True)
def concat_from_sequence(sequence: Value, *, axis: int, new_axis: bool = False) -> Value:
    """Joins a sequence's tensors along an axis or, with `new_axis`, stacks them."""
    return (p.stack if new_axis else p.concatenate)(p.tensors_of(sequence), axis)


# Nothing emits this operator, but stored graphs have it.
@operator("outboard", "Piece")
def piece(
    x: Value, position: Value, split: Value | None = None, *, axis: int = 0, keepdims: bool = True
) -> Value:
    """One part of an axis that is cut up: ONNX's SplitToSequence, and then SequenceAt."""
    return sequence_at(split_to_sequence(x, split, axis=axis, keepdims=keepdims), position)
