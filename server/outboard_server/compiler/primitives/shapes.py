"""Primitives that make or rearrange elements without computing with them."""

import itertools
import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from outboard_kernels.dtypes import INT64
from outboard_kernels.extents import as_extent
from outboard_kernels.program import Shape, Spec
from outboard_protocol.errors import InvalidArgumentError, ShapeError
from outboard_server.compiler.primitives.promotion import (
    as_value,
    broadcast_shapes,
    cast,
    convert,
    promote,
)
from outboard_server.compiler.primitives.value import Operand, Value, checked_spec, emit

Axes: TypeAlias = int | Sequence[int] | None


def axis_of(x: Value, axis: int, rank: int | None = None) -> int:
    """Return an axis of `x`, or of a result of the given rank, counted from the front."""
    rank = x.ndim if rank is None else rank
    if not -rank <= axis < rank:
        raise ShapeError(f"axis {axis} is out of range for {x}")
    return int(axis) % rank


def axes_of(x: Value, axes: Axes, rank: int | None = None) -> Shape:
    """Return distinct axes counted from the front, in the order given. None means all."""
    if axes is None:
        return tuple(range(x.ndim))
    listed = [axes] if isinstance(axes, int) else list(axes)
    result = tuple(axis_of(x, axis, rank) for axis in listed)
    if len(set(result)) < len(result):
        raise ShapeError(f"the axes {listed} name one axis of {x} twice")
    return result


def full(shape: Sequence[int], fill: Operand, dtype: np.dtype) -> Value:
    return broadcast_to(cast(convert(as_value(fill), dtype), dtype), shape)


def zeros_like(x: Value) -> Value:
    return full(x.shape, 0, x.dtype)


def iota(length: int, dtype: np.dtype = INT64) -> Value:
    """Return the vector 0, 1, ..., length - 1."""
    counted = dtype if dtype.kind in "iu" else INT64
    spec = checked_spec(counted, (length,))
    return cast(emit("iota", (), spec, length=spec.size, dtype=counted), dtype)


def reshape(x: Value, shape: Sequence[int]) -> Value:
    """Reshape as NumPy does, where one extent may be -1."""
    extents = list(map(as_extent, shape))
    if extents.count(-1) == 1 and math.prod(extents) < 0:
        extents[extents.index(-1)] = _quotient(x.shape, [n for n in extents if n != -1])
    if any(extent < 0 for extent in extents) or math.prod(extents) != x.size:
        raise ShapeError(f"cannot reshape {x} to {[int(extent) for extent in shape]}")
    spec = checked_spec(x.dtype, extents)
    return x if spec.shape == x.shape else emit("reshape", (x,), spec, shape=spec.shape)


def _quotient(factors: Sequence[int], divisors: Sequence[int]) -> int:
    """Divide two products. Common extents cancel, so that a fixed quotient is a plain number."""
    left, others = list(factors), []
    for divisor in divisors:
        same = [k for k, n in enumerate(left) if type(n) is type(divisor) and n == divisor]
        if same:
            del left[same[0]]
        else:
            others.append(divisor)
    return math.prod(left) // math.prod(others)


def expand_dims(x: Value, axes: int | Sequence[int]) -> Value:
    rank = x.ndim + (1 if isinstance(axes, int) else len(axes))
    new, extents = set(axes_of(x, axes, rank)), iter(x.shape)
    return reshape(x, [1 if axis in new else next(extents) for axis in range(rank)])


def squeeze(x: Value, axes: Axes = None) -> Value:
    ones = [axis for axis, extent in enumerate(x.shape) if extent == 1]
    dropped = ones if axes is None else axes_of(x, axes)
    if not set(dropped) <= set(ones):
        raise ShapeError(f"cannot squeeze the axes {list(dropped)} of {x}: an extent is not 1")
    return reshape(x, [extent for axis, extent in enumerate(x.shape) if axis not in dropped])


def transpose(x: Value, axes: Sequence[int]) -> Value:
    order = axes_of(x, axes)
    if len(order) != x.ndim:
        raise ShapeError(f"{list(axes)} is not an order of the axes of {x}")
    if order == tuple(range(x.ndim)):
        return x
    return emit("transpose", (x,), Spec(x.dtype, tuple(x.shape[a] for a in order)), axes=order)


def moveaxis(x: Value, source: int | Sequence[int], destination: int | Sequence[int]) -> Value:
    sources, destinations = axes_of(x, source), axes_of(x, destination)
    if len(sources) != len(destinations):
        raise ShapeError(f"cannot move the axes {list(sources)} to {list(destinations)}")
    moved = dict(zip(destinations, sources, strict=True))
    others = (axis for axis in range(x.ndim) if axis not in sources)
    return transpose(x, [moved[axis] if axis in moved else next(others) for axis in range(x.ndim)])


