"""Scaled dot-product attention."""

import functools
import math
from typing import Literal

import numpy as np

from outboard_kernels.dtypes import BOOL, FLOAT64, FLOATS, INT64, INTEGERS
from outboard_protocol.errors import InvalidArgumentError, ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths import activations, reductions
from outboard_server.compiler.operators.arguments import require_shape
from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.primitives import Operand, Value


@operator("onnx", "Attention")
def attention(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    nonpad_kv_seqlen: Value | None = None,
    *,
    is_causal: bool = False,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: np.dtype | None = None,
) -> tuple[Value, Value, Value, Value]:
    """`softmax(scale * q @ k.mT + mask) @ v`. A query that may see no key gives zeros.

    Also returns the keys and values after the past ones, and the scores: raw (mode 0), capped (1),
    masked (2) or normalised (3). The softmax has at least 32 bits, whatever precision is asked.
    """
    if min(left_window_size, right_window_size) < -1:
        raise InvalidArgumentError("a window's size must be -1, for no bound, or more")
    if (past_key is None) != (past_value is None):
        raise InvalidArgumentError("past_key and past_value must come together")
    if past_key is not None and nonpad_kv_seqlen is not None:
        raise InvalidArgumentError("nonpad_kv_seqlen cannot be combined with past_key")
    is_packed, dtype = q.ndim == 3, p.floating(q).dtype
    q, k, v = _by_head(q, q_num_heads), _by_head(k, kv_num_heads), _by_head(v, kv_num_heads)
    if past_key is not None and past_value is not None:
        k, v = p.concatenate([past_key, k], 2), p.concatenate([past_value, v], 2)
    _check_shapes(q, k, v)

    factor = 1 / math.sqrt(max(1, q.shape[3])) if scale is None else scale
    raw = _grouped_product(p.widened(q) * factor, p.widened(k).transpose(0, 1, 3, 2))
    capped = softcap * p.tanh(raw / softcap) if softcap > 0 else raw
    masked = capped if mask is None else _masked(capped, mask)
    earlier = 0 if past_key is None else past_key.shape[2]
    right = 0 if is_causal else right_window_size
    if bounds := _bounds(raw, earlier, nonpad_kv_seqlen, left_window_size, right):
        masked = p.where(functools.reduce(p.bitwise_and, bounds), masked, -math.inf)
    is_double = softmax_precision is not None and softmax_precision == FLOAT64
    logits = masked.astype(FLOAT64) if is_double else masked
    weights = activations.softmax(logits, -1).astype(raw.dtype)

    y = _grouped_product(weights, p.widened(v)).astype(dtype)
    if is_packed:
        batch, heads, length, width = y.shape
        y = y.transpose(0, 2, 1, 3).reshape(batch, length, heads * width)
    return y, k, v, (raw, capped, masked, weights)[qk_matmul_output_mode].astype(dtype)


def _by_head(x: Value, heads: int | None) -> Value:
    """Return `x` in the shape (batch, heads, length, width)."""
    if x.ndim == 4 and heads in (None, x.shape[1]):
        return x
    if heads is None:
        raise ShapeError(f"needs (batch, heads, length, width), and got {x}")
    if x.ndim != 3 or heads < 1 or x.shape[2] % heads:
        raise ShapeError(f"cannot divide {x} into {heads} heads")
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).transpose(0, 2, 1, 3)


def _check_shapes(q: Value, k: Value, v: Value) -> None:
    if k.shape[:3] != v.shape[:3]:
        raise ShapeError(f"the keys {k} and the values {v} may differ only in width")
    if k.shape[0] not in (1, q.shape[0]) or k.shape[3] != q.shape[3]:
        raise ShapeError(f"the queries {q} and the keys {k} must agree in batch and width")
    if k.shape[1] == 0 or q.shape[1] % k.shape[1]:
        raise ShapeError(f"the heads of the queries {q} cannot share those of the keys {k} evenly")


def _grouped_product(a: Value, b: Value) -> Value:
    """Return `a @ b`, where neighbouring heads of `a` share a head of `b` without copies of it."""
    batch, heads, length, width = a.shape
    groups = b.shape[1]
    product = a.reshape(batch, groups, heads // groups * length, width) @ b
    return product.reshape(batch, heads, length, b.shape[3])


def _masked(scores: Value, mask: Value) -> Value:
    p.require_dtype(mask, FLOATS | {BOOL}, "a mask of bools, or of floats to add")
    covering = mask
    if mask.ndim and 1 != mask.shape[-1] < scores.shape[3]:  # Keys beyond the mask are hidden.
        missing = scores.shape[3] - mask.shape[-1]
        covering = p.pad(mask, [(0, missing)], False if mask.dtype == BOOL else -math.inf)
    if p.broadcast_shapes(covering.shape, scores.shape) != scores.shape:
        raise ShapeError(f"cannot broadcast the mask {mask} to the scores {list(scores.shape)}")
    if mask.dtype == BOOL:
        return p.where(covering, scores, -math.inf)
    return scores + covering.astype(scores.dtype)


def _bounds(
    scores: Value, earlier: Operand, lengths: Value | None, left: int, right: int
) -> list[Value]:
    """Return the conditions on a key's position, for queries that follow `earlier` keys."""
    key, bounds = reductions.positions_along(scores, 3), []
    if lengths is not None:
        p.require_dtype(lengths, INTEGERS, "integers for nonpad_kv_seqlen")
        require_shape(lengths, scores.shape[:1], "nonpad_kv_seqlen")
        lengths = p.expand_dims(lengths.astype(INT64), (1, 2, 3))
        earlier = lengths - scores.shape[2]
        bounds.append(key < lengths)
    lead = key - (reductions.positions_along(scores, 2) + earlier)
    if left >= 0:
        bounds.append(lead >= -left)
    if right >= 0:
        bounds.append(lead <= right)
    return bounds
