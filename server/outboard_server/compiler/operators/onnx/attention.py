"""Scaled dot-product attention."""

import math
from typing import Literal

import numpy as np

from outboard_kernels.dtypes import BOOL, FLOAT64, FLOATS, INT64, INTEGERS
from outboard_protocol.errors import InvalidArgumentError, ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths import attention as maths
from outboard_server.compiler.operators.arguments import require_shape
from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.primitives import Value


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
    output_count: int,
) -> list[Value]:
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
    is_packed = q.ndim == 3
    q, k, v = _by_head(q, q_num_heads), _by_head(k, kv_num_heads), _by_head(v, kv_num_heads)
    offset: Value | int = 0
    if past_key is not None and past_value is not None:
        k, v = p.concatenate([past_key, k], 2), p.concatenate([past_value, v], 2)
        offset = past_key.shape[2]
    if (lengths := nonpad_kv_seqlen) is not None:
        p.require_dtype(lengths, INTEGERS, "integers for nonpad_kv_seqlen")
        require_shape(lengths, q.shape[:1], "nonpad_kv_seqlen")
        offset = lengths.astype(INT64) - q.shape[2]
    after = 0 if is_causal else right_window_size
    is_double = softmax_precision is not None and softmax_precision == FLOAT64
    use = maths.attention(
        q.astype(FLOAT64) if is_double else q,
        k,
        v,
        None if mask is None else _covering(mask, k.shape[2]),
        scale=scale,
        softcap=softcap,
        before=None if left_window_size < 0 else left_window_size,
        after=None if after < 0 else after,
        offset=offset,
        lengths=lengths,
    )
    stages = use.raw_scores, use.capped_scores, use.masked_scores, use.weights
    dtype = p.floating(q).dtype
    y = use.output().astype(dtype)
    scores = [stages[qk_matmul_output_mode]().astype(dtype)] if output_count > 3 else []
    return [maths.join_heads(y) if is_packed else y, k, v, *scores]


def _by_head(x: Value, heads: int | None) -> Value:
    """Return `x` in the shape (batch, heads, length, width)."""
    if x.ndim == 4 and heads in (None, x.shape[1]):
        return x
    if heads is None:
        raise ShapeError(f"needs (batch, heads, length, width), and got {x}")
    return maths.split_heads(x, heads)


def _covering(mask: Value, keys: int) -> Value:
    """Extend a mask that is too short, so that it hides the remaining keys."""
    p.require_dtype(mask, FLOATS | {BOOL}, "a mask of bools, or of floats to add")
    if not mask.ndim or not 1 != mask.shape[-1] < keys:
        return mask
    return p.pad(mask, [(0, keys - mask.shape[-1])], False if mask.dtype == BOOL else -math.inf)
