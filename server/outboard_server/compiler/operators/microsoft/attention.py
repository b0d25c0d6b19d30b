"""Attention with a key for each head, and ONNX Runtime's many forms of mask."""

from collections.abc import Sequence
from typing import Literal, TypedDict, Unpack

from outboard_kernels.dtypes import INT64, INTEGERS
from outboard_protocol.errors import InvalidArgumentError, ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths import arranging
from outboard_server.compiler.maths.attention import Attention, attention, join_heads, split_heads
from outboard_server.compiler.operators.arguments import refuse_inputs, require_rank, scalar
from outboard_server.compiler.operators.microsoft.activations import biased
from outboard_server.compiler.operators.microsoft.quantized_products import mat_mul_integer_to_float
from outboard_server.compiler.operators.registry import Ints, operator
from outboard_server.compiler.primitives import Value
from outboard_server.compiler.scope import Scope


class _Scoring(TypedDict, total=False):
    mask_filter_value: float  # This is added to the scores that the mask hides.
    scale: float
    unidirectional: bool


@operator("microsoft", "Attention")
def projected_attention(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    mask_index: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_sequence_length: Value | None = None,
    *,
    num_heads: int,
    do_rotary: Literal[0] = 0,
    past_present_share_buffer: bool = False,
    qkv_hidden_sizes: Ints = (),
    rotary_embedding_dim: int = 0,  # This concerns only do_rotary.
    output_count: int,
    **scoring: Unpack[_Scoring],
) -> list[Value]:
    """Self-attention of `x @ weight + bias`. Also returns the keys and values so far, stacked."""
    if past_present_share_buffer and past_sequence_length is None:
        raise InvalidArgumentError("past_present_share_buffer needs past_sequence_length")
    if len(qkv_hidden_sizes) not in (0, 3):
        raise InvalidArgumentError(f"qkv_hidden_sizes must be 3 sizes, not {len(qkv_hidden_sizes)}")
    require_rank(weight, 2)
    qkv, sizes = biased(x @ weight, bias), qkv_hidden_sizes
    parts = p.split(qkv, sizes, -1) if sizes else arranging.split_evenly(qkv, 3, -1)
    filled = past_sequence_length if past_present_share_buffer else None
    return _self_attention(
        parts, num_heads, mask_index, attention_bias, past, filled, output_count, scoring
    )


@operator("microsoft", "QAttention")
def q_attention(
    x: Value,
    weight: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask_index: Value | None = None,
    x_zero_point: Value | None = None,
    weight_zero_point: Value | None = None,
    past: Value | None = None,
    *,
    num_heads: int,
    do_rotary: Literal[0] = 0,
    past_present_share_buffer: Literal[0] = 0,
    straight_through: bool = False,
    output_count: int,
    scope: Scope,
    **scoring: Unpack[_Scoring],
) -> list[Value]:
    """Attention, where `x` and the weight are quantized."""
    qkv = mat_mul_integer_to_float(
        x,
        weight,
        x_scale,
        weight_scale,
        x_zero_point,
        weight_zero_point,
        bias,
        straight_through=straight_through,
        scope=scope,
    )
    parts = arranging.split_evenly(qkv, 3, -1)
    return _self_attention(parts, num_heads, mask_index, None, past, None, output_count, scoring)


@operator("microsoft", "MultiHeadAttention")
def multi_head_attention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    key_padding_mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_sequence_length: Value | None = None,
    cache_indirection: Value | None = None,
    *,
    num_heads: int,
    output_count: int,
    **scoring: Unpack[_Scoring],
) -> list[Value]:
    """Attention of projected inputs. Also returns the keys and values so far, and the scores.

    With `past_sequence_length`, the past is a buffer of which that much is filled.
    """
    refuse_inputs(cache_indirection=cache_indirection)
    if (past_key is None) != (past_value is None):
        raise InvalidArgumentError("past_key and past_value must come together")
    q, k, v = _by_head(query, key, value, bias, num_heads)
    k, earlier = _appended(past_key, k, past_sequence_length)
    v, _ = _appended(past_value, v, past_sequence_length)
    found = _describe(q, k, v, key_padding_mask, attention_bias, earlier, scoring)
    scores = [found.masked_scores().astype(q.dtype)] if output_count > 3 else []
    return [join_heads(found.output()), k, v, *scores]


