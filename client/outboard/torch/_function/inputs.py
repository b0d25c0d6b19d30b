"""The stand-ins that a step gets for its arguments, and for the contents of its slots."""

import operator
from collections.abc import Callable, Hashable
from typing import Any

import torch

from outboard._src.tracing.trees import Structure
from outboard.torch._function import slots, symbols, trees
from outboard.torch._function.capture import Capture, cannot_follow
from outboard.torch._function.guards import placement
from outboard.torch._function.on_cpu import OnCpu
from outboard.torch._function.recording import operand_of
from outboard.torch._function.slots import Slot
from outboard.torch._function.templates import without_gradient
from outboard.torch._lazy.values import Storage, Value
from outboard.torch._tensors import access
from outboard.torch._tensors.tensor import RemoteTensor, empty, view_of


class Inputs:
    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        # For each input that is a tensor, this has the device's stand-in and its first placement.
        self.placed: dict[int, tuple[RemoteTensor, Any]] = {}
        self.reads: dict[Slot, tuple[Structure, tuple[Hashable, ...]]] = {}
        self._given: dict[Slot, tuple[list[Any], Structure]] = {}
        self._stand_ins: dict[int, tuple[Any, int]] = {}  # by id, each with its input's position

    def stand_in(self, leaf: Any, description: Hashable) -> Any:
        """Make a leaf an input of the capture, if it varies, and return what the step gets."""
        if not trees.varies(description):
            return leaf
        capture, position = self._capture, len(self._capture.inputs)
        capture.inputs.append(leaf)
        capture.placeholders[placeholder := Value()] = _reader(leaf)
        if isinstance(description, trees.Spec):
            with capture.outside():
                stand_in = self._tensor_for(description, placeholder)
            twin = getattr(stand_in, "twin", stand_in)
            self.placed[position] = twin, placement(twin)
        else:
            formula = operator.itemgetter(position)
            stand_in = symbols.number(symbols.Symbol(capture, description, placeholder, formula))  # type: ignore[arg-type]
        self._stand_ins[id(stand_in)] = stand_in, position
        return stand_in

    def position_of(self, x: Any) -> int | None:
        """Return the position of the input for which this stands."""
        return self._stand_ins.get(id(x), (None, None))[1]

    def _tensor_for(self, spec: trees.Spec, placeholder: Value) -> torch.Tensor:
        with torch.inference_mode(False):
            tensor = empty(spec.layout)
            access.write(tensor, placeholder)
            self._capture.made.add(tensor._storage)
            if spec.is_on_cpu and spec.requires_grad:
                raise cannot_follow("take a CPU tensor that requires a gradient")
            if not spec.is_leaf:
                return without_gradient(tensor, "reach what was computed before the step")
            return OnCpu(tensor) if spec.is_on_cpu else tensor.requires_grad_(spec.requires_grad)

    def stand_ins_for(self, slot: Slot, contents: Any) -> Any:
        """Make inputs of what a slot holds, and return what the step is to find there."""
        leaves, structure, descriptions = slots.take_apart(contents)
        self.reads[slot] = structure, descriptions
        self._given[slot] = given = list(map(self.stand_in, leaves, descriptions)), structure
        return trees.unflatten(structure, iter(given[0]))

    def is_as_given(self, slot: Slot, contents: Any) -> bool:
        """Whether these are still the stand-ins that the slot was given."""
        if slot not in self._given:
            return False
        (given, before), (leaves, structure) = self._given[slot], trees.flatten(contents)
        return structure == before and all(map(operator.is_, leaves, given))

    def forget(self) -> None:
        for kept in (self._stand_ins, self.placed, self._given):
            kept.clear()


def _reader(leaf: Any) -> Callable[[], Any]:
    """Return what gives an input's value, even if the step writes to the same storage."""
    if not isinstance(leaf, RemoteTensor):
        return lambda: operand_of(leaf)
    frozen = Storage(leaf._storage.layout)
    frozen.value = leaf._storage.value
    return lambda: access.read(view_of(frozen, leaf._layout, leaf._offset))
