"""Operations that rearrange or pick elements, named as in NumPy."""

import itertools
import numbers
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from outboard._src.ops.arguments import (
    Axes,
    Ints,
    TensorLike,
    apply_sized,
    int_tensor,
    integer,
    integers,
    invalid,
    is_several,
    size,
    size_tensor,
    sizes,
)
from outboard._src.tensor import Tensor, TracedTensor, apply, apply_many, operation
from outboard._src.tracing import trees
from outboard._src.tracing.lengths import is_varying
from outboard._src.tracing.source import user_line
from outboard_protocol.errors import ShapeError

__all__ = [
    "reshape", "transpose", "moveaxis", "swapaxes", "expand_dims", "squeeze", "broadcast_to",
    "concatenate", "stack", "split", "flip", "pad", "take", "take_along_axis", "index",
    "scatter", "nonzero", "tile", "repeat", "roll", "tril", "triu", "diagonal", "diag",
]  # fmt: skip


def reshape(x: TensorLike, shape: Ints) -> Tensor:
    """Return the same elements in another shape. One extent may be -1."""
    return apply("Reshape", x, size_tensor(shape, "an extent"), allowzero=True)


def transpose(x: TensorLike, axes: Axes = None) -> Tensor:
    """Reorder the axes; by default, reverse them."""
    return apply("Transpose", x, perm=None if axes is None else integers(axes, "an axis"))


def moveaxis(x: TensorLike, source: Ints, destination: Ints) -> Tensor:
    """Move axes to new positions."""
    sources, destinations = integers(source, "an axis"), integers(destination, "an axis")
    return apply("outboard.MoveAxis", x, source=sources, destination=destinations)


def swapaxes(x: TensorLike, axis1: int, axis2: int) -> Tensor:
    """Exchange two axes."""
    return apply("outboard.SwapAxes", x, first=axis1, second=axis2)


def expand_dims(x: TensorLike, axis: Ints) -> Tensor:
    """Insert axes of extent 1."""
    return apply("Unsqueeze", x, int_tensor(axis, "an axis"))


def squeeze(x: TensorLike, axis: Axes = None) -> Tensor:
    """Drop axes of extent 1; by default, all of them."""
    return apply("Squeeze", x, None if axis is None else int_tensor(axis, "an axis"))


def broadcast_to(x: TensorLike, shape: Ints) -> Tensor:
    """Repeat `x` to fill a shape."""
    return apply_sized("outboard.BroadcastTo", x, sized="shape", shape=sizes(shape, "an extent"))


@operation
def concatenate(tensors: Sequence[TensorLike], axis: int | None = 0) -> Tensor:
    """Join tensors along an axis; with `axis=None`, flatten them first."""
    if axis is None:
        tensors, axis = [reshape(x, -1) for x in _listed(tensors)], 0
    return apply("Concat", *_listed(tensors), axis=axis)


@operation
def stack(tensors: Sequence[TensorLike], axis: int = 0) -> Tensor:
    """Join tensors along a new axis."""
    return concatenate([expand_dims(x, axis) for x in _listed(tensors)], axis)


def split(x: TensorLike, indices_or_sections: Ints, axis: int = 0) -> list[Tensor]:
    """Cut an axis into a number of equal parts, or at the given positions."""
    if is_several(indices_or_sections):
        cuts = [None, *sizes(indices_or_sections, "a position"), None]
        return [index(x, _along(axis, slice(*ends))) for ends in itertools.pairwise(cuts)]
    sections = integer(indices_or_sections, "the number of parts")
    if sections < 1:
        raise invalid(f"cannot split into {sections} parts")
    return apply_many("outboard.SplitEvenly", sections, x, axis=axis)


def flip(x: TensorLike, axis: Axes = None) -> Tensor:
    """Reverse the order along some axes; by default, along all."""
    if axis is None:
        return apply("Reshape", flip(reshape(x, -1), 0), apply("Shape", x), allowzero=True)
    axes = int_tensor(axis, "an axis")
    backwards = np.full_like(axes, -1)
    return apply("Slice", x, backwards, np.full_like(axes, -(2**63)), axes, backwards)


def roll(x: TensorLike, shift: Ints, axis: Axes = None) -> Tensor:
    """Shift elements along axes, wrapping around; by default, as if `x` were flat."""
    axes = None if axis is None else integers(axis, "an axis")
    shifts = sizes(shift, "a shift")
    return apply_sized("outboard.Roll", x, sized="shifts", shifts=shifts, axes=axes)


def tile(x: TensorLike, reps: Ints) -> Tensor:
    """Repeat the whole of `x`, a number of times along each of the last axes."""
    return apply_sized("outboard.Tile", x, sized="repeats", repeats=sizes(reps, "a count"))


@operation
def repeat(x: TensorLike, repeats: TensorLike, axis: int | None = None) -> Tensor:
    """Repeat each slice along an axis, or else each element, by one count or by its own."""
    flat = reshape(x, -1) if axis is None else x
    return apply("outboard.Repeat", flat, _indices(repeats), axis=axis)


def tril(x: TensorLike, k: TensorLike = 0) -> Tensor:
    """Zero what is above the k-th diagonal of each matrix."""
    return apply("Trilu", x, k, upper=False)


