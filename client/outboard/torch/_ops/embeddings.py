"""Looking up rows of a table, and reducing them by bags or segments."""

from typing import Any

import torch

from outboard.torch._lazy.values import Value
from outboard.torch._ops.creation import iota
from outboard.torch._ops.indexing import REDUCTIONS, checked
from outboard.torch._ops.lowering import (
    Tensor,
    aten,
    expects,
    gradients,
    lowers,
    node,
    refuse_unless,
    require,
    unsupported,
    widened,
)
from outboard.torch._ops.selection import segment_ids
from outboard.torch._ops.whole import composes

_SUM, _MEAN, _MAX = range(3)  # the modes of a bag


@composes(aten.one_hot.default, always=True)
def one_hot(indices: Tensor, classes: int = -1) -> Tensor:
    """PyTorch's own would not check a tensor subclass's indices."""
    refuse_unless(indices.dtype == torch.int64, "one_hot", f"int64 indices, not {indices.dtype}")
    classes = int(indices.max()) + 1 if classes == -1 else classes
    return indices.new_zeros(*indices.shape, classes).scatter(-1, indices.unsqueeze(-1), 1)


@lowers(aten.embedding.default)
def embedding(table: Tensor, indices: Tensor, *_: object) -> Value:
    return node("onnx.Gather", table, checked(indices, len(table)))


@lowers(aten.embedding_dense_backward.default)
def embedding_backward(
    grad: Tensor, indices: Tensor, rows: int, padding: int, scales_by_frequency: bool
) -> Tensor:
    if scales_by_frequency:
        counts = indices.new_zeros(rows).index_put([indices], indices.new_ones(()), True)
        grad = grad / aten.index.Tensor(counts, [indices])[..., None]
    if padding >= 0:
        grad = torch.where((indices == padding)[..., None], 0, grad)
    return grad.new_zeros(rows, grad.shape[-1]).index_put([indices], grad, accumulate=True)


@lowers(aten.embedding_renorm_.default)
def renormalise(table: Tensor, indices: Tensor, max_norm: float, order: float) -> Tensor:
    rows = aten.index.Tensor(table, [indices])
    norms = torch.linalg.vector_norm(rows, order, dim=-1, keepdim=True)
    scaled = torch.where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows)
    return table.index_put_([indices], scaled)


@lowers(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def embedding_bag(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scales_by_frequency: bool = False,
    mode: int = _SUM,
    is_sparse: bool = False,
    weights: Tensor | None = None,
    has_last_offset: bool = False,
    padding: int = -1,
) -> list[Tensor]:
    """Return the bags, each index's bag, the bags' sizes, and the rows that had their maxima.

    An index that is padding, or is past the last offset, belongs to a spare bag after the others.
    """
    require(offsets[:1] == 0, "the first offset must be 0")
    require(offsets <= len(indices), "an offset exceeds the number of indices")
    require(offsets[1:] >= offsets[:-1], "the offsets must not decrease")
    count = len(offsets) - has_last_offset
    bags = torch.where(indices == padding, count, segment_ids(offsets[1:], len(indices)))
    sizes = bags.new_zeros(count + 1).index_add(0, bags, torch.ones_like(bags))
    rows = torch.embedding(table, indices).to(widened(table.dtype))
    result, best = rows.new_zeros(count + 1, table.shape[1]), expects()[3]
    if mode == _MAX:
        result = result.index_reduce(0, bags, rows, "amax", include_self=False)
        places = torch.where(rows == result[bags], iota(len(bags))[:, None], len(bags))
        firsts = places.new_full(result.shape, len(bags)).index_reduce(0, bags, places, "amin")
        best = torch.cat([indices, indices.new_zeros(1)])[firsts[:count]]
    else:
        result = result.index_add(0, bags, rows if weights is None else rows * weights[:, None])
        result = result / sizes.clamp(min=1)[:, None] if mode == _MEAN else result
        best = indices.new_zeros(best.shape)
    return [result[:count], bags, sizes[: len(expects()[2])], best]


def _for_each_index(per_bag: Tensor, bags: Tensor) -> Tensor:
    """Return each index's row of a matrix that has one for each bag. The spare bag's is zeros."""
    return torch.constant_pad_nd(per_bag, [0, 0, 0, 1])[bags]


@lowers(aten._embedding_bag_backward.default)
def embedding_bag_backward(
    grad: Tensor,
    indices: Tensor,
    offsets: Tensor,
    bags: Tensor,
    sizes: Tensor,
    best: Tensor,
    rows: int,
    scales_by_frequency: bool,
    mode: int,
    is_sparse: bool,
    weights: Tensor | None,
    padding: int = -1,
) -> Tensor:
    if is_sparse:
        raise unsupported("embedding_bag", "with sparse gradients")
    sizes = sizes[: len(grad), None]
    if mode == _MAX:
        zeros = grad.new_zeros(rows, grad.shape[1])
        return zeros.scatter_add(0, best.long(), torch.where(sizes > 0, grad, 0))
    shares = _for_each_index(grad / sizes.clamp(min=1) if mode == _MEAN else grad, bags)
    shares = shares if weights is None else shares * weights[:, None]
    return embedding_backward(shares, indices, rows, -1, scales_by_frequency)


@lowers(aten._embedding_bag_per_sample_weights_backward.default)
def sample_weights_backward(
    grad: Tensor, table: Tensor, indices: Tensor, offsets: Tensor, bags: Tensor, *_: int
) -> Tensor:
    return (_for_each_index(grad, bags) * table[indices]).sum(1)


@lowers(aten.segment_reduce.default)
def segment_reduce(
    x: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    initial: float | None = None,
    unsafe: bool = False,
) -> Tensor:
    if offsets is None:
        offsets = torch.constant_pad_nd(lengths, [1, 0]).cumsum(-1)
        if not unsafe:
            require(offsets[..., -1] == x.shape[axis], "the lengths must add up to the axis's")
    require((lengths := offsets.diff()) >= 0, "a segment's length cannot be negative")
    axis, inner = axis % x.ndim, [1] * (x.ndim - offsets.ndim)
    ids = segment_ids(offsets, x.shape[axis])  # The first and last are of what no segment has.
    reduction = {"mean": "sum", "max": "amax", "min": "amin"}.get(reduce, reduce)
    _, neutral = REDUCTIONS[reduction]
    shape = (*x.shape[:axis], offsets.shape[-1] + 1, *x.shape[axis + 1 :])
    result = x.new_full(shape, neutral if initial is None else initial)
    result = result.scatter_reduce(axis, ids.view(*ids.shape, *inner).expand(x.shape), x, reduction)
    result, lengths = aten.slice(result, axis, 1, -1), lengths.view(*lengths.shape, *inner)
    return result / lengths.clamp(min=int(initial is not None)) if reduce == "mean" else result


@lowers(aten._segment_reduce_backward.default)
def segment_reduce_backward(grad: Tensor, _: Tensor, x: Tensor, reduce: str, **options: Any) -> Any:
    return gradients(lambda x: segment_reduce(x, reduce, unsafe=True, **options), [x], grad)[0]
