"""Scaled dot-product attention, which the server computes without holding all the scores."""

import functools
import math
from typing import Any

import torch

from outboard.torch._lazy import record
from outboard.torch._ops.lowering import (
    Tensor,
    aten,
    node,
    performs,
    refuse_unless,
    tensor,
    unsupported,
)
from outboard.torch._ops.whole import composes, whole
from outboard.torch._tensors import access, generator

_expect = functools.partial(refuse_unless, name="scaled_dot_product_attention")


@composes(aten.scaled_dot_product_attention.default)
def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    rate: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    draw = None
    if rate:  # Backward must drop the same weights, so the draw is an argument that it keeps.
        with record.lock:
            draw = access.as_tensor(generator.next_draw(), torch.uint64, (4,))
    return scaled_dot_product_attention(q, k, v, mask, draw, rate, is_causal, scale, enable_gqa)[0]


@whole
def scaled_dot_product_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    draw: Tensor | None,
    rate: float,
    is_causal: bool,
    scale: float | None,
    shares_heads: bool,
) -> list[Tensor]:
    _check(q, k, v, mask, rate)
    rank = max(q.ndim, k.ndim, v.ndim)
    q, k, v = (_with_rank(x, max(rank, 4)) for x in (q, k, v))
    batch = torch.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
    heads = [x.shape[-3] for x in (q, k, v)]
    if not shares_heads:
        heads[:1] = torch.broadcast_shapes(*zip(heads))
    divide = all(n and heads[0] % n == 0 for n in heads[1:])
    _expect(divide, need=f"heads of key and value that divide the query's, but got {heads}")
    heads[1:] = [math.lcm(*heads[1:])] * 2
    shape = (*batch, heads[0], q.shape[-2], v.shape[-1])
    q, k, v = (_as_batch(_with_heads(x, n), batch) for x, n in zip((q, k, v), heads, strict=True))
    if mask is not None:
        mask.expand(*shape[:-1], k.shape[2])  # This refuses a mask that does not fit the scores.
        mask = _as_batch(_with_rank(mask, len(shape)), batch) if rank > 4 else mask
    settings = {"is_causal": is_causal} | ({} if scale is None else {"scale": scale})
    if draw is None:
        y = node("onnx.Attention", q, k, v, mask, **settings)
    else:
        y = node("outboard.AttentionWithDropout", draw, rate, q, k, v, mask, **settings)
    return [tensor(y, q, shape=(*q.shape[:3], v.shape[3])).view(shape[-rank:])]


@performs(aten._nested_tensor_from_mask_left_aligned.default)
def can_nest(x: Tensor, mask: Tensor) -> bool:
    """`nn.TransformerEncoder` asks this before it makes a nested tensor, which the device lacks."""
    return False


@performs(aten._nested_tensor_from_tensor_list, aten._nested_view_from_buffer)
@performs(aten._nested_tensor_from_mask, aten._nested_view_from_jagged)
def nest(*_: Any, **__: Any) -> Tensor:
    raise unsupported("torch.nested")


def _check(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, rate: float) -> None:
    dtypes, shapes = [x.dtype for x in (q, k, v)], [list(x.shape) for x in (q, k, v)]
    is_one_float = q.is_floating_point() and len(set(dtypes)) == 1
    _expect(is_one_float, need=f"query, key and value of the same floating dtype, but got {dtypes}")
    fit = min(map(len, shapes)) >= 2 and (v.shape[-2], q.shape[-1]) == k.shape[-2:]
    _expect(fit, need=f"the shapes (..., L, E), (..., S, E) and (..., S, Ev), but got {shapes}")
    is_mask = mask is None or mask.dtype in (torch.bool, torch.float32, q.dtype)
    _expect(is_mask, need="an attn_mask of bool, float32 or the query's dtype")
    _expect(0 <= rate <= 1, need=f"a dropout probability between 0 and 1, but got {rate}")


def _with_rank(x: Tensor, rank: int) -> Tensor:
    return x.view((1,) * (rank - x.ndim) + x.shape)


def _with_heads(x: Tensor, count: int) -> Tensor:
    return x if x.shape[-3] == count else x.repeat_interleave(count // x.shape[-3], -3)


def _as_batch(x: Tensor, batch: torch.Size) -> Tensor:
    """Broadcast the axes before the last three to `batch`, and make them one."""
    return x.expand(*batch, *x.shape[-3:]).flatten(0, -4)
