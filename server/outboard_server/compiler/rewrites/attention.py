"""Recognises attention that a graph spells out as two products with a softmax between them.

A tensor is seen here as a stack of matrices, so a reshape of its leading axes changes nothing.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from outboard_kernels.attention import Operands, Scoring
from outboard_kernels.dtypes import FLOAT32, HALVES
from outboard_kernels.program import Shape
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths import activations, distributions
from outboard_server.compiler.primitives import Value
from outboard_server.compiler.rewrites.registry import rule

_MAX_STEPS = 8  # that a search follows
_STEPS = frozenset({"add", "where", "tanh", "multiply", "divide"})  # from a product to the logits
_NARROW = HALVES | {FLOAT32}  # Attention's own precision covers any casts among these.


class _Scores(NamedTuple):
    """What has been found to come of `q @ k_transposed`."""

    q: Value
    k_transposed: Value
    scoring: Scoring
    mask: Value | None = None
    bias: Value | None = None
    shape: Shape | None = None  # that the mask and the bias broadcast to


class _Dropout(NamedTuple):
    draw: Value
    rate: Value
    gain: Value


class _Stack(NamedTuple):
    """Matrices, each of which is to be scaled and repeated."""

    matrices: Value
    scale: float
    repeats: int

    def as_heads(self, batch: int, heads: int, shared: int) -> Value:
        """Return (batch, heads / shared, rows, columns), with the repeats that are not `shared`."""
        matrix = self.matrices.shape[-2:]
        x = self.matrices
        if shared != self.repeats:
            count = math.prod(x.shape[:-2])
            x = p.broadcast_to(x.reshape(count, 1, *matrix), (count, self.repeats, *matrix))
        return x.reshape(batch, heads // shared, *matrix)


def as_attention(
    product: Value, is_kept: Callable[[Value], bool] = lambda _: False
) -> Value | None:
    """Return the product as attention, if it is that without leaving out a value that is kept."""
    return _Matcher(is_kept).attention(product)


rule("matmul")(as_attention)  # Gradients call it too, since they are taken before any rewrite.


class _Matcher:
    def __init__(self, is_kept: Callable[[Value], bool]) -> None:
        self._is_kept = is_kept

    def attention(self, product: Value) -> Value | None:
        weights, values = product.operands
        weights, dropout = self._before_dropout(weights)
        weights, hides_nan = self._before_hiding_nan(weights)
        logits = self._logits(weights)
        if logits is None or not (scores := self._scores(logits, _MAX_STEPS)):
            return None
        operands, scoring = self._as_heads(scores, values)
        if dropout:
            operands = operands._replace(draw=dropout.draw, rate=dropout.rate)
        out, log_sums = p.attention(operands, scoring)
        if hides_nan:  # One NaN among a query's scores makes all of its weights NaN.
            out = p.where(p.equal(log_sums, log_sums), out, 0)
        if dropout:
            out = p.widened(out) * dropout.gain
        return out.astype(product.dtype).reshape(*product.shape)

    def _before_dropout(self, x: Value) -> tuple[Value, _Dropout | None]:
        if zeroed := self._zeroed(x, "less", branch=1):
            is_kept, scaled = zeroed
            if self._is_open(scaled, "multiply"):
                (rate, uniform), (weights, gain) = is_kept.operands, scaled.operands
                is_plain = rate.size == gain.size == 1 and weights.shape == uniform.shape
                if is_plain and (draw := _draw_of(uniform)) is not None:
                    return weights, _Dropout(draw, rate.reshape(), gain.reshape())
        return x, None

    def _before_hiding_nan(self, x: Value) -> tuple[Value, bool]:
        """Look behind `where(isnan(x), 0, x)`, which exporters add for queries that see nothing."""
        if zeroed := self._zeroed(x, "not_equal", branch=2):
            is_nan, weights = zeroed
            if set(map(self._behind, is_nan.operands)) == {self._behind(weights)}:
                return weights, True
        return x, False

    def _zeroed(self, x: Value, comparison: str, branch: int) -> tuple[Value, Value] | None:
        """Return the comparison and the operand at `branch`, if `x` chooses that or else 0."""
        if not self._is_open(x := self._behind(x), "where"):
            return None
        condition, tensor, zero = (x.operands[index] for index in (0, branch, 3 - branch))
        fits = condition.shape == tensor.shape == x.shape and self._number(zero) == 0
        return (condition, tensor) if fits and self._is_open(condition, comparison) else None

    def _logits(self, x: Value) -> Value | None:
        """Return what `x` is the softmax of, over the last axis."""
        logits = weights = self._behind(x)
        for primitive in ("divide", "exp", "subtract_peak"):
            if not self._is_open(logits, primitive):
                return None
            logits = logits.operands[0]
        return logits if _is_same(weights, activations.softmax(logits, -1)) else None

    def _as_heads(self, scores: _Scores, values: Value) -> tuple[Operands[Value], Scoring]:
        lead = (scores.shape or scores.q.shape)[:-2]
        batch, heads = math.prod(lead[:-1]), math.prod(lead[-1:])
        q, k = self._stack(scores.q), self._stack(scores.k_transposed, is_transposed=True)
        v = self._stack(values, may_scale=False)
        shared = k.repeats if k.repeats == v.repeats and heads % k.repeats == 0 else 1
        tensors = p.promote(
            q.as_heads(batch, heads, 1), *(x.as_heads(batch, heads, shared) for x in (k, v))
        )
        masks = (None if x is None else _by_example(x, lead) for x in (scores.mask, scores.bias))
        scoring = scores.scoring._replace(scale=scores.scoring.scale * q.scale * k.scale)
        return Operands(*tensors, *masks), scoring

    def _stack(self, x: Value, is_transposed: bool = False, may_scale: bool = True) -> _Stack:
        """Undo the transposing and scaling of matrices, and their repeats for grouped heads."""
        scale, repeats = 1.0, 1
        while self._is_open(x):
            rank, operand = x.ndim, x.operands[0]
            if _changes_no_matrix(x):
                pass
            elif x.primitive == "transpose" and x.params["axes"] == _swapped_axes(rank):
                is_transposed = not is_transposed
            elif x.primitive == "broadcast" and operand.shape == (*x.shape[:-3], 1, *x.shape[-2:]):
                repeats *= x.shape[-3]
            elif may_scale and (scaled := self._scaled(x)):
                operand, scale = scaled[0], scale * scaled[1]
            else:
                break
            x = operand
        return _Stack(x.transpose(*_swapped_axes(x.ndim)) if is_transposed else x, scale, repeats)

    def _scores(self, x: Value, steps: int) -> _Scores | None:
        x = self._behind(x)
        if not steps or not self._is_open(x):
            return None
        if x.primitive == "matmul":
            return _Scores(x.operands[0], x.operands[1], Scoring(1.0))
        for index, operand in enumerate(x.operands):
            is_followed = x.primitive in _STEPS and operand.spec == x.spec
            found = self._scores(operand, steps - 1) if is_followed else None
            if found and found.shape in (None, x.shape) and (then := self._step(found, x, index)):
                return then
        return None

    def _step(self, scores: _Scores, x: Value, index: int) -> _Scores | None:
        """Return the scores after `x` has taken them as the operand at `index`."""
        scoring, mask, bias = scores.scoring, scores.mask, scores.bias
        if x.primitive == "add":
            other = x.operands[1 - index]
            return scores._replace(bias=other if bias is None else bias + other, shape=x.shape)
        if x.primitive == "where":
            seen, fill = x.operands[0], self._number(x.operands[3 - index])
            if fill is None or (mask is not None and fill != scoring.fill):
                return None
            seen = seen if index == 1 else ~seen
            return scores._replace(
                scoring=scoring._replace(fill=fill),
                mask=seen if mask is None else mask & seen,
                bias=None if bias is None else p.where(seen, bias, 0),
                shape=x.shape,
            )
        if x.primitive == "tanh":
            is_raw = scores.shape is None and not scoring.softcap
            return scores._replace(scoring=scoring._replace(softcap=1.0)) if is_raw else None
        if not (scaled := self._scaled(x)):
            return None
        scale, softcap, fill = (number * scaled[1] for number in scoring[:3])
        bias = None if bias is None else bias * scaled[1]
        return scores._replace(scoring=Scoring(scale, softcap, fill), bias=bias)

    def _scaled(self, x: Value) -> tuple[Value, float] | None:
        """Return the tensor and the factor, if `x` is a tensor times a positive constant."""
        if x.primitive in ("multiply", "divide"):
            a, b = x.operands
            for tensor, other in [(a, b), (b, a)] if x.primitive == "multiply" else [(a, b)]:
                if tensor.shape == x.shape and 0 < (number := self._number(other) or 0) < math.inf:
                    return tensor, number if x.primitive == "multiply" else 1 / number
        return None

    def _number(self, x: Value) -> float | None:
        while x.primitive == "broadcast" and not self._is_kept(x):
            x = x.operands[0]
        return None if x.known is None or x.size != 1 or self._is_kept(x) else float(x.known.item())

    def _behind(self, x: Value) -> Value:
        """Look behind what changes the matrices by no more than rounding."""
        while self._is_open(x) and (
            _changes_no_matrix(x)
            or (x.primitive == "cast" and {x.dtype, x.operands[0].dtype} <= _NARROW)
        ):
            x = x.operands[0]
        return x

    def _is_open(self, x: Value, primitive: str | None = None) -> bool:
        """Return whether attention may stand in for `x`, which any `primitive` given must make."""
        is_computed = x.is_pending and bool(x.operands) and not self._is_kept(x)
        return is_computed and primitive in (None, x.primitive)


def _changes_no_matrix(x: Value) -> bool:
    return x.primitive in ("copy", "reshape") and x.operands[0].shape[-2:] == x.shape[-2:]


def _swapped_axes(rank: int) -> Shape:
    return (*range(rank - 2), rank - 1, rank - 2)


def _by_example(mask: Value, lead: Shape) -> Value:
    """Return a mask with four axes, for scores whose axes before the last three become one."""
    own = (1, 1, 1, *mask.shape)[-3:]
    if mask.size == math.prod(own):
        return mask.reshape(1, *own)
    return p.broadcast_to(mask, (*lead[:-1], *own)).reshape(math.prod(lead[:-1]), *own)


def _draw_of(uniform: Value) -> Value | None:
    """Return the draw, if a value is the uniform numbers that dropout makes of one."""
    x = uniform
    for _ in range(_MAX_STEPS):
        if x.primitive == "random_bits":
            (draw,) = x.operands
            return draw if _is_same(uniform, distributions.uniform(draw, uniform.shape)) else None
        x = x.operands[0] if x.operands else x
    return None


def _is_same(x: Value, model: Value) -> bool:
    """Return whether `x` is computed just as the model is, from the same values."""
    if x is model or x.spec != model.spec:
        return x is model
    if x.known is not None and model.known is not None:
        return np.array_equal(x.known, model.known)
    is_alike = x.is_pending and (x.primitive, x.params) == (model.primitive, model.params)
    return is_alike and bool(x.operands) and all(map(_is_same, x.operands, model.operands))
