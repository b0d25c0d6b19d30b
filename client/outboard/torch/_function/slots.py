"""Slots: places in Python that a step rebinds, or whose contents differ between its calls.

A gradient is one, and so are a group's rate and a buffer that is replaced. What a slot holds before
a call is one more argument, and what it holds after it is one more result.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from outboard._src.tracing.guards import MISSING
from outboard.torch._function import trees


@dataclass(frozen=True)
class Item:
    """An entry of a dict, which may be a module's attributes."""

    identity: tuple[int, Hashable]
    items: dict[Any, Any] = field(compare=False)
    key: Any = field(compare=False)
    name: str = field(compare=False)
    is_of_argument = False

    @classmethod
    def of(cls, items: dict[Any, Any], key: Any, name: str) -> "Item":
        return cls((id(items), id(key) if isinstance(key, torch.Tensor) else key), items, key, name)

    def get(self, inputs: Sequence[Any]) -> Any:
        return self.items.get(self.key, MISSING)

    def set(self, inputs: Sequence[Any], value: Any) -> None:
        if value is MISSING:
            self.items.pop(self.key, None)
        else:
            self.items[self.key] = value


@dataclass(frozen=True, eq=False)
class Grad:
    """The gradient of a tensor, or of the call's input at a position."""

    owner: torch.Tensor | int
    name = "a gradient"

    @property
    def is_of_argument(self) -> bool:
        return type(self.owner) is int

    def get(self, inputs: Sequence[Any]) -> Any:
        return self.tensor(inputs).grad

    def set(self, inputs: Sequence[Any], value: Any) -> None:
        if (tensor := self.tensor(inputs)).grad is not value:  # PyTorch's checks are slow.
            tensor.grad = value

    def tensor(self, inputs: Sequence[Any]) -> Any:
        return inputs[self.owner] if type(self.owner) is int else self.owner


Slot = Item | Grad


def take_apart(contents: Any) -> tuple[list[Any], Any, tuple[Hashable, ...]]:
    """Return the leaves of a slot's contents, their structure, and what is assumed of each."""
    leaves, structure = ([contents], None) if _is_leaf(contents) else trees.flatten(contents)
    return leaves, structure, tuple([trees.describe(leaf, _NUMBERS) for leaf in leaves])


def _is_leaf(x: Any) -> bool:
    return x is None or isinstance(x, torch.Tensor)


_NUMBERS = int | float
