"""Scaled dot-product attention, which the server computes without holding all the scores."""

import math

import torch

from outboard.torch._lazy import record
from outboard.torch._ops.lowering import Tensor, aten, node, performs, tensor
from outboard.torch._ops.whole import composes, whole
from outboard.torch._tensors import access, generator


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
    _check(q, k, v, mask, rate, is_causal)
    rank = max(q.ndim, k.ndim, v.ndim)
    q, k, v = (_with_rank(x, max(rank, 4)) for x in (q, k, v))
    batch = torch.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
    heads = [x.shape[-3] for x in (q, k, v)]
    if not shares_heads:
        heads[:1] = torch.broadcast_shapes(*zip(heads))
    if not all(n and heads[0] % n == 0 for n in heads[1:]):
        raise RuntimeError(f"the heads of key and value must divide the query's, but got {heads}")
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


def _check(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, rate: float, is_causal: bool
) -> None:
    if not (q.dtype == k.dtype == v.dtype and q.is_floating_point()):
        problem = f"the same floating dtype, but got {q.dtype}, {k.dtype} and {v.dtype}"
    elif min(q.ndim, k.ndim, v.ndim) < 2 or (q.shape[-1], v.shape[-2]) != (k.size(-1), k.size(-2)):
        shapes = ", ".join(str(list(x.shape)) for x in (q, k, v))
        problem = f"the shapes (..., L, E), (..., S, E) and (..., S, Ev), but got {shapes}"
    elif mask is not None and mask.dtype not in (torch.bool, torch.float32, q.dtype):
        problem = f"an attn_mask of bool, float32 or their own dtype, but got {mask.dtype}"
    elif mask is not None and is_causal:
        problem = "no attn_mask when is_causal=True"
    elif not 0 <= rate <= 1:
        problem = f"a dropout probability between 0 and 1, but got {rate}"
    else:
        return
    raise RuntimeError(f"attention expects query, key and value to have {problem}")


def _with_rank(x: Tensor, rank: int) -> Tensor:
    return x.view((1,) * (rank - x.ndim) + x.shape)


def _with_heads(x: Tensor, count: int) -> Tensor:
    return x if x.shape[-3] == count else x.repeat_interleave(count // x.shape[-3], -3)


def _as_batch(x: Tensor, batch: torch.Size) -> Tensor:
    """Broadcast the axes before the last three to `batch`, and make them one."""
    return x.expand(*batch, *x.shape[-3:]).flatten(0, -4)