def triu(x: TensorLike, k: TensorLike = 0) -> Tensor:
    """Zero what is below the k-th diagonal of each matrix."""
    return apply("Trilu", x, k, upper=True)


def diagonal(x: TensorLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """Return the elements [i, i + offset] of two axes, along a new last one."""
    return apply("outboard.Diagonal", x, offset=offset, axes=integers((axis1, axis2), "an axis"))


def diag(x: TensorLike, k: int = 0) -> Tensor:
    """Return the k-th diagonal of a matrix, or the square matrix that has a vector there."""
    return apply("outboard.Diag", x, offset=k)


@operation
def pad(
    x: TensorLike,
    pad_width: Any,
    mode: Literal["constant", "edge", "reflect", "wrap"] = "constant",
    constant_values: TensorLike = 0,
) -> Tensor:
    """Add elements around `x`: one width, one (before, after) pair, or a pair for each axis."""
    is_per_axis = is_several(pad_width) and any(map(is_several, pad_width))
    pairs = [sizes(pair, "a width") for pair in (pad_width if is_per_axis else [pad_width])]
    if {len(pair) for pair in pairs} not in ({1}, {2}):
        raise ShapeError(f"pad at {user_line()}: {pad_width} is not a list of pairs")
    widths = [pair[end] for end in (0, -1) for pair in pairs]
    if any(width < 0 for width in widths):
        raise invalid(f"a width cannot be negative: {pad_width}")
    amounts = size_tensor(widths, "a width")
    if len(pairs) == 1:
        rank = apply("Shape", apply("Shape", x))
        amounts = reshape(apply("Expand", amounts[:, None], rank), -1)
    return apply("Pad", x, amounts, constant_values, mode=mode)


@operation
def take(x: TensorLike, indices: TensorLike, axis: int | None = None) -> Tensor:
    """Pick the slices at these positions along an axis; by default, elements of flattened `x`."""
    return apply("Gather", reshape(x, -1) if axis is None else x, _indices(indices), axis=axis)


@operation
def take_along_axis(x: TensorLike, indices: TensorLike, axis: int | None = -1) -> Tensor:
    """Pick one element along an axis for each index. The other axes broadcast."""
    if axis is None:
        x, axis = reshape(x, -1), 0
    return apply("outboard.TakeAlongAxis", x, indices, axis=axis)


def index(x: TensorLike, key: Any) -> Tensor:
    """Return `x[key]`, with all of NumPy's kinds of index."""
    parts, tensors = encode_key(key)
    return apply("outboard.Index", x, *tensors, key=parts)


def scatter(
    x: TensorLike, key: Any, values: TensorLike, mode: Literal["set", "add", "max", "min"] = "set"
) -> Tensor:
    """Return a copy of `x` with the values written to `x[key]`, or combined with what is there.

    Write slices as `np.s_[1:, 0]`. Where the key names an element twice, "set" keeps the last
    value, and the other modes combine them all.
    """
    parts, tensors = encode_key(key)
    return apply("outboard.Scatter", x, values, *tensors, key=parts, mode=mode)


def nonzero(x: TensorLike) -> tuple[Tensor, ...]:
    """Return, for each axis, the coordinates of the elements that are not 0."""
    x = apply("Identity", x)
    if x.ndim == 0:
        raise ShapeError(f"nonzero at {user_line()}: a scalar has no coordinates")
    coordinates = apply("NonZero", x)
    return tuple(coordinates[axis] for axis in range(x.ndim))


def _listed(tensors: Any) -> list[TensorLike]:
    if not is_several(tensors):
        raise invalid(f"needs a list of tensors to join, not {tensors!r:.80}")
    return list(tensors)


def encode_key(key: Any) -> tuple[list[str], list[TensorLike]]:
    """Return an index as the operators Index and Scatter take it: its parts, and its tensors."""
    parts: list[str] = []
    tensors: list[TensorLike] = []
    for part in key if isinstance(key, tuple) else (key,):
        if part is None or part is ...:
            parts.append("None" if part is None else "...")
        elif isinstance(part, slice):
            bounds = (part.start, part.stop, part.step)
            parts.append(":".join(map(_bound, bounds)))
            tensors += [bound for bound in bounds if _is_traced(bound)]
        elif is_varying(part):
            parts.append("tensor")
            tensors.append(size(part, "an index"))
        elif isinstance(part, numbers.Integral) and not isinstance(part, bool):
            parts.append(str(integer(part, "an index")))
        else:
            parts.append("tensor")
            tensors.append(_indices(part))
    return parts, tensors


def _indices(indices: TensorLike) -> TensorLike:
    is_empty_list = isinstance(indices, list | tuple) and not trees.flatten(indices)[0]
    return np.array(indices, np.int64) if is_empty_list else indices


def _is_traced(bound: Any) -> bool:
    return isinstance(bound, TracedTensor) or (is_varying(bound) and isinstance(bound, int))


def _bound(bound: Any) -> str:
    if _is_traced(bound):
        return "tensor"
    return "" if bound is None else str(integer(bound, "a slice's bound"))


def _along(axis: int, part: slice) -> tuple[Any, ...]:
    if integer(axis, "the axis") < 0:
        return (..., part, *[slice(None)] * (-axis - 1))
    return (*[slice(None)] * axis, part)
