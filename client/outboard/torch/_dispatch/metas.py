"""Asks PyTorch's meta kernels for results' dtypes, shapes and strides. They check arguments too."""

from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_map

from outboard.torch._lazy.values import Layout
from outboard.torch._tensors.tensor import NAME


def as_meta(layout: Layout, offset: int = 0) -> torch.Tensor:
    memory = torch.empty(offset + layout.span, dtype=layout.dtype, device="meta")
    return memory.as_strided(layout.shape, layout.strides, offset)


def run(op: OpOverload, args: Any, kwargs: Any, with_offsets: bool = False) -> Any:
    def stand_in(x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            return as_meta(Layout.of(x), x.storage_offset() if with_offsets else 0)
        return torch.device("meta") if isinstance(x, torch.device) and x.type == NAME else x

    args, kwargs = tree_map(stand_in, (args, kwargs))
    return op(*args, **kwargs)
