"""Primitives that make, pick or move elements, on NumPy."""

import functools
from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import as_strided

from outboard_kernels.cpu import pieces
from outboard_kernels.dtypes import UINT64
from outboard_kernels.program import Shape, Spec

_SCATTERING_COST = 2  # of one update, relative to an ordinary element


def constant(*, data: bytes, spec: Spec) -> np.ndarray:
    return np.frombuffer(data, spec.dtype).reshape(spec.shape)


def iota(*, length: int, dtype: np.dtype) -> np.ndarray:
    if length <= pieces.PIECE:
        return np.arange(length, dtype=dtype)
    result = np.empty(length, dtype)
    for (part,) in pieces.tiles(result.shape):
        result[part] = np.arange(part.start, part.stop)
    return result


def random_bits(stream: np.ndarray, *, count: int, start: int = 0) -> np.ndarray:
    """Draw `count` words of Philox4x64-10. `stream` is two words of key and two of counter."""
    counter = np.array([start // 4, 0, *stream[2:]], np.uint64)
    generator = np.random.Philox(key=stream[:2], counter=counter)
    generator.random_raw(start % 4)  # Each step of the counter gives four words.
    if count <= pieces.PIECE:
        return np.asarray(generator.random_raw(count))
    result = np.empty(count, UINT64)
    for (part,) in pieces.tiles(result.shape):
        result[part] = generator.random_raw(part.stop - part.start)
    return result


@functools.lru_cache(4096)  # Building the slices takes much longer than applying them.
def slices(starts: Shape, steps: Shape, counts: Shape) -> tuple[slice, ...]:
    stops = (start + step * n for start, step, n in zip(starts, steps, counts, strict=True))
    return tuple(
        slice(start, stop if stop >= 0 else None, step)
        for start, stop, step in zip(starts, stops, steps, strict=True)
    )


def pad(
    x: np.ndarray, fill: np.ndarray, *, starts: Shape, steps: Shape, shape: Shape
) -> np.ndarray:
    pieces.assign(result := np.empty_like(x, shape=shape), fill)
    pieces.assign(result[slices(starts, steps, x.shape)], x)
    return result


def concatenate(*parts: np.ndarray, axis: int) -> np.ndarray:
    if sum([part.size for part in parts]) <= pieces.PIECE:
        return np.concatenate(parts, axis)
    first, start = parts[0], 0
    shape = (*first.shape[:axis], sum(part.shape[axis] for part in parts), *first.shape[axis + 1 :])
    result = np.empty_like(first, shape=shape, order="K" if all(first.strides) else "C")
    for part in parts:
        pieces.yield_point()
        pieces.assign(result[pieces.along(axis, slice(start, start + part.shape[axis]))], part)
        start += part.shape[axis]
    return result


def windows(x: np.ndarray, *, sizes: Shape, strides: Shape, dilations: Shape) -> np.ndarray:
    """Return a view of the windows over the last axes, as (*sizes, *leading axes, *positions)."""
    lead = x.ndim - len(sizes)
    positions = [
        (extent - (size - 1) * dilation - 1) // stride + 1
        for extent, size, stride, dilation in zip(
            x.shape[lead:], sizes, strides, dilations, strict=True
        )
    ]
    spatial = np.array(x.strides[lead:])
    return as_strided(
        x.view(f"u{x.itemsize}"),  # `as_strided` does not know bfloat16.
        (*sizes, *x.shape[:lead], *positions),
        (*(spatial * dilations), *x.strides[:lead], *(spatial * strides)),
    ).view(x.dtype)


def overlap_add(x: np.ndarray, *, shape: Shape, strides: Shape, dilations: Shape) -> np.ndarray:
    """Add each element of the windows `x` into the place that `windows` took it from."""
    sizes = x.shape[: len(strides)]
    result = np.empty_like(x[(0,) * len(sizes)], shape=shape)  # It keeps the layout of `x`.
    pieces.assign(result, np.zeros((), x.dtype))
    targets = windows(result, sizes=sizes, strides=strides, dilations=dilations)
    for tap in pieces.indices(sizes):  # Windows overlap, but not within one tap.
        pieces.add_to(targets[tap], x[tap])
    return result


def gather(x: np.ndarray, indices: np.ndarray, *, axis: int) -> np.ndarray:
    if x.size * indices.size <= pieces.PIECE * x.shape[axis]:
        return _take(x, indices, axis)
    result = np.empty((*x.shape[:axis], indices.size, *x.shape[axis + 1 :]), x.dtype)
    for tile in pieces.tiles(result.shape):
        result[tile] = _take(x[_whole_along(axis, tile)], indices[tile[axis]], axis)
    return result


def _take(x: np.ndarray, indices: np.ndarray, axis: int) -> np.ndarray:
    """Prefer np.take, which is faster than indexing but copies an array that is not row-major."""
    if x.flags.c_contiguous:
        return x.take(indices, axis)
    return np.ascontiguousarray(x[pieces.along(axis, indices)])


def scatter(
    x: np.ndarray, indices: np.ndarray, updates: np.ndarray, *, axis: int, operation: str
) -> np.ndarray:
    return scatter_into(pieces.copied(x), indices, updates, axis=axis, operation=operation)


def scatter_into(
    x: np.ndarray, indices: np.ndarray, updates: np.ndarray, *, axis: int, operation: str
) -> np.ndarray:
    write: Callable[..., None]
    write = np.ndarray.__setitem__ if operation == "set" else getattr(np, operation).at
    if updates.size * _SCATTERING_COST <= pieces.PIECE:
        write(x, pieces.along(axis, indices), updates)
        return x
    for tile in pieces.tiles(updates.shape, _SCATTERING_COST):
        write(x[_whole_along(axis, tile)], pieces.along(axis, indices[tile[axis]]), updates[tile])
    return x


def _whole_along(axis: int, tile: pieces.Tile) -> pieces.Tile:
    return (*tile[:axis], slice(None), *tile[axis + 1 :])
