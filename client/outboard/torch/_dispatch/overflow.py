"""Refuses a number that an operator is to store in a dtype that cannot hold it.

Arithmetic lets a number wrap round or become infinite, but PyTorch's kernels of these operators
raise. No meta kernel does, and a recipe serves all numbers, so this is checked at each call.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from outboard.torch._dispatch.recipes import Operand, Recipe
from outboard.torch._ops.lowering import widened

_STORING = frozenset({"fill", "index_fill", "masked_fill", "scatter"})
# As on CUDA, these take a number in float32 if their result has 16 bits.
_WIDENING = frozenset({"clamp", "clamp_max", "clamp_min", "scalar_tensor"})


def check_for(op: OpOverload) -> Callable[[Recipe, Sequence[Operand]], None] | None:
    """Return the check of an operator's numbers, if it has one."""
    name = op.overloadpacket.__name__.removesuffix("_")

    def check(recipe: Recipe, operands: Sequence[Any]) -> None:
        result: Any = recipe.results[0]
        dtype = (operands[result] if isinstance(result, int) else result).dtype
        for x in operands:
            if isinstance(x, int | float):
                _require_fit(x, widened(dtype) if name in _WIDENING else dtype)

    return check if name in _STORING | _WIDENING else None


@functools.lru_cache(256, typed=True)
def _require_fit(number: float, dtype: torch.dtype) -> None:
    """Have the CPU's kernel raise its own error. It would let a single half overflow."""
    torch.full((2,), number, dtype=dtype, device="cpu")
