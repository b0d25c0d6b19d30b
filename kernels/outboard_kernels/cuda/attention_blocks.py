"""Attention and its gradient as products and fused kernels, for one block of queries at a time.

A block has all the keys that its queries can see, so the gradient simply repeats the softmax. The
products take 16-bit operands as they are, and the scores have at least 32 bits.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from outboard_kernels.attention import DROPOUT_BITS, Operands, Scoring
from outboard_kernels.cuda import fixed
from outboard_kernels.cuda.builder import Builder
from outboard_kernels.cuda.expressions import Apply, Expr, rearranged, reshaped
from outboard_kernels.cuda.views import View
from outboard_kernels.dtypes import BOOL, INT64, UINT64, computed_in
from outboard_kernels.program import Shape, Spec

# A block has as many queries as give this many scores, but within these bounds.
_SCORES, _FEWEST_QUERIES, _MOST_QUERIES = 1 << 25, 128, 512
_COMPARISONS = frozenset({"less", "less_equal"})
_STEPS = (1, 1, 1, 1)


def forward(
    builder: Builder, x: Operands[Expr], scoring: Scoring, results: Sequence[Spec]
) -> list[Expr]:
    outs, log_sums = [], []
    for block in _blocks(builder, x, scoring):
        weights, log_sum = block.softmax(block.scores())
        outs.append(block.weighted_values(block.dropped(weights, block.kept())))
        log_sums.append(log_sum)
    return [_joined(builder, results[0], outs), _joined(builder, results[1], log_sums)]


def gradient(
    builder: Builder, g: Expr, x: Operands[Expr], scoring: Scoring, results: Sequence[Spec]
) -> list[Expr]:
    dq, sums = [], [_Sum(builder, spec) for spec in results[1:]]
    dk, dv, *dbias = sums
    if x.lengths:
        x = x._replace(k=_cleared(builder, x.k, x.lengths), v=_cleared(builder, x.v, x.lengths))
    for block in _blocks(builder, x, scoring):
        apply, scores, kept = block.apply, block.scores(), block.kept()
        kept = kept and builder.computed(kept)
        weights, _ = block.softmax(scores)
        rows = block.by_group(block.rows_of(g))
        slopes = block.dropped(block.product(rows, _swapped(block.v), scores.dtype), kept)
        mean = block.reduced("add", apply("multiply", weights, slopes), (3,))
        if x.log_sum_seed:
            mean = apply("subtract", mean, block.rows_of(x.log_sum_seed))
        slopes = apply("multiply", weights, apply("subtract", slopes, mean))
        for total in dbias:
            axes = tuple(axis for axis in range(4) if total.spec.shape[axis] == 1)
            total.add(block.reduced("add", slopes, axes), block.starts)
        if scoring.softcap:
            tanh = apply("divide", scores, scoring.softcap)
            cap_slopes = apply("negative", apply("subtract", apply("multiply", tanh, tanh), 1))
            slopes = apply("multiply", slopes, cap_slopes)
        slopes = apply("multiply", block.masked(slopes, 0), scoring.scale)
        slopes, weights = (block.by_group(y) for y in (slopes, block.dropped(weights, kept)))
        dq.append(block.product(slopes, block.k, x.q.dtype))
        dk.add(block.sum_over_queries(slopes, block.q), block.key_starts)
        dv.add(block.sum_over_queries(weights, rows), block.key_starts)
    return [_joined(builder, results[0], dq), *(total.result() for total in sums)]


def _cleared(builder: Builder, x: Expr, lengths: Expr) -> Expr:
    """Return keys or values with zeros past the lengths, where a cache may hold anything."""
    keys = View.counting(Spec(INT64, (x.shape[2], 1)))
    counts = _apply(builder, "less", keys, _reshaped(lengths, (*lengths.shape, 1, 1, 1)))
    return _apply(builder, "where", counts, x, 0)


def _blocks(builder: Builder, x: Operands[Expr], scoring: Scoring) -> Iterator["_Block"]:
    (batch, heads, queries, _), keys = x.q.shape, x.k.shape[2]
    step = _MOST_QUERIES
    while step > _FEWEST_QUERIES and step * batch * heads * keys > _SCORES:
        step //= 2
    # Whatever cuBLAS cannot read as it lies is copied here, rather than for each block.
    x = x._replace(k=builder.as_matrices(x.k)[0], v=builder.as_matrices(x.v)[0])
    for start in itertools.takewhile(lambda start: start < queries, itertools.count(0, step)):
        rows = slice(start, min(start + step, queries))
        seen = scoring.keys_in_band(rows, 0, keys) if x.offsets is None else slice(0, keys)
        yield _Block(builder, x, scoring, rows, seen)


class _Block:
    """Some queries and their keys. Its tensors have the axes (batch, heads, queries, any)."""

    def __init__(
        self, builder: Builder, x: Operands[Expr], scoring: Scoring, rows: slice, keys: slice
    ) -> None:
        self._builder, self._x, self._scoring = builder, x, scoring
        self.apply = functools.partial(_apply, builder)
        self.starts = (0, 0, rows.start, keys.start)  # of its scores among all
        self._shape = (*x.q.shape[:2], rows.stop - rows.start, keys.stop - keys.start)
        self.key_starts = (0, 0, keys.start, 0)
        self.q = self.by_group(self.rows_of(x.q))
        self.k, self.v = (
            _part(y, self.key_starts, (*y.shape[:2], self._shape[3], y.shape[3]))
            for y in (x.k, x.v)
        )

    def reduced(self, operation: str, x: Expr, axes: Shape) -> Expr:
        if not (axes := tuple(axis for axis in axes if x.shape[axis] > 1)):
            return x
        shape = tuple(1 if axis in axes else extent for axis, extent in enumerate(x.shape))
        return self._builder.reduce(Spec(x.dtype, shape), x, operation=operation, axes=axes)

    def rows_of(self, x: Expr) -> Expr:
        """Return the block's part of a tensor that has a row for each query."""
        return _part(x, (*self.starts[:3], 0), (*self._shape[:3], x.shape[3]))

    def by_group(self, x: Expr) -> View:
        """Return `x` as cuBLAS takes it, with the rows of each group's heads in one matrix."""
        (batch, groups), x = self._x.k.shape[:2], self._builder.cast(x, self._x.q.dtype)
        shape = (batch, groups, math.prod(x.shape[1:3]) // groups, x.shape[3])
        grouped = reshaped(x, shape) if isinstance(x, View) else None
        return self._builder.as_matrices(grouped or _reshaped(self._builder.dense(x), shape))[0]

    def product(self, a: Expr, b: Expr, dtype: np.dtype) -> Expr:
        """Multiply each head of `a` by its group's matrix in `b`."""
        a = self.by_group(a)
        product = self._builder.matmul(Spec(dtype, (*a.shape[:3], b.shape[3])), a, b)
        return _reshaped(product, (*self._shape[:3], b.shape[3]))

    def weighted_values(self, weights: Expr) -> Expr:
        """Multiply by the values. Decoding cannot afford to clear a cache, so it mends the sums."""
        builder, weights = self._builder, self.by_group(weights)
        out = builder.matmul(
            Spec(self.v.dtype, (*weights.shape[:3], self.v.shape[3])), weights, self.v
        )
        if lengths := self._x.lengths:
            operands = weights, builder.as_matrices(self.v)[0], builder.dense(lengths)
            builder.call(fixed.counted_keys(out, *operands, self.starts[3]), out)
        return _reshaped(out, (*self._shape[:3], self.v.shape[3]))

    def sum_over_queries(self, a: Expr, b: Expr) -> Expr:
        """Return `a.mT @ b` for two tensors by group. It is rounded unless it is one of several."""
        is_whole = self._shape[2] == self._x.q.shape[2]
        shape = (*a.shape[:2], a.shape[3], b.shape[3])
        spec = Spec(a.dtype if is_whole else computed_in(a.dtype), shape)
        return self._builder.matmul(spec, _swapped(a), b)

    def scores(self) -> Expr:
        """Return the scores, capped but not yet masked."""
        scale, softcap = self._scoring[:2]
        raw = self.product(self.q, _swapped(self.k), computed_in(self.q.dtype))
        if not softcap:
            return self.apply("multiply", raw, scale)
        tanh = self.apply("tanh", self.apply("multiply", raw, scale / softcap))
        return self.apply("multiply", tanh, softcap)

    def masked(self, scores: Expr, fill: float) -> Expr:
        mask = self._x.mask
        return self.apply("where", self._part_of(mask), scores, fill) if mask else scores

    def softmax(self, scores: Expr) -> tuple[Expr, Expr]:
        """Return the weights, and the log-sum-exp of each query."""
        apply, scores = self.apply, self.masked(scores, self._scoring.fill)
        if bias := self._x.bias:
            scores = apply("add", scores, self._builder.cast(self._part_of(bias), scores.dtype))
        if bounds := self._bounds():
            is_seen = functools.reduce(functools.partial(apply, "bitwise_and"), bounds)
            scores = apply("where", is_seen, scores, -math.inf)
        peak = self.reduced("maximum", scores, (3,))
        powers = apply("exp", apply("subtract_peak", scores, peak))
        # The peak alone adds 1, so this changes only the total of a query that sees nothing.
        total = apply("maximum", self.reduced("add", powers, (3,)), 1)
        return apply("divide", powers, total), apply("add", peak, apply("log", total))

    def kept(self) -> Expr | None:
        """Return which weights dropout keeps, or None if there is no dropout."""
        x, apply = self._x, self.apply
        if x.draw is None or x.rate is None:
            return None
        spec = Spec(UINT64, (*x.q.shape[:3], x.k.shape[2]))
        words = self._part_of(self._builder.random_bits(spec, x.draw, count=spec.size))
        steps = apply("add", apply("right_shift", words, 64 - DROPOUT_BITS), 1)
        uniform = apply("multiply", self._builder.cast(steps, x.rate.dtype), 2.0**-DROPOUT_BITS)
        return apply("less", x.rate, uniform)

    def dropped(self, x: Expr, kept: Expr | None) -> Expr:
        return self.apply("where", kept, x, 0) if kept else x

    def _part_of(self, x: Expr) -> Expr:
        """Return the block's part of a tensor that broadcasts to all the scores."""
        everything = (*self._x.q.shape[:3], self._x.k.shape[2])
        repeated = rearranged(x, lambda view: view.broadcast(everything))
        return _part(repeated, self.starts, self._shape)

    def _bounds(self) -> list[Expr]:
        """Return the conditions on a key's position."""
        x, scoring, apply, bounds = self._x, self._scoring, self.apply, list[Expr]()
        query: Expr = self._part_of(View.counting(Spec(INT64, (x.q.shape[2], 1))))
        key = self._part_of(View.counting(Spec(INT64, x.k.shape[2:3])))
        if x.offsets:
            query = apply("add", query, _reshaped(x.offsets, (*x.offsets.shape, 1, 1, 1)))
        if x.lengths:
            bounds.append(apply("less", key, _reshaped(x.lengths, (*x.lengths.shape, 1, 1, 1))))
        if scoring.lowest is not None:
            bounds.append(apply("less_equal", scoring.lowest, apply("subtract", key, query)))
        if scoring.highest is not None:
            bounds.append(apply("less_equal", apply("subtract", key, query), scoring.highest))
        return bounds


class _Sum:
    """A gradient to which each block adds a part."""

    def __init__(self, builder: Builder, spec: Spec) -> None:
        self.spec = spec
        self._builder = builder
        self._total: View | None = None

    def add(self, part: Expr, starts: Shape) -> None:
        """Add a part. Its start is ignored on an axis along which the sum is broadcast."""
        builder, spec = self._builder, Spec(part.dtype, self.spec.shape)
        if self._total is None and part.spec == spec:
            self._total = builder.dense(part)
            return
        if self._total is None:
            zeros = View.scalar(spec, bytes(spec.dtype.itemsize))
            self._total = builder.write(zeros, builder.scratch(spec))
        starts = tuple(start * (n > 1) for start, n in zip(starts, spec.shape, strict=True))
        place = self._total.slice(starts, _STEPS, part.shape)
        builder.call(fixed.add_to(place, builder.dense(part)), place)

    def result(self) -> Expr:
        assert self._total
        return self._builder.cast(self._total, self.spec.dtype)


def _apply(builder: Builder, primitive: str, *operands: Expr | float) -> Apply:
    """Apply a primitive with broadcasting. A number takes the dtype of the last tensor."""
    tensors = [x for x in operands if isinstance(x, Apply | View)]
    shape, like = _broadcast_shape(tensors), tensors[-1].dtype
    inputs = tuple(
        rearranged(_as_expr(x, like), lambda view: view.broadcast(shape)) for x in operands
    )
    return Apply(primitive, inputs, BOOL if primitive in _COMPARISONS else like, builder.position)


def _joined(builder: Builder, spec: Spec, parts: Sequence[Expr]) -> Expr:
    return parts[0] if len(parts) == 1 else builder.concatenate(spec, *parts, axis=2)


def _part(x: Expr, starts: Shape, shape: Shape) -> Expr:
    return x if shape == x.shape else rearranged(x, lambda view: view.slice(starts, _STEPS, shape))


def _broadcast_shape(tensors: Sequence[Expr]) -> Shape:
    """Do as `np.broadcast_shapes` does, which would pin the lengths."""
    axes = itertools.zip_longest(*(x.shape[::-1] for x in tensors), fillvalue=1)
    return tuple(next((n for n in extents if n != 1), 1) for extents in axes)[::-1]


def _swapped(x: Expr) -> Expr:
    return rearranged(x, lambda view: view.transpose((0, 1, 3, 2)))


def _reshaped(x: Expr, shape: Shape) -> Expr:
    result = reshaped(x, shape)
    assert result
    return result


@np.errstate(over="ignore")
def _as_expr(x: Expr | float, dtype: np.dtype) -> Expr:
    if isinstance(x, Apply | View):
        return x
    return View.scalar(Spec(dtype, ()), np.array(x, dtype).tobytes())
