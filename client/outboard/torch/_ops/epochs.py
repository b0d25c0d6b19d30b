"""The server's shuffled epochs, as an operator of our own for `outboard.torch.data`."""

import torch

from outboard.torch._lazy.values import Value
from outboard.torch._ops.lowering import Tensor, lowers, nodes

_NAME = "outboard::next_batch"
torch.library.define(
    _NAME,
    "(Tensor epoch, Tensor taken, Tensor seed, Tensor[] data, int size, bool drop_last)"
    " -> Tensor[]",
)
next_batch = torch.ops.outboard.next_batch.default


def _results(
    epoch: Tensor, taken: Tensor, seed: Tensor, data: list[Tensor], size: int, drop_last: bool
) -> list[Tensor]:
    batch = [x.new_empty(size, *x.shape[1:]) for x in data]
    return [torch.empty_like(epoch), torch.empty_like(taken), *batch]


torch.library.impl(_NAME, "Meta", _results)


@lowers(next_batch)
def _lower(
    epoch: Tensor, taken: Tensor, seed: Tensor, data: list[Tensor], size: int, drop_last: bool
) -> list[Value]:
    inputs = epoch, taken, seed, *data
    return nodes("outboard.NextBatch", 2 + len(data), *inputs, size=size, drop_last=drop_last)
