"""The arguments of one call."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from outboard._src.tracing.trees import Structure
from outboard.torch._dispatch import modes
from outboard.torch._function import trees
from outboard.torch._lazy import dtypes, lines
from outboard.torch._tensors.tensor import RemoteTensor
from outboard_protocol.errors import InvalidArgumentError


class Key(NamedTuple):
    """All that a recording may be specific to, apart from what surrounds the step."""

    structure: Structure  # of the pair of positional and keyword arguments
    leaves: tuple[Hashable, ...]
    modes: Hashable


class Call(NamedTuple):
    key: Key
    leaves: list[Any]
    arguments: tuple[Sequence[Any], Mapping[str, Any]]
    fetches_result: bool = False  # If so, the result's tensors come back with the answer.

    @classmethod
    def of(cls, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Call":
        given, structure = trees.flatten(arguments := (tuple(args), dict(kwargs)))
        leaves = list(map(_as_leaf, given))
        return cls(
            Key(structure, tuple(map(trees.describe, leaves)), modes.current()), leaves, arguments
        )

    @property
    def inputs(self) -> list[Any]:
        """The leaves that a recording takes anew at each call."""
        return [
            x for x, kind in zip(self.leaves, self.key.leaves, strict=True) if trees.varies(kind)
        ]


def _as_leaf(x: Any) -> Any:
    if isinstance(x, np.ndarray):  # PyTorch cannot share an array that is reversed or read-only.
        return dtypes.as_cpu_tensor(np.require(x, requirements=["C", "W"]))
    if isinstance(x, torch.Tensor) and not (isinstance(x, RemoteTensor) or x.is_cpu):
        raise InvalidArgumentError(f"at {lines.current()}: an argument is on {x.device}")
    return float(x) if isinstance(x, np.floating) else x
