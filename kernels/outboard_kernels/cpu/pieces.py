"""Splits long work into pieces, and calls the run's yield point between them.

A NumPy call cannot be interrupted. A kernel therefore passes a large array tile by tile, each tile
being one piece of work, so that about ten times a second a run can be cancelled or let others run.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar

import numpy as np

from outboard_kernels.program import Shape

# One piece is the work of this many elements. The slowest ufuncs take about 50 ns for each.
PIECE = 1 << 21

Tile = tuple[slice, ...]

current_yield_point: ContextVar[Callable[[], None]] = ContextVar(
    "yield_point", default=lambda: None
)


def yield_point() -> None:
    current_yield_point.get()()


def blocks(shape: Shape, block: Sequence[int]) -> Iterator[Tile]:
    """Cover `shape` with tiles of the shape `block`, in row-major order."""
    if 0 in shape:
        return
    axes = (
        [slice(start, min(start + step, extent)) for start in range(0, extent, step)]
        for extent, step in zip(shape, block, strict=True)
    )
    for tile in itertools.product(*axes):
        yield_point()
        yield tile


def tiles(shape: Shape, cost: float = 1, order: Sequence[int] | None = None) -> Iterator[Tile]:
    """Cover `shape` with tiles of one piece each, where an element costs `cost` ordinary ones.

    `order` lists the axes from the outermost in memory, which are the first to be split.
    """
    block, room = [1] * len(shape), max(1, int(PIECE / cost))
    for axis in reversed(range(len(shape)) if order is None else order):
        block[axis] = max(1, min(shape[axis], room))
        room //= block[axis]
    return blocks(shape, block)


def tiles_of(x: np.ndarray, cost: float = 1) -> Iterator[Tile]:
    """Cover `x` with tiles whose elements lie close together in memory."""
    return tiles(x.shape, cost, memory_order(x))


def lanes(x: np.ndarray, axes: Sequence[int], cost: float = 1) -> Iterator[Tile]:
    """Cover `x` with tiles that span all of `axes`, even if that makes them larger than a piece."""
    shape = tuple(1 if axis in axes else extent for axis, extent in enumerate(x.shape))
    length = math.prod(x.shape[axis] for axis in axes)
    for tile in tiles(shape, max(1, length * cost), memory_order(x)):
        yield tuple(slice(None) if axis in axes else part for axis, part in enumerate(tile))


def indices(shape: Shape) -> Iterator[Shape]:
    """Iterate like `np.ndindex`, without first making a Python int for every position."""
    if not shape:
        return iter([()])
    return ((*outer, last) for outer in indices(shape[:-1]) for last in range(shape[-1]))


def along(axis: int, index: slice | np.ndarray) -> tuple[slice | np.ndarray, ...]:
    return (*[slice(None)] * axis, index)


def memory_order(x: np.ndarray) -> list[int]:
    """Return the axes from the outermost to the innermost. Broadcast axes count as outermost."""
    return sorted(range(x.ndim), key=lambda axis: -(abs(x.strides[axis]) or math.inf))


def assign(target: np.ndarray, source: np.ndarray) -> None:
    """Do `target[...] = source` in pieces."""
    if target.size <= PIECE:
        target[...] = source
        return
    source = np.broadcast_to(source, target.shape)
    for tile in tiles_of(target):
        target[tile] = source[tile]


def add_to(target: np.ndarray, source: np.ndarray) -> None:
    """Do `target += source` in pieces, for arrays of one shape. Even a small one yields first."""
    if target.size <= PIECE:
        yield_point()
        target += source
        return
    for tile in tiles_of(target):
        part = target[tile]
        part += source[tile]


def converted(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return `x.astype(dtype)`, computed in pieces."""
    if x.size <= PIECE:
        return x.astype(dtype)
    assign(result := np.empty_like(x, dtype), x)
    return result


def copied(x: np.ndarray) -> np.ndarray:
    """Return a row-major copy, made in pieces."""
    if x.size <= PIECE:
        return np.array(x, order="C")
    assign(result := np.empty(x.shape, x.dtype), x)
    return result


def reshaped(x: np.ndarray, shape: Shape) -> np.ndarray:
    """Return `x.reshape(shape)`. If that needs a copy, the copy is made in pieces."""
    if x.size <= PIECE:
        return x.reshape(shape)
    try:
        return x.reshape(shape, copy=False)
    except ValueError:
        return copied(x).reshape(shape)
