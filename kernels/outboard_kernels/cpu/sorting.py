"""Stable sorting on NumPy. A lane (a 1-D slice) longer than a piece is merge-sorted in runs."""

from typing import NamedTuple

import numpy as np

from outboard_kernels.cpu import pieces
from outboard_kernels.dtypes import FLOAT32, INT64, computed_in

_COST = 4  # of sorting one element, relative to an ordinary one


class _Run(NamedTuple):
    keys: np.ndarray  # in ascending order
    positions: np.ndarray  # where each was in its lane


def argsort(x: np.ndarray, *, axis: int) -> np.ndarray:
    if x.size <= _run_length():
        return _order(x, axis)
    result = np.empty(x.shape, INT64)
    for tile in pieces.lanes(x, [axis], _COST):
        if x.shape[axis] <= _run_length():
            result[tile] = _order(x[tile], axis)
        else:
            pieces.assign(result[tile].squeeze(), _sorted(x[tile].squeeze(), 0).positions)
    return result


def scratch_bytes(size: int, length: int, dtype: np.dtype) -> int:
    """Return the memory for sorting lanes of this length, beside the operand and the result."""
    pair = computed_in(dtype).itemsize + INT64.itemsize
    if length <= _run_length():
        return pair * min(size, _run_length()) + pair * length
    return 2 * pair * length + 4 * pair * _run_length()


def _run_length() -> int:
    return pieces.PIECE // _COST


def _order(x: np.ndarray, axis: int = 0) -> np.ndarray:
    keys = x.astype(computed_in(x.dtype), copy=False)
    if keys.dtype != FLOAT32:
        return np.argsort(keys, axis, kind="stable").astype(INT64, copy=False)
    # NumPy's plain sort is vectorised, and many times faster. It is stable too once each key has
    # its position in its lower half.
    pairs = _as_ordered_integers(keys).astype(INT64, order="C")
    pairs <<= 32
    np.moveaxis(pairs, axis, -1)[...] |= np.arange(x.shape[axis])
    pairs.sort(axis)
    pairs &= 0xFFFF_FFFF
    return pairs


def _as_ordered_integers(keys: np.ndarray) -> np.ndarray:
    """Return integers that sort as the floats do, where the two zeros tie and NaN comes last."""
    integers = np.abs(keys).view(np.int32)
    integers *= np.where(keys < 0, np.int8(-1), np.int8(1))
    np.copyto(integers, np.iinfo(np.int32).max, where=np.isnan(keys))
    return integers


def _sorted(lane: np.ndarray, start: int) -> _Run:
    if len(lane) > _run_length():
        half = len(lane) // 2
        return _merged(_sorted(lane[:half], start), _sorted(lane[half:], start + half))
    pieces.yield_point()
    keys = lane.astype(computed_in(lane.dtype), copy=False)
    order = _order(keys)
    return _Run(keys[order], order + start)


def _merged(left: _Run, right: _Run) -> _Run:
    """Merge two runs piece by piece. The next n keys of a merge are among each run's next n.

    NumPy's stable sort takes linear time for two sorted runs, and puts the left one's ties first.
    """
    total = len(left.keys) + len(right.keys)
    merged = _Run(np.empty(total, left.keys.dtype), np.empty(total, INT64))
    taken_left = 0
    for (part,) in pieces.tiles((total,), _COST):
        count, taken_right = part.stop - part.start, part.start - taken_left
        from_left = slice(taken_left, taken_left + count)
        from_right = slice(taken_right, taken_right + count)
        keys = np.concatenate([left.keys[from_left], right.keys[from_right]])
        positions = np.concatenate([left.positions[from_left], right.positions[from_right]])
        order = np.argsort(keys, kind="stable")[:count]
        merged.keys[part], merged.positions[part] = keys[order], positions[order]
        taken_left += int(np.count_nonzero(order < len(left.keys[from_left])))
    return merged