def _by_head(
    query: Value, key: Value | None, value: Value | None, bias: Value | None, heads: int
) -> list[Value]:
    """Return the queries, keys and values with their biases, however they were packed."""
    if key is not None and value is not None:
        parts = [query, key, value]
    elif value is None:
        packed, count = (query, 3) if key is None else (key, 2)
        if packed.ndim != 5 or packed.shape[2:4] != (heads, count):
            raise ShapeError(f"needs (batch, length, {heads}, {count}, width), and got {packed}")
        batch, length, _, _, width = packed.shape
        pieces = arranging.split_evenly(packed, count, 3)
        parts = [query, *(piece.reshape(batch, length, heads * width) for piece in pieces)][-3:]
    else:
        raise InvalidArgumentError("a value needs a key")
    require_rank(parts[0], 3)
    if bias is not None:
        size = parts[0].shape[2]
        biases = p.split(bias, [size, size, bias.size - 2 * size], 0)
        # Keys and values that come by head are from an earlier call, and have their biases.
        parts = [x if x.ndim == 4 else biased(x, b) for x, b in zip(parts, biases, strict=True)]
    return [x if x.ndim == 4 else split_heads(x, heads) for x in parts]


def _self_attention(
    parts: Sequence[Value],
    heads: int,
    mask: Value | None,
    bias: Value | None,
    past: Value | None,
    filled: Value | None,
    output_count: int,
    scoring: _Scoring,
) -> list[Value]:
    """Attend with a past that holds the keys and the values as its two halves."""
    q, k, v = (split_heads(part, heads) for part in parts)
    if past is None and output_count == 1:  # Only then may the values have a width of their own.
        return [join_heads(_describe(q, k, v, mask, bias, 0, scoring).output())]
    present, earlier = _appended(past, p.stack([k, v]), filled)
    k, v = (p.squeeze(half, 0) for half in p.split(present, [1, 1], 0))
    return [join_heads(_describe(q, k, v, mask, bias, earlier, scoring).output()), present]


def _appended(past: Value | None, new: Value, filled: Value | None) -> tuple[Value, Value | int]:
    """Return a cache with new entries after its earlier ones, and how many of those it had."""
    if past is None:
        return new, 0
    if past.ndim != new.ndim or (past.shape[:-2], past.shape[-1]) != (
        new.shape[:-2],
        new.shape[-1],
    ):
        raise ShapeError(f"the past {past} and the new {new} may differ only in length")
    if filled is None:
        return p.concatenate([past, new], -2), past.shape[-2]
    filled = scalar(filled, "past_sequence_length")
    return p.dynamic_update_slice(past, new, filled, -2), filled.astype(INT64)


def _describe(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    bias: Value | None,
    earlier: Value | int,
    scoring: _Scoring,
) -> Attention:
    """Describe attention for queries that follow `earlier` keys. That is a value for a buffer."""
    require_rank(k, 4)
    batch, _, length, _ = q.shape
    is_buffer, keys = isinstance(earlier, Value), k.shape[2]
    if mask is not None:
        visible = _visible(mask, batch, length, keys, earlier)
        mask = p.where(visible, 0, p.strong(scoring.get("mask_filter_value", -10000.0)))
    if is_buffer:
        mask, bias = (None if x is None else covering(x, keys) for x in (mask, bias))
    return attention(
        q,
        k,
        v,
        mask,
        bias,
        scale=scoring.get("scale") or None,
        after=0 if scoring.get("unidirectional") and length > 1 else None,
        offset=earlier,
        lengths=earlier + length if isinstance(earlier, Value) else None,
    )


def covering(bias: Value, keys: int) -> Value:
    """Extend a bias that ends with the last key in use to the end of the keys' buffer."""
    require_rank(bias, 4)
    return p.pad(bias, [(0, keys - bias.shape[3])])


def _visible(mask: Value, batch: int, length: int, keys: int, earlier: Value | int) -> Value:
    """Return which keys a mask of any form shows, as (batch, 1, queries or 1, keys)."""
    p.require_dtype(mask, INTEGERS, "integers for the mask")
    require_rank(mask, 1, 2, 3, 4)
    if mask.ndim == 4:  # This is a square for the longest sequence.
        rows = p.dynamic_slice(mask, p.as_value(earlier), length, 2)
        return p.slice_along(rows, 3, 0, keys) > 0
    if mask.ndim > 1:
        return p.expand_dims(mask, range(1, 5 - mask.ndim)) > 0
    # The ends come first. The starts may follow, or offsets that serve only a GPU's kernels.
    if mask.size not in (batch, 2 * batch, 3 * batch + 2):
        raise ShapeError(f"{mask} is not the ends, or the ends and starts, of {batch} sequences")
    key, bounds = p.iota(keys), mask.reshape(mask.size, 1, 1, 1)
    visible = key < p.slice_along(bounds, 0, 0, batch)
    if mask.size == 2 * batch:
        visible &= key >= p.slice_along(bounds, 0, batch, None)
    return visible
