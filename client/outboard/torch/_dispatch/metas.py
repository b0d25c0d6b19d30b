"""Asks PyTorch's meta kernels for results' dtypes, shapes and strides. They check arguments too."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_map

from outboard.torch._lazy.values import Layout
from outboard.torch._tensors.tensor import NAME

# A recorded function has these for numbers that differ between its calls. Each one's `node` has
# its `kind` and its `value` on the device, and can give the `plain` number for a price.
SYMBOLIC = (torch.SymFloat, torch.SymInt)


def plain(x: Any) -> Any:
    return x.node.plain() if isinstance(x, SYMBOLIC) else x


def as_meta(layout: Layout, offset: int = 0) -> torch.Tensor:
    memory = torch.empty(offset + layout.span, dtype=layout.dtype, device="meta")
    return memory.as_strided(layout.shape, layout.strides, offset)


def _as_zeros(layout: Layout, offset: int) -> torch.Tensor:
    """Return a CPU tensor. NumPy's zeros, unlike PyTorch's, take no memory until they are used."""
    memory = torch.from_numpy(
        np.zeros((offset + layout.span + 1) * layout.dtype.itemsize, np.uint8)
    )
    return memory.view(layout.dtype).as_strided(layout.shape, layout.strides, offset)


def run(op: OpOverload, args: Any, kwargs: Any, with_offsets: bool = False) -> Any:
    def run_on(device: str, make: Callable[[Layout, int], torch.Tensor]) -> Any:
        def stand_in(x: Any) -> Any:
            if isinstance(x, torch.Tensor):
                return make(Layout.of(x), x.storage_offset() if with_offsets else 0)
            return (
                torch.device(device) if isinstance(x, torch.device) and x.type == NAME else plain(x)
            )

        return op(*tree_map(stand_in, args), **tree_map(stand_in, kwargs))

    try:
        return run_on("meta", as_meta)
    except NotImplementedError:
        raise
    except Exception as error:
        objection = error
    # A meta kernel has words and classes of its own for bad arguments. Programs know those of the
    # CPU's kernel, which objects before it computes anything.
    with contextlib.suppress(MemoryError), torch.random.fork_rng([]):
        run_on("cpu", _as_zeros)
    raise objection
