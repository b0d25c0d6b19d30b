"""Scaled dot-product attention, which every attention operator calls."""

import functools
import math
from typing import NamedTuple

import numpy as np

from outboard_kernels.attention import Operands, Scoring
from outboard_kernels.dtypes import BOOL, FLOATS, INT64, INTEGERS
from outboard_protocol.errors import ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths import activations, distributions, reductions
from outboard_server.compiler.primitives import Operand, Value

_WIDEST_WINDOW = 1 << 48  # No tensor is this long, and positions with it added cannot overflow.


class Attention(NamedTuple):
    """One use of attention. `attention` makes it, and `output` gives its result."""

    operands: Operands[Value]
    scoring: Scoring
    dtype: np.dtype  # of the output

    def output(self) -> Value:
        """Return the weighted values, in memory that is linear in the length."""
        return self._results()[0].astype(self.dtype)

    def output_with_sinks(self, sinks: Value) -> Value:
        """Give each head one more score, from the vector `sinks`, whose value is zero."""
        out, log_sums = self._results()
        share = p.sigmoid(log_sums - p.expand_dims(sinks, (1, 2)).astype(log_sums.dtype))
        return (p.widened(out) * share).astype(self.dtype)

    def output_with_dropout(self, draw: Value, rate: Operand) -> Value:
        """Drop the very weights that `distributions.dropout` would, at a rate that is a scalar."""
        rate, gain = distributions.dropout_parameters(rate)
        operands = self.operands._replace(draw=draw, rate=p.widened(p.strong(rate)))
        out = p.widened(self._replace(operands=operands).output())
        return (out * gain.astype(out.dtype)).astype(self.dtype)

    def _results(self) -> list[Value]:
        """Return the weighted values and the log-sum-exp of the scores."""
        if all(x.size for x in self.operands.given.values()):
            return p.attention(self.operands, self.scoring)
        scores = self.masked_scores()
        return [self.weighted(self.weights()), reductions.logsumexp(scores, -1, keepdims=True)]

    # The remaining methods compose the same of other primitives, and hold all scores at once.

    def raw_scores(self) -> Value:
        q, k = p.widened(self.operands.q), p.widened(self.operands.k)
        return _grouped_product(q * self.scoring.scale, k.transpose(0, 1, 3, 2))

    def capped_scores(self) -> Value:
        raw, softcap = self.raw_scores(), self.scoring.softcap
        return softcap * p.tanh(raw / softcap) if softcap else raw

    def masked_scores(self) -> Value:
        x = self.operands._replace(k=self._cleared(self.operands.k))
        scores = self._replace(operands=x).capped_scores()
        if x.mask is not None:
            scores = p.where(x.mask, scores, self.scoring.fill)
        if x.bias is not None:
            scores += x.bias.astype(scores.dtype)
        if bounds := self._bounds(scores):
            scores = p.where(functools.reduce(p.bitwise_and, bounds), scores, -math.inf)
        return scores

    def weights(self) -> Value:
        return activations.softmax(self.masked_scores(), -1)

    def weighted(self, weights: Value) -> Value:
        x = self.operands
        if x.draw is not None and x.rate is not None:
            weights = p.where(distributions.uniform(x.draw, weights.shape) > x.rate, weights, 0)
        return _grouped_product(weights, p.widened(self._cleared(x.v))).astype(self.dtype)

    def _cleared(self, x: Value) -> Value:
        """Return keys or values with zeros past the lengths, where a cache may hold anything."""
        if (lengths := self.operands.lengths) is None:
            return x
        return p.where(reductions.positions_along(x, 2) < p.expand_dims(lengths, (1, 2, 3)), x, 0)

    def _bounds(self, scores: Value) -> list[Value]:
        """Return the conditions on a key's position."""
        x, scoring, bounds = self.operands, self.scoring, []
        query, key = (reductions.positions_along(scores, axis) for axis in (2, 3))
        if x.offsets is not None:
            query += p.expand_dims(x.offsets, (1, 2, 3))
        if x.lengths is not None:
            bounds.append(key < p.expand_dims(x.lengths, (1, 2, 3)))
        if scoring.lowest is not None:
            bounds.append(key - query >= scoring.lowest)
        if scoring.highest is not None:
            bounds.append(key - query <= scoring.highest)
        return bounds


