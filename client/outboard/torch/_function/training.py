"""Follows the modules' `training` flags, which `train()` and `eval()` set.

A step that sets a flag before it reads that is the same in either mode. So a job can take turns
between a step that begins with `train()` and an evaluation that begins with `eval()`.
"""

from typing import Any

from torch.nn import Module

from outboard.torch._function.capture import Capture
from outboard.torch._function.slots import Item, Slot

_FLAG = "training"


class TrainingFlags:
    """It knows a module by the id of its attributes, and so keeps none alive."""

    def __init__(self) -> None:
        self._read_first: set[int] = set()
        self._set: set[int] = set()

    def install(self, capture: Capture) -> None:
        def get(module: Module) -> Any:
            if _FLAG not in (attributes := vars(module)):
                raise AttributeError(_FLAG)
            if capture.is_active and id(attributes) not in self._set:
                self._read_first.add(id(attributes))
            return attributes[_FLAG]

        def assign(module: Module, value: Any) -> None:
            vars(module)[_FLAG] = value
            if capture.is_active:
                self._set.add(id(vars(module)))

        capture.replace(Module, _FLAG, property(get, assign))

    def is_read_first(self, slot: Slot) -> bool:
        """Whether this is a flag on whose earlier value the step depends."""
        return _owner(slot) in self._read_first

    def is_set_first(self, slot: Slot) -> bool:
        return _owner(slot) in self._set and not self.is_read_first(slot)


def _owner(slot: Slot) -> int | None:
    is_flag = isinstance(slot, Item) and isinstance(slot.key, str) and slot.key == _FLAG
    return id(slot.items) if is_flag else None  # type: ignore[union-attr]
