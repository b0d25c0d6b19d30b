"""Matrix products in groups whose sizes are data, as in a mixture of experts.

The groups are cut into blocks of one size, whose number has a bound that depends only on shapes. So
nothing is read, any routing has the same graph, and the work is at most twice what is needed.
"""

import torch

from outboard.torch._ops.lowering import Tensor, aten, performs, refuse_unless, unsupported
from outboard.torch._ops.whole import whole


@performs(aten._grouped_mm.default)  # A lowering would meet a meta kernel that takes only bfloat16.
def multiply(
    a: Tensor,
    b: Tensor,
    ends: Tensor | None = None,
    bias: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    if bias is not None or dtype not in (None, a.dtype):
        raise unsupported("_grouped_mm", "with a bias or an out_dtype")
    return grouped_mm(a, b, ends)[0]


@whole
def grouped_mm(a: Tensor, b: Tensor, ends: Tensor | None) -> list[Tensor]:
    """`ends` has the end of each group along the rows of `a`, the columns of `b`, or the sums."""
    if ends is None:
        return [torch.bmm(a, b)]
    stacks = [x for x in (a, b) if x.ndim != 2]
    are_groups = len(stacks) <= 1 and all(x.shape[:-2] == ends.shape for x in stacks)
    need = f"operands that fit {len(ends)} groups, not {list(a.shape)} and {list(b.shape)}"
    refuse_unless(are_groups and a.size(-1) == b.size(-2), "grouped_mm", need)
    if a.ndim == 3:
        return [grouped_mm(b.mT, a.mT, ends)[0].mT.contiguous()]
    if b.ndim == 2:
        groups, rows = _blocks(ends, len(b))
        products = _taken(a.mT, rows).mT @ _taken(b, rows)
        return [a.new_zeros(len(ends), *products.shape[1:]).index_add(0, groups, products)]
    groups, rows = _blocks(ends, len(a))
    products = (_taken(a, rows) @ b[groups]).flatten(0, 1)
    return [a.new_zeros(len(a) + 1, b.shape[2]).index_add(0, rows.flatten(), products)[:-1]]


def _blocks(ends: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the group of each block, and its rows, which are filled up with the row `count`."""
    ends, size = ends.long(), max(1, -(-count // len(ends)))
    starts = torch.constant_pad_nd(ends, [1, -1])
    needed = (ends - starts + (size - 1)) // size
    blocks = torch.arange(min(count, count // size + len(ends)), device=ends.device)
    groups = (blocks[:, None] >= needed.cumsum(0)[:-1]).sum(1)
    first = starts[groups] + (blocks - (needed.cumsum(0) - needed)[groups]) * size
    rows = first[:, None] + torch.arange(size, device=ends.device)
    return groups, rows.masked_fill(rows >= ends[groups, None], count)


def _taken(x: Tensor, rows: Tensor) -> Tensor:
    return torch.constant_pad_nd(x, [0, 0, 0, 1])[rows]
