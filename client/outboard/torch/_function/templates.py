"""What a call builds in Python from its inputs and outputs: its result, and its slots' contents."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from outboard._src.tracing.trees import Structure
from outboard.torch._function import trees
from outboard.torch._function.capture import Formula, cannot_follow
from outboard.torch._lazy import dtypes
from outboard.torch._lazy.values import Layout, Storage, Value
from outboard.torch._tensors.tensor import view_of

_THROUGH_A_RESULT = "go through a result of outboard.torch.function; call backward within the step"


class Form(NamedTuple):
    """What an output becomes: a tensor on the device or the CPU, or without a layout, a number."""

    layout: Layout | None = None
    is_on_cpu: bool = True
    requires_grad: bool = False

    def from_value(self, value: Value) -> torch.Tensor:
        assert self.layout
        (storage := Storage(self.layout)).assign(value)
        tensor = view_of(storage, self.layout)
        return without_gradient(tensor, _THROUGH_A_RESULT) if self.requires_grad else tensor

    def from_array(self, array: np.ndarray) -> Any:
        if not self.layout:
            return array.item()
        return dtypes.as_cpu_tensor(array) if self.is_on_cpu else self.from_value(Value(array))


class _Barrier(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, anchor: Any, hidden: list[torch.Tensor], what: str) -> torch.Tensor:
        context.what = what
        return hidden[0]

    @staticmethod
    def backward(context: Any, *_: Any) -> Any:
        raise cannot_follow(f"let a gradient {context.what}")


def without_gradient(tensor: torch.Tensor, what: str) -> torch.Tensor:
    """Make a tensor require a gradient, as PyTorch's would. Asking for that is an error."""
    with torch.enable_grad():
        anchor = torch.empty(0, device="cpu", requires_grad=True)
        return _Barrier.apply(anchor, [tensor], what)


class Output(NamedTuple):
    number: int  # among the recording's forms


class Given(NamedTuple):
    position: int  # among a call's inputs


class Computed(NamedTuple):
    formula: Formula


class Template(NamedTuple):
    """A tree, in which an `Output`, a `Given` or a `Computed` stands for each leaf that varies."""

    leaves: list[Any]
    structure: Structure

    def build(self, inputs: Sequence[Any], outputs: Mapping[int, Any]) -> Any:
        def filled(leaf: Any) -> Any:
            if type(leaf) is Output:
                return outputs[leaf.number]
            if type(leaf) is Given:
                return inputs[leaf.position]
            if type(leaf) is Computed:
                return leaf.formula(inputs)
            return leaf() if type(leaf) is Copied else leaf

        if self.structure is None:  # This is quicker for the many gradients.
            return filled(self.leaves[0])
        return trees.unflatten(self.structure, map(filled, self.leaves))

    @property
    def outputs(self) -> list[int]:
        return [leaf.number for leaf in self.leaves if type(leaf) is Output]


class Copied(functools.partial[Any]):
    """Makes a leaf that is the same at each call, but that its receiver may change."""