def attention(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    bias: Value | None = None,
    *,
    scale: float | None = None,
    softcap: float = 0.0,
    before: int | None = None,
    after: int | None = None,
    offset: Value | int = 0,
    lengths: Value | None = None,
) -> Attention:
    """Describe `softmax(scale * q @ k.mT + bias) @ v`, whose `output()` has the dtype of `q`.

    The operands are (batch, heads, length, width), and neighbouring heads of `q` may share one of
    `k` and `v`. A query sees a key where a `mask` of bools is true; one of floats is a bias too.
    Query i has the position `i + offset`, and sees at most `before` keys before it and `after` keys
    after it, so `after=0` is causal. Only each example's first `lengths` keys count. An offset that
    is a value, and the lengths, are integers for each example or for all. A query that sees no key
    gives zeros.
    """
    _check_shapes(q, k, v)
    scores, dtype = (*q.shape[:3], k.shape[2]), p.floating(q).dtype
    q, k, v = p.promote(*map(p.floating, (q, k, v)))
    (_, (q, k)), (_, (v, _)) = p.multiplicands(q, k), p.multiplicands(v, v)
    k, v = (p.broadcast_to(x, (q.shape[0], *x.shape[1:])) for x in (k, v))
    bias = None if bias is None else _as_mask(bias, scores)
    mask = None if mask is None else _as_mask(mask, scores)
    if mask is not None and mask.dtype != BOOL:
        bias = mask if bias is None else p.widened(mask) + bias
        mask = None
    offsets = None
    if isinstance(offset, Value):
        offsets, offset = _per_example(offset, scores[0], "offset"), 0
    if lengths is not None:
        lengths = _per_example(lengths, scores[0], "length")
    lowest = None if before is None else offset - min(before, _WIDEST_WINDOW)
    highest = None if after is None else offset + min(after, _WIDEST_WINDOW)
    factor = 1 / math.sqrt(max(1, q.shape[3])) if scale is None else scale
    scoring = Scoring(factor, max(softcap, 0.0), lowest=lowest, highest=highest)
    return Attention(Operands(q, k, v, mask, bias, offsets, lengths), scoring, dtype)


def split_heads(x: Value, heads: int) -> Value:
    """Turn (batch, length, heads * width) into (batch, heads, length, width)."""
    if x.ndim != 3 or heads < 1 or x.shape[2] % heads:
        raise ShapeError(f"cannot divide {x} into {heads} heads")
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).transpose(0, 2, 1, 3)


def join_heads(x: Value) -> Value:
    batch, heads, length, width = x.shape
    return x.transpose(0, 2, 1, 3).reshape(batch, length, heads * width)


def _check_shapes(q: Value, k: Value, v: Value) -> None:
    for x in (q, k, v):
        if x.ndim != 4:
            raise ShapeError(f"needs (batch, heads, length, width), and got {x}")
    if k.shape[:3] != v.shape[:3]:
        raise ShapeError(f"the keys {k} and the values {v} may differ only in width")
    if k.shape[0] not in (1, q.shape[0]) or k.shape[3] != q.shape[3]:
        raise ShapeError(f"the queries {q} and the keys {k} must agree in batch and width")
    if k.shape[1] == 0 or q.shape[1] % k.shape[1]:
        raise ShapeError(f"the heads of the queries {q} cannot share those of the keys {k} evenly")


def _as_mask(mask: Value, scores: tuple[int, ...]) -> Value:
    p.require_dtype(mask, FLOATS | {BOOL}, "a mask of bools, or of floats to add")
    if p.broadcast_shapes(mask.shape, scores) != scores:
        raise ShapeError(f"cannot broadcast the mask {mask} to the scores {list(scores)}")
    return mask.reshape(*[1] * (4 - mask.ndim), *mask.shape)


def _per_example(x: Value, batch: int, name: str) -> Value:
    p.require_dtype(x, INTEGERS, f"an integer {name}")
    if x.size not in (1, batch):
        raise ShapeError(f"needs one {name} for each of {batch} examples, and got {x}")
    return p.broadcast_to(x.astype(INT64).reshape(x.size), (batch,))


def _grouped_product(a: Value, b: Value) -> Value:
    """Return `a @ b`, where neighbouring heads of `a` share a head of `b` without copies of it."""
    batch, heads, length, width = a.shape
    groups = b.shape[1]
    product = a.reshape(batch, groups, heads // groups * length, width) @ b
    return product.reshape(batch, heads, length, b.shape[3])