def broadcast_to(x: Value, shape: Sequence[int]) -> Value:
    spec = checked_spec(x.dtype, shape)
    if spec.shape == x.shape:
        return x
    if broadcast_shapes(x.shape, spec.shape) != spec.shape:
        raise ShapeError(f"cannot broadcast {x} to {list(spec.shape)}")
    return emit("broadcast", (x,), spec, shape=spec.shape)


def sliced(x: Value, slices: Sequence[slice]) -> Value:
    """Return `x[slices]`, clamped as in Python. Axes without a slice are taken whole."""
    if any(part.step == 0 for part in slices):
        raise InvalidArgumentError("a slice's step cannot be 0")
    padded = [*slices, *[slice(None)] * (x.ndim - len(slices))]
    return extract(x, *grid_of(x.shape, padded))


def grid_of(shape: Shape, slices: Sequence[slice]) -> tuple[Shape, Shape, Shape]:
    """Return the starts, the steps and the counts of what these slices select from a shape."""
    spans = [_span(extent, part) for extent, part in zip(shape, slices, strict=True)]
    starts, steps, counts = zip(*spans, strict=True) if spans else ((), (), ())
    return starts, steps, counts


def _span(extent: int, part: slice) -> tuple[int, int, int]:
    """Return the start, step and length of `range(extent)[part]`, which would pin an extent."""
    step = 1 if part.step is None else as_extent(part.step)
    lowest, highest = (0, extent) if step > 0 else (-1, extent - 1)

    def clamped(bound: int | None, default: int) -> int:
        if bound is None:
            return default
        bound = as_extent(bound)
        return max(lowest, bound + extent) if bound < 0 else min(highest, bound)

    first, last = (lowest, highest) if step > 0 else (highest, lowest)
    start, stop = clamped(part.start, first), clamped(part.stop, last)
    count = max(0, -((start - stop) // step))
    return start if count else 0, step if count > 1 else 1, count


def slice_along(x: Value, axis: int, start: int | None, stop: int | None, step: int = 1) -> Value:
    return sliced(x, [*[slice(None)] * axis_of(x, axis), slice(start, stop, step)])


def extract(x: Value, starts: Shape, steps: Shape, shape: Shape) -> Value:
    """Return the elements of `x` on a grid of `shape` points, which must lie within it."""
    if shape == x.shape and set(steps) <= {1}:
        return x
    return emit("slice", (x,), Spec(x.dtype, shape), starts=starts, steps=steps, shape=shape)


def embed(x: Value, starts: Shape, steps: Shape, shape: Shape, fill: Operand = 0) -> Value:
    """Place `x` on a grid within `shape`, with `fill` elsewhere. `extract` undoes this."""
    if shape == x.shape and set(steps) <= {1}:
        return x
    if as_value(fill).size != 1:
        raise ShapeError(f"the value to pad with must be a scalar, not {fill}")
    filler = full((), reshape(as_value(fill), ()), x.dtype)
    spec = checked_spec(x.dtype, shape)
    return emit("pad", (x, filler), spec, starts=starts, steps=steps, shape=spec.shape)


def pad(x: Value, widths: Sequence[tuple[int, int]], fill: Operand = 0) -> Value:
    """Add (before, after) elements to each of the last axes. A negative width removes some."""
    widths = [*[(0, 0)] * (x.ndim - len(widths)), *widths]
    shape = tuple(n + before + after for n, (before, after) in zip(x.shape, widths, strict=True))
    kept = sliced(x, [slice(max(0, -before), min(0, after) or None) for before, after in widths])
    starts = tuple(max(0, before) for before, _ in widths)
    return embed(kept, starts, (1,) * x.ndim, shape, fill)


def concatenate(parts: Sequence[Value], axis: int) -> Value:
    if not parts:
        raise InvalidArgumentError("needs at least one tensor")
    first = parts[0]
    axis = axis_of(first, axis)
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for part in parts:
        if (part.ndim, part.shape[:axis], part.shape[axis + 1 :]) != (first.ndim, before, after):
            raise ShapeError(f"cannot join {first} and {part} along axis {axis}")
    operands = tuple(promote(*parts))
    spec = checked_spec(operands[0].dtype, (*before, sum(x.shape[axis] for x in parts), *after))
    return operands[0] if len(parts) == 1 else emit("concatenate", operands, spec, axis=axis)


def stack(parts: Sequence[Value], axis: int = 0) -> Value:
    return concatenate([expand_dims(part, axis) for part in parts], axis)


def split(x: Value, sizes: Sequence[int], axis: int) -> list[Value]:
    if any(size < 0 for size in sizes) or sum(sizes) != x.shape[axis_of(x, axis)]:
        raise ShapeError(f"cannot split axis {axis} of {x} into parts of {list(sizes)}")
    ends = itertools.accumulate(sizes)
    return [slice_along(x, axis, end - size, end) for size, end in zip(sizes, ends, strict=True)]
