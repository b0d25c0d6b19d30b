"""Makes a slot of each gradient that a step reads or sets, unless the step has made its tensor."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from outboard.torch._function.capture import Capture, cannot_follow
from outboard.torch._function.inputs import Inputs
from outboard.torch._function.operators import Operators
from outboard.torch._function.slots import Grad, Slot
from outboard.torch._tensors.tensor import RemoteTensor

_grad = torch._C.TensorBase.grad


class Gradients:
    def __init__(self, capture: Capture, operators: Operators, inputs: Inputs) -> None:
        self._capture, self._operators, self._inputs = capture, operators, inputs
        self.differentiated: dict[int, Grad] = {}  # by the ids of the leaves that backward reaches
        self._grads: dict[int, tuple[Grad, RemoteTensor, Any]] = {}  # by the tensor's id

    def install(self) -> None:
        self._capture.wrap(Module, "zero_grad", zero_grad)
        self._capture.wrap(torch.autograd, "_engine_run_backward", self._run_backward)
        self._capture.replace(RemoteTensor, "grad", property(self._get_grad, self._set_grad))

    def changes(self) -> dict[Slot, Any]:
        """Return the gradients that the step has set."""
        now = {slot: _grad.__get__(tensor) for slot, tensor, _ in self._grads.values()}
        return {slot: x for slot, x in now.items() if not self._inputs.is_as_given(slot, x)}

    def restore(self) -> None:
        while self._grads:
            _, (_, tensor, grad) = self._grads.popitem()
            _grad.__set__(tensor, grad)

    def _get_grad(self, tensor: RemoteTensor) -> Any:
        if slot := self._first_use_of_grad(tensor):
            with self._capture.outside():
                contents = slot.get(self._capture.inputs)
            _grad.__set__(tensor, self._inputs.stand_ins_for(slot, contents))
        return _grad.__get__(tensor)

    def _set_grad(self, tensor: RemoteTensor, value: Any) -> None:
        self._first_use_of_grad(tensor)
        _grad.__set__(tensor, value)

    def _first_use_of_grad(self, tensor: RemoteTensor) -> Grad | None:
        if not self._capture.is_active or id(tensor) in self._grads or not tensor.is_leaf:
            return None
        if slot := self._grad_of(tensor):
            self._grads[id(tensor)] = slot, tensor, _grad.__get__(tensor)
        return slot

    def _grad_of(self, tensor: RemoteTensor) -> Grad | None:
        """Return the slot of a tensor's gradient, unless the step has made that tensor."""
        if (position := self._inputs.position_of(tensor)) is not None:
            return Grad(position)
        operators = self._operators
        return Grad(operators.meet(tensor)) if operators.is_from_outside(tensor) else None

    def _run_backward(self, run: Any, roots: Any, *args: Any, **kwargs: Any) -> Any:
        accumulates = kwargs.get("accumulate_grad")
        for leaf in _leaves_behind(roots):
            if isinstance(leaf, RemoteTensor):
                if slot := self._grad_of(leaf):
                    self.differentiated[id(leaf)] = slot
                if accumulates:
                    self._get_grad(leaf)
            elif accumulates and leaf.numel():
                raise cannot_follow("give a gradient to a tensor on the CPU; move it to the device")
        return run(roots, *args, **kwargs)


def zero_grad(method: Any, owner: Module | Optimizer, /, *args: Any, **kwargs: Any) -> Any:
    """Call a `zero_grad`, such that what the gradients were before does not matter."""
    if args[0] if args else kwargs.get("set_to_none", True):
        for parameter in _parameters_of(owner):
            parameter.grad = None
    return method(owner, *args, **kwargs)


def _parameters_of(owner: Any) -> Iterable[torch.Tensor]:
    if isinstance(owner, Module):
        return owner.parameters()
    return [parameter for group in owner.param_groups for parameter in group["params"]]


def _leaves_behind(roots: Iterable[Any]) -> Iterator[torch.Tensor]:
    """Yield the tensors to which a backward from these may give a gradient."""
    stack, seen = list(map(torch.autograd.graph._get_grad_fn_or_grad_acc, roots)), set()
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            stack += [parent for parent, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable
