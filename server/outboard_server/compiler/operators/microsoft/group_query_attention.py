"""The attention of exported language models, which keeps a cache of keys and values."""

from typing import Literal

from outboard_kernels.dtypes import INT64, INTEGERS
from outboard_protocol.errors import InvalidArgumentError, ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths import scattering
from outboard_server.compiler.maths.attention import attention, join_heads, split_heads
from outboard_server.compiler.operators.arguments import (
    read_int,
    refuse_inputs,
    require_shape,
    scalar,
)
from outboard_server.compiler.operators.microsoft.attention import covering
from outboard_server.compiler.operators.microsoft.positions import rotated
from outboard_server.compiler.operators.onnx.normalization import rms_normalization
from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.primitives import Value
from outboard_server.compiler.scope import Scope


@operator("microsoft", "GroupQueryAttention")
def group_query_attention(
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    seqlens_k: Value,
    total_sequence_length: Value,
    cos_cache: Value | None = None,
    sin_cache: Value | None = None,
    position_ids: Value | None = None,
    attention_bias: Value | None = None,
    head_sink: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_norm_weight: Value | None = None,
    k_norm_weight: Value | None = None,
    query_seqlens: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: bool = True,
    do_rotary: bool = False,
    k_norm_epsilon: float | None = None,
    k_quant_type: Literal["NONE"] = "NONE",
    kv_cache_bit_width: Literal[0] = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float | None = None,
    qk_norm_epsilon: float = 1e-6,
    qk_output: Literal[0] = 0,
    rotary_interleaved: bool = False,
    scale: float = 0.0,
    sliding_window_cache: Literal[0] = 0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
    v_quant_type: Literal["NONE"] = "NONE",
    scope: Scope,
) -> list[Value]:
    """Causal attention whose heads share keys. Also returns the caches, with the new tokens.

    `seqlens_k` is the position of each sequence's last token. The caches grow to
    `total_sequence_length` if they are shorter, so that long ones serve as buffers of a fixed size.
    """
    refuse_inputs(k_scale=k_scale, v_scale=v_scale, query_seqlens=query_seqlens)
    if (past_key is None) != (past_value is None):
        raise InvalidArgumentError("past_key and past_value must come together")
    q, k, v = _by_head(query, key, value, num_heads, kv_num_heads)
    if q_norm_weight is not None:
        q = rms_normalization(q, q_norm_weight, epsilon=q_norm_epsilon or qk_norm_epsilon)
    if k_norm_weight is not None:
        k = rms_normalization(k, k_norm_weight, epsilon=k_norm_epsilon or qk_norm_epsilon)

    batch, _, length, _ = q.shape
    total = scalar(total_sequence_length, "total_sequence_length")
    capacity = length if past_key is None else _capacity(past_key, total, scope)
    if capacity < length:
        raise ShapeError(f"a total length of {capacity} has no room for the queries {query}")
    lengths = _lengths(seqlens_k, batch, capacity)
    # A sequence with fewer tokens than there are queries is a prompt, padded on the right.
    earlier = p.maximum(lengths - length, 0)
    times = p.expand_dims(earlier, 1) + p.iota(length)

    if do_rotary:
        if cos_cache is None or sin_cache is None:
            raise InvalidArgumentError("do_rotary needs cos_cache and sin_cache")
        positions = times if position_ids is None else _positions(position_ids, total, q)
        q, k = (rotated(x, positions, cos_cache, sin_cache, rotary_interleaved) for x in (q, k))
    if past_key is not None and past_value is not None:
        k, v = _written(past_key, k, times, capacity), _written(past_value, v, times, capacity)

    found = attention(
        q,
        k,
        v,
        bias=None if attention_bias is None else covering(attention_bias, capacity),
        scale=scale or None,
        softcap=softcap,
        before=local_window_size - 1 if local_window_size > 0 else None,
        after=0 if causal else None,
        offset=earlier,
        lengths=lengths,
    )
    if head_sink is None and smooth_softmax == 1:
        head_sink = p.full((num_heads,), 0, q.dtype)
    if head_sink is None:
        return [join_heads(found.output()), k, v]
    require_shape(head_sink, (num_heads,), "head_sink")
    return [join_heads(found.output_with_sinks(head_sink)), k, v]


def _by_head(
    query: Value, key: Value | None, value: Value | None, heads: int, kv_heads: int
) -> list[Value]:
    if key is None and value is None:  # The query holds all three.
        return p.split(split_heads(query, heads + 2 * kv_heads), [heads, kv_heads, kv_heads], 1)
    if key is None or value is None:
        raise InvalidArgumentError("key and value must come together")
    if not query.shape[:2] == key.shape[:2] == value.shape[:2]:
        raise ShapeError(f"{query}, {key} and {value} must agree in batch and length")
    return [split_heads(query, heads), split_heads(key, kv_heads), split_heads(value, kv_heads)]


def _capacity(past: Value, total: Value, scope: Scope) -> int:
    """Return the length of the present caches, which is the past's or the total if that is more."""
    if past.ndim != 4:
        raise ShapeError(f"the past must be (batch, heads, length, width), not {past}")
    room = past.shape[2]
    if total.known is not None or total.follows_extents:
        return max(room, read_int(total, "total_sequence_length"))
    # Data decides the shape here. Unlike the total, the growth is the same for token after token,
    # so reading only that lets one plan serve them all.
    if (question := (total.serial, room)) not in scope.answers:
        growth = p.maximum(total - room, 0)
        scope.answers[question] = read_int(growth, "total_sequence_length")
    return room + scope.answers[question]


def _lengths(seqlens_k: Value, batch: int, capacity: int) -> Value:
    """Return how many tokens each sequence has, with its new ones."""
    p.require_dtype(seqlens_k, INTEGERS, "integers for seqlens_k")
    if seqlens_k.size != batch:
        raise ShapeError(f"seqlens_k must have one element for each of {batch}, not {seqlens_k}")
    last = seqlens_k.astype(INT64).reshape(batch)
    return p.checked_indices(last, capacity, wrap=False, noun="seqlens_k") + 1


def _positions(given: Value, total: Value, q: Value) -> Value:
    """Return the positions to rotate by. Those of a first prompt count up from the first given."""
    batch, _, length, _ = q.shape
    require_shape(given, (batch, length), "position_ids")
    first = p.sliced(given, [slice(1), slice(1)])
    return p.where(p.equal(total, length), first + p.iota(length), given)


def _written(past: Value, new: Value, times: Value, capacity: int) -> Value:
    require_shape(past, (*new.shape[:2], *past.shape[2:3], new.shape[3]), "the past")
    grown = p.pad(past, [(0, capacity - past.shape[2]), (0, 0)])
    return scattering.write_sequences(grown, new, times, 2)
