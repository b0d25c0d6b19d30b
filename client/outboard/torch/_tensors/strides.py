"""Turns a view's strides into operators, which read it from its storage's value or write it there.

Most views are a slice of the storage once that has the right shape. The server then treats them as
views too. Any other, such as overlapping windows, is gathered by its elements' positions.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from outboard._src.transport import interruptions
from outboard.torch._lazy import lines, record
from outboard.torch._lazy.fragments import Fragment, Length, fuse
from outboard.torch._lazy.record import node
from outboard.torch._lazy.values import Layout, Value

_CACHED_VIEWS = 8192


class _Axis(NamedTuple):
    extent: int
    stride: int


class _Region(NamedTuple):
    """A view's elements, as `storage.reshape(grid)[key]`, which has the given shape."""

    grid: tuple[int, ...]
    key: tuple[str, ...]  # It is empty if the region is the whole grid.
    bounds: Sequence[Value | Length]  # They stand for each "tensor" in the key.
    shape: tuple[int, ...]


@functools.lru_cache(_CACHED_VIEWS)
def reader(whole: Layout, view: Layout, offset: int) -> Fragment:
    """Return the fragment that takes a storage's value, and gives the view's."""

    def read(x: Value) -> Value:
        order, region = _order(view), _region(whole, view, offset)
        x = _reshape(_in_memory_order(x, whole), _memory_shape(whole), region.grid)
        if region.key:
            x = node("outboard.Index", x, *region.bounds, key=region.key)
        x = _reshape(x, region.shape, tuple(view.shape[axis] for axis in order))
        x = _transpose(x, _inverse(order))
        distinct = tuple(n if axis in order else 1 for axis, n in enumerate(view.shape))
        x = _reshape(x, tuple(view.shape[axis] for axis in sorted(order)), distinct)
        if distinct != view.shape:
            x = node("outboard.BroadcastTo", x, torch.Size(view.shape))
        return _reinterpret(x, whole.dtype, view.dtype)

    return _fragment(read, 1)


@functools.lru_cache(_CACHED_VIEWS)
def writer(whole: Layout, view: Layout, offset: int) -> Fragment:
    """Return the fragment that takes the view's new value, and gives the storage's.

    Unless the view covers the storage, the fragment also takes the storage's old value.
    """
    order = _order(view)
    if math.prod(view.shape[axis] for axis in order) < view.size:
        raise RuntimeError(
            f"at {lines.current()}: several elements of the tensor that is written to share one "
            "place in memory, as after expand(); clone() it first"
        )

    def write(new: Value, old: Value | None = None) -> Value:
        region, x = _region(whole, view, offset), _reinterpret(new, view.dtype, whole.dtype)
        x = _reshape(x, view.shape, tuple(view.shape[axis] for axis in sorted(order)))
        x = _transpose(x, _ranks(order))
        x = _reshape(x, tuple(view.shape[axis] for axis in order), region.shape)
        if old:
            old = _reshape(_in_memory_order(old, whole), _memory_shape(whole), region.grid)
            x = node("outboard.Scatter", old, x, *region.bounds, key=region.key)
        return _transpose(_reshape(x, region.grid, _memory_shape(whole)), _inverse(whole.order))

    return _fragment(write, 1 if view.is_dense and view.size == whole.size else 2)


def _fragment(function: Callable[..., Value], arity: int) -> Fragment:
    inputs = [Value() for _ in range(arity)]
    with interruptions.deferred(), record.nested() as inner:
        result = function(*inputs)
    return fuse("a view", inner.instructions, [result], inputs)[0]


def _region(whole: Layout, view: Layout, offset: int) -> _Region:
    axes = [_Axis(view.shape[axis], view.strides[axis]) for axis in _order(view)]
    return _as_slice(axes, offset, whole.size) or _by_positions(axes, offset, whole.size)


def _as_slice(axes: list[_Axis], offset: int, size: int) -> _Region | None:
    grid, shape, key, bounds = [], [], [], []
    block = size  # Each axis of the grid divides a block of the axis before it into smaller ones.
    for extent, stride in [*axes, _Axis(1, 1)]:
        unit = math.gcd(block, stride)
        count, start, step = block // unit, offset % block // unit, stride // unit
        stop, block = start + (extent - 1) * step + 1, unit
        if stop > count:
            return None
        if count > 1:
            grid.append(count)
            shape.append(extent)
            key.append("::" if extent == count else f"tensor:tensor:{step}")
            bounds += [] if extent == count else [Length(start), Length(stop)]
    return _Region(tuple(grid), tuple(key) if bounds else (), bounds, tuple(shape))


def _by_positions(axes: list[_Axis], offset: int, size: int) -> _Region:
    positions: Value | Length = Length(offset)
    for extent, stride in axes:
        along = node("onnx.Range", 0, Length(extent * stride), Length(stride))
        positions = node("onnx.Add", node("onnx.Unsqueeze", positions, [-1]), along)
    return _Region((size,), ("tensor",), [positions], tuple(axis.extent for axis in axes))


def _order(view: Layout) -> list[int]:
    """Return the axes along which the view's elements differ, the outermost first."""
    return [axis for axis in view.order if view.shape[axis] > 1 and view.strides[axis]]


def _inverse(order: Sequence[int]) -> list[int]:
    """Return the permutation that takes axes in this order back to their own."""
    return sorted(range(len(order)), key=order.__getitem__)


def _ranks(order: Sequence[int]) -> list[int]:
    """Return the axes' numbers as they are once all other axes have been dropped."""
    return [sorted(order).index(axis) for axis in order]


def _memory_shape(whole: Layout) -> tuple[int, ...]:
    return tuple(whole.shape[axis] for axis in whole.order)


def _in_memory_order(x: Value, whole: Layout) -> Value:
    return _transpose(x, whole.order)


def _transpose(x: Value, order: list[int]) -> Value:
    return x if order == sorted(order) else node("onnx.Transpose", x, perm=order)


def _reshape(x: Value, before: tuple[int, ...], after: tuple[int, ...]) -> Value:
    return x if before == after else node("onnx.Reshape", x, torch.Size(after), allowzero=True)


def _reinterpret(x: Value, before: torch.dtype, after: torch.dtype) -> Value:
    return x if before == after else node("onnx.BitCast", x, to=after)
