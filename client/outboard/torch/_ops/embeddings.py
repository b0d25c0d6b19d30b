"""Looking up rows of a table."""

import torch

from outboard.torch._lazy.values import Value
from outboard.torch._ops.indexing import checked
from outboard.torch._ops.lowering import Tensor, aten, lowers, node


@lowers(aten.embedding.default)
def embedding(table: Tensor, indices: Tensor, *_: object) -> Value:
    return node("onnx.Gather", table, checked(indices, len(table)))


@lowers(aten.embedding_dense_backward.default)
def embedding_backward(
    grad: Tensor, indices: Tensor, rows: int, padding: int, scales_by_frequency: bool
) -> Tensor:
    if scales_by_frequency:
        counts = indices.new_zeros(rows).index_put([indices], indices.new_ones(()), True)
        grad = grad / counts[indices][..., None].to(grad.dtype)
    if padding >= 0:
        grad = torch.where((indices == padding)[..., None], 0, grad)
    return grad.new_zeros(rows, grad.shape[-1]).index_put([indices], grad, accumulate=True)
