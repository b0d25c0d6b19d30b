"""Attention and its gradient, for one block of queries at a time.

A block has all the keys that its queries can see, so the gradient simply repeats the softmax. It
needs no log-sum-exp, in which a mask's huge numbers would have swallowed the sum.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from outboard_kernels.attention import DROPOUT_BITS, Operands, Scoring, named
from outboard_kernels.cpu import elementwise, movement, pieces
from outboard_kernels.cpu.products import largest_copy_size, matmul
from outboard_kernels.dtypes import computed_in
from outboard_kernels.program import Instruction, Shape, Spec

_ROWS = 192  # BLAS is near its peak with this many, and causality still hides most of what it can.
_CACHED_SCORES = 1 << 18  # A block takes further heads and examples while it stays within this.
_ARRAYS_PER_BLOCK = 6  # of the size of its scores, at one time


def forward(
    *arrays: np.ndarray, given: Sequence[str], scoring: Scoring, results: Sequence[Spec]
) -> list[np.ndarray]:
    out, log_sums = [np.empty(shape, dtype) for dtype, shape in results]
    for block in _blocks(named(given, arrays), scoring):
        weights, peak, total = block.exponentials(block.scores())
        if (kept := block.kept()) is not None:
            weights *= kept
        np.divide(block.product(weights, block.v), total, out[block.queries], casting="unsafe")
        np.add(peak, np.log(total), log_sums[block.queries])
    return [out, log_sums]


def gradient(
    _out: np.ndarray,
    _log_sums: np.ndarray,
    out_gradient: np.ndarray,
    *arrays: np.ndarray,
    given: Sequence[str],
    scoring: Scoring,
    results: Sequence[Spec],
) -> list[np.ndarray]:
    sums = [np.zeros(shape, computed_in(dtype)) for dtype, shape in results]
    dq, dk, dv, *dbias = sums
    for block in _blocks(x := named(given, arrays), scoring):
        scores = block.scores()
        cap_slopes = 1 - np.square(scores / scoring.softcap) if scoring.softcap else None
        weights, _, total = block.exponentials(scores)
        weights /= total
        kept, g = block.kept(), out_gradient[block.queries].astype(weights.dtype)
        dv[block.keys] += block.sum_over_queries(weights if kept is None else weights * kept, g)
        slopes = block.product(g, block.v.mT)
        if kept is not None:
            slopes *= kept
        mean = np.vecdot(weights, slopes)[..., None]
        slopes -= mean if x.log_sum_seed is None else mean - x.log_sum_seed[block.queries]
        slopes *= weights
        for part in map(block.part_of, dbias):
            part += slopes.sum(tuple(a for a in range(4) if part.shape[a] == 1), keepdims=True)
        if cap_slopes is not None:
            slopes *= cap_slopes
        block.apply_mask(slopes, 0)
        dq[block.queries] = block.product(slopes, block.k) * scoring.scale
        dk[block.keys] += block.sum_over_queries(slopes, block.scaled_q)
    return [
        y if y.dtype == dtype else pieces.converted(y, dtype)
        for y, (dtype, _) in zip(sums, results, strict=True)
    ]


def scratch_bytes(
    instruction: Instruction, operands: Sequence[Spec], suit_blas: Sequence[bool]
) -> int:
    given = instruction.param("given")
    q, k, v, *_ = x = named(given, operands[-len(given) :])
    wide, (examples, groups, rows) = computed_in(q.dtype), _block_shape(q.shape, k.shape)
    rows *= examples * groups * (q.shape[1] // k.shape[1])
    widths = q.shape[3] + v.shape[3]
    size = _ARRAYS_PER_BLOCK * rows * (k.shape[2] + widths)
    if not ((suits := named(given, suit_blas[-len(given) :])).k and suits.v):
        size += min(examples * groups * k.shape[2] * widths, largest_copy_size())
    size += 0 if wide == q.dtype else k.size + v.size
    if x.draw is not None:
        size += 2 * rows * k.shape[2]
    if instruction.primitive == "attention_gradient":
        size += examples * groups * k.shape[2] * widths
        size += 0 if wide == q.dtype else sum(result.size for result in instruction.results)
    return size * wide.itemsize


def _block_shape(q: Shape, k: Shape) -> Shape:
    """Return how many examples, groups and queries a block has."""
    (batch, heads, queries, _), (_, groups, keys, _) = q, k
    shared = heads // groups
    rows = max(1, min(queries, min(_ROWS, pieces.PIECE // keys) // shared))
    room = _CACHED_SCORES // (rows * shared * keys)
    return max(1, min(batch, room // groups)), max(1, min(groups, room)), rows


def _blocks(x: Operands[np.ndarray], scoring: Scoring) -> Iterator["_Block"]:
    shape, (examples, *rest) = (*x.k.shape[:2], x.q.shape[2]), _block_shape(x.q.shape, x.k.shape)
    if x.offsets is not None or x.lengths is not None:
        examples = 1  # Each example's keys are then a plain slice.
    if (wide := computed_in(x.q.dtype)) != x.q.dtype:
        used = slice(None if x.lengths is None else max(1, x.lengths.max()))
        k, v = (pieces.converted(array[:, :, used], wide) for array in (x.k, x.v))
    else:
        k, v = x.k, x.v
    for tile in pieces.blocks(shape, (examples, *rest)):
        yield _Block(x, k, v, scoring, *tile)


class _Block:
    """Some queries and their keys. Its arrays have the axes (examples, heads, queries, any)."""

    def __init__(
        self,
        x: Operands[np.ndarray],
        k: np.ndarray,
        v: np.ndarray,
        scoring: Scoring,
        examples: slice,
        groups: slice,
        rows: slice,
    ) -> None:
        self._x, self._scoring = x, scoring
        self._offset = 0 if x.offsets is None else x.offsets.item(examples.start)
        self._length = k.shape[2]
        if x.lengths is not None:
            self._length = min(self._length, x.lengths.item(examples.start))
        shared = x.q.shape[1] // k.shape[1]
        self.queries = examples, slice(groups.start * shared, groups.stop * shared), rows
        self.keys = examples, groups, scoring.keys_in_band(rows, self._offset, self._length)
        self.k, self.v = k[self.keys], v[self.keys]
        if self._length < 1:  # A block has one key even then, and a cache may hold NaN there.
            self.k, self.v = np.zeros_like(self.k), np.zeros_like(self.v)
        self.scaled_q = np.multiply(x.q[self.queries], scoring.scale, dtype=k.dtype, order="C")

    def product(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Multiply each head of `a` by its group's matrix in `b`."""
        return matmul(self._by_group(a), b).reshape(*a.shape[:3], -1)

    def sum_over_queries(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Return `a.mT @ b`, summed over the heads of each group."""
        return matmul(self._by_group(a).mT, self._by_group(b))

    def part_of(self, x: np.ndarray) -> np.ndarray:
        """Return the block's part of an array that broadcasts to all the scores."""
        parts = zip((*self.queries, self.keys[2]), x.shape, strict=True)
        return x[tuple([part if extent > 1 else slice(None) for part, extent in parts])]

    def scores(self) -> np.ndarray:
        """Return the scores, capped but not yet masked."""
        scores = self.product(self.scaled_q, self.k.mT)
        if softcap := self._scoring.softcap:
            scores /= softcap
            np.tanh(scores, scores)
            scores *= softcap
        return scores

    def apply_mask(self, scores: np.ndarray, fill: float) -> None:
        if self._x.mask is not None:
            np.copyto(scores, fill, where=~self.part_of(self._x.mask))

    def exponentials(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Turn the scores into a softmax's numerators. Also return its shifts and its divisors."""
        self.apply_mask(scores, self._scoring.fill)
        if self._x.bias is not None:
            np.add(scores, self.part_of(self._x.bias), scores, dtype=scores.dtype)
        self._hide_outside_band(scores)
        peak = np.maximum.reduce(scores, 3, keepdims=True, initial=-np.inf)
        np.exp(elementwise.subtract_peak(scores, peak, scores), scores)
        total = np.add.reduce(scores, 3, keepdims=True)
        # The peak alone adds 1, so this changes only the total of a query that sees nothing.
        return scores, peak, np.maximum(total, 1)

    def kept(self) -> np.ndarray | None:
        """Return which weights dropout keeps, or None if it keeps them all."""
        x, (examples, heads, rows) = self._x, self.queries
        if x.draw is None or x.rate is None or not x.rate:
            return None
        _, all_heads, queries, keys = *x.q.shape[:3], x.k.shape[2]
        first_rows = [
            (example * all_heads + head) * queries + rows.start
            for example in range(examples.start, examples.stop)
            for head in range(heads.start, heads.stop)
        ]
        count = (rows.stop - rows.start) * keys
        if count == queries * keys:  # Whole heads follow one another, so one run of words will do.
            first_rows, count = first_rows[:1], count * len(first_rows)
        highest_dropped = (math.floor(x.rate.item() * 2**DROPOUT_BITS) << 64 - DROPOUT_BITS) - 1
        runs = (movement.random_bits(x.draw, count=count, start=row * keys) for row in first_rows)
        kept = np.concatenate([words > highest_dropped for words in runs])
        return kept.reshape(*self.scaled_q.shape[:3], keys)[..., self.keys[2]]

    def _by_group(self, a: np.ndarray) -> np.ndarray:
        return a.reshape(*self.k.shape[:2], -1, a.shape[3])

    def _hide_outside_band(self, scores: np.ndarray) -> None:
        """Hide keys beyond the two diagonals. Each crosses only as many keys as there are rows."""
        lowest, highest = self._scoring.lowest, self._scoring.highest
        rows, keys = scores.shape[2:]
        own_key = self.queries[2].start + self._offset - self.keys[2].start  # of the first row
        if self._length < 1:
            scores[...] = -np.inf
        if highest is not None and (last := max(own_key + highest, -rows)) < keys - 1:
            start = max(last + 1, 0)
            is_hidden = ~np.tri(rows, keys - start, last - start, bool)
            np.copyto(scores[..., start:], -np.inf, where=is_hidden)
        if lowest is not None and (first := min(own_key + lowest, keys)) + rows > 1:
            stop = min(first + rows - 1, keys)
            np.copyto(scores[..., :stop], -np.inf, where=np.tri(rows, stop, first - 1, bool))
